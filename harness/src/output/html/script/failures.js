// Unexpected failures, in groups that have one cause.

const GROUPS_AT_ONCE = 12;
const MEMBERS_SHOWN = 4;

function memberView(test) {
  return testButton(
    "member",
    test,
    span("name", nameOf(test)),
    historyStrip(test),
    span("quiet", duration(secondsOf(test))),
  );
}

function groupView({ kind, signature, tests, excerpt: excerptPlace, command }, place) {
  const first = tests[0];
  const labels = [...new Set(tests.map((test) => suiteOf(test).label))];
  const where = labels.length > 3 ? counted(labels.length, "suite") : labels.join(", ");
  const who = tests.length === 1 ? nameOf(first) : counted(tests.length, "test");
  const body = () => {
    const excerpt = data.traces[excerptPlace];
    const { remarks = [] } = aboutOf(first);
    return div(
      "group-body",
      excerpt && excerpt.trim() !== signature && textBlock(excerpt),
      remarks.map((remark) => html("p", { class: "remark" }, data.messages[remark] ?? NO_ROOM)),
      div("members", tests.slice(0, MEMBERS_SHOWN).map(memberView)),
      tests.length > MEMBERS_SHOWN &&
        button("link", () => listOnly({ group: place }), `List all ${number(tests.length)}`),
      columns.log[first] && folded("Log of the first test", () => logView(first)),
      command !== null && copyable(data.traces[command]),
    );
  };
  const title = [
    html("b", { class: "size" }, number(tests.length)),
    span(
      "group-title",
      span("signature", signature || "The runner gave no reason"),
      span("quiet", `${words(kind)} · ${who} in ${where}`),
    ),
  ];
  const view =
    place === 0
      ? html("details", { open: "" }, html("summary", {}, title), body())
      : folded(title, body);
  view.className = "card group";
  return view;
}

function failuresSection() {
  if (data.groups.length === 0) return null;
  return section(
    "failures",
    "Unexpected failures",
    `${counted(groupPlaces.size, "test")} in ${counted(data.groups.length, "group")}`,
    inSteps("stack", data.groups, GROUPS_AT_ONCE, groupView),
  );
}
