// Unexpected failures, in groups that have one cause.

const GROUPS_AT_ONCE = 12;
const MEMBERS_SHOWN = 4;

function memberView(test) {
  const time = span("quiet", duration(secondsOf(test)));
  return testButton("member", test, span("name", nameOf(test)), historyStrip(test), time);
}

function groupView({ kind, signature, tests, excerpt: excerptIndex, command }, index) {
  const first = tests[0];
  const labels = [...new Set(tests.map((test) => suiteOf(test).label))];
  const where = labels.length > 3 ? counted(labels.length, "suite") : labels.join(", ");
  const who = tests.length === 1 ? nameOf(first) : counted(tests.length, "test");
  const body = () => {
    const excerpt = data.traces[excerptIndex];
    return div(
      "group-body",
      excerpt && excerpt.trim() !== signature && textBlock(excerpt),
      detailsOf(first).remarks?.map(remarkView),
      div("members", tests.slice(0, MEMBERS_SHOWN).map(memberView)),
      tests.length > MEMBERS_SHOWN &&
        button("link", () => listOnly({ group: index }), `List all ${number(tests.length)}`),
      columns.log[first] && collapsed("Log of the first test", () => logView(first)),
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
    index === 0
      ? html("details", { open: "" }, wrap("summary", title), body())
      : collapsed(title, body);
  view.className = "card group";
  return view;
}

function failuresSection() {
  if (data.groups.length === 0) return null;
  const remark = `${counted(groupIndices.size, "test")} in ${counted(data.groups.length, "group")}`;
  const list = showMoreList("stack", data.groups, GROUPS_AT_ONCE, groupView);
  return section("failures", "Unexpected failures", remark, list);
}
