// What the list says of a test: its entry, or the rename that would give it one.

function entryTitle(test) {
  if (entryOf(test).skips) return "Why it is skipped";
  return statusOf(test) === "known" ? "Why it is excused" : "Why it is listed";
}

function entryView(test) {
  if (!entryOf(test)) return null;
  const { key, owner, issue, expires } = entryOf(test);
  const { name, description } = categoryOf(test);
  const fields = [
    ["Category", name],
    ["Owner", data.contacts[owner] ?? span("quiet", "none")],
    ["Ticket", issue === undefined ? span("quiet", "none") : ticket(data.contacts[issue])],
    ["Expires", expires],
    ["Entry", wrap("code", key)],
  ].filter(([, value]) => value);
  const title = wrap("h3", entryTitle(test));
  return div("callout known", title, wrap("p", description), definitionList("figures", fields));
}

const isRenamed = (test) => detailsOf(test).rename !== undefined;

function renameView(test) {
  if (!isRenamed(test)) return null;
  const { from, to, reason } = data.renames[detailsOf(test).rename];
  const fields = [
    ["Stale key", wrap("code", from)],
    ["New key", wrap("code", to)],
    ["Evidence", reason],
  ];
  const advice = "If so, rename its entry. Add the path of this run, unless it is the latest";
  return div(
    "callout rename",
    wrap("h3", "This may be a known failure under a new name"),
    definitionList("figures", fields),
    copyable(advice, "harness update --write"),
  );
}
