// The known failures, by category.

const CATEGORIES_AT_ONCE = 12;
const CONTACTS_SHOWN = 3;

/** The distinct owners or tickets of the tests' entries. */
function contactsOf(tests, field, draw) {
  const texts = tests.map((test) => data.contacts[entryOf(test)[field]]);
  const all = [...new Set(texts)].filter(Boolean);
  const shown = all.slice(0, CONTACTS_SHOWN).map((text, at) => [at > 0 && ", ", draw(text)]);
  const rest = all.length - shown.length;
  return all.length > 0 && [shown, rest > 0 && ` and ${number(rest)} more`];
}

function categoryView([{ name, description }, tests]) {
  const contacts = [
    ["Owner", contactsOf(tests, "owner", String)],
    ["Ticket", contactsOf(tests, "issue", ticket)],
  ].filter(([, value]) => value);
  const list = () => listOnly({ status: "known", category: name });
  const count = `${counted(tests.length, "test")}, in ${duration(totalSeconds(tests))}`;
  return div(
    "category",
    div("category-top", wrap("b", name), button("link", list, count)),
    div("stack", wrap("p", description), definitionList("facts", contacts)),
  );
}

function knownSection() {
  const known = allTests.filter((test) => statusOf(test) === "known" && entryOf(test));
  if (known.length === 0) return null;
  const categories = [...groupBy(known, categoryOf)].sort(([, a], [, b]) => b.length - a.length);
  const time = duration(totalSeconds(known));
  const remark = `${counted(known.length, "test")} by category, in ${time}`;
  const list = showMoreList("card", categories, CATEGORIES_AT_ONCE, categoryView);
  return section("known", "Known failures", remark, list);
}
