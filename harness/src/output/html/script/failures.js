// Unexpected failures, in groups that have one cause.

const GROUPS_AT_ONCE = 12;
const MEMBERS_SHOWN = 4;

/** What tells a member from the others: a point's library and change, or its own figures. */
function memberNote(test, title) {
  const point = comparisons.get(test);
  if (!point) return reasonOf(test) !== title && reasonOf(test).slice(0, 300);
  const parts = [percentChange(point.ratio), libraryOf(suiteOf(test), "library"), classOf(test)];
  return parts.filter(Boolean).join(" · ");
}

function memberView(test, title) {
  const note = memberNote(test, title);
  const text = span("row-text", span("name", nameOf(test)), note && span("quiet", note));
  return testButton("member", test, text, historyStrip(test), span("time quiet", timeOf(test)));
}

function groupBody(group) {
  const { tests } = group;
  const [first, excerpt] = [tests[0], data.traces[group.excerpt]];
  const isAlone = tests.length === 1;
  const renamed = tests.filter(isRenamed);
  const listAll = () => listOnly({ group: linkTo(first) });
  return div(
    "group-body",
    addsTo(excerpt, titleOf(group)) && textBlock(excerpt),
    detailsOf(first).remarks?.map(remarkView),
    renameView(renamed[0]),
    renamed.length > 1 &&
      quiet(`Renames are proposed for ${number(renamed.length)} of these tests.`),
    div("members", tests.slice(0, MEMBERS_SHOWN).map((test) => memberView(test, reasonOf(first)))),
    tests.length > MEMBERS_SHOWN && button("link", listAll, `List all ${number(tests.length)}`),
    data.logs[detailsOf(first).log?.text] &&
      collapsed(isAlone ? "Log" : "Log of the first test", () => logView(first)),
    rerunView(first, isAlone ? "this test" : `the first of these ${counted(tests.length, "test")}`),
  );
}

function groupView(group, index) {
  const { kind, tests } = group;
  const labels = [...new Set(tests.map((test) => suiteOf(test).label))];
  const isLong = labels.length > 3 || (labels.length > 1 && labels.join().length > 60);
  const where = isLong ? counted(labels.length, "suite") : labels.join(", ");
  const who = tests.length === 1 ? nameOf(tests[0]) : counted(tests.length, "test");
  const own = reasonOf(tests[0]);
  const varies = group.errors && tests.some((test) => reasonOf(test) !== own);
  const about = [words(kind), `${who} in ${where}`];
  if (varies) about.push("the title is the first test's error");
  const renamed = tests.some(isRenamed) && span("tag", "Rename proposed");
  const origin = group.origin && span("tag", group.origin + (group.is_allowed ? ", allowed" : ""));
  const title = [
    html("b", { class: "size" }, number(tests.length)),
    span(
      "group-title",
      span("signature", titleOf(group) || "The runner gave no reason"),
      span("quiet", origin, renamed, about.join(" · ")),
    ),
  ];
  const body = () => groupBody(group);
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
