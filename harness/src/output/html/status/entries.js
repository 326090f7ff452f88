// The entries from data.rs, and a table of them with a search.

const data = JSON.parse(document.getElementById("data").textContent);
const DAY = 86_400_000;
const ENTRIES_AT_ONCE = 25;

const entries = data.entries.map(({ texts, ...entry }) => {
  const [suite, category, cause, owner, issue] = texts.map((index) => data.texts[index] ?? null);
  return { ...entry, suite, category, cause, owner, issue };
});
const closedTickets = new Set(data.closed_tickets);

const entriesInWords = (count) => (count === 1 ? "1 entry" : `${number(count)} entries`);
const daysLeft = ({ expires }) => (Date.parse(expires) - Date.parse(data.as_of)) / DAY;
const hasExpired = (entry) => daysLeft(entry) < 0;
const expiresSoon = (entry) => daysLeft(entry) >= 0 && daysLeft(entry) <= data.expiring_days;

/** The lowest rank comes first. An order is offered if it ranks any entry. */
const ENTRY_ORDERS = [
  ["The list's order", () => 0],
  ["Most time first", ({ seconds }) => -seconds || NaN],
  ["Oldest first", ({ added }) => Date.parse(added)],
  ["Expiring first", daysLeft],
].filter(([, rank]) => entries.some((entry) => !Number.isNaN(rank(entry))));

function entryView(entry) {
  const { key, suite, category, cause, owner, issue, added, expires, seconds } = entry;
  const tags = [entry.skip && "skip", entry.flaky && "flaky"].filter(Boolean);
  const warning = (text) => [" ", span("tag failed", text)];
  const facts = [
    ["Suite", suite],
    ["Owner", owner],
    ["Ticket", issue && [ticket(issue), closedTickets.has(issue) && warning("closed")]],
    ["Added", added],
    ["Expires", expires && [expires, hasExpired(entry) && warning("expired")]],
    ["Failures took", seconds > 0 && duration(seconds)],
  ].filter(([, value]) => value);
  return div(
    "entry",
    wrap("p", wrap("code", key), ...tags.map((tag) => [" ", span("tag", tag)])),
    html("p", { class: "cause" }, span("tag", category), cause),
    definitionList("facts", facts),
  );
}

function searched(found, words) {
  const has = (entry, word) => {
    const { key, suite, category, cause, owner, issue } = entry;
    entry.lowercased ??= [key, suite, category, cause, owner, issue].join("\n").toLowerCase();
    return entry.lowercased.includes(word);
  };
  const wanted = words.toLowerCase().split(/\s+/).filter(Boolean);
  return found.filter((entry) => wanted.every((word) => has(entry, word)));
}

function ranked(found, rank) {
  const orLast = (value) => (Number.isNaN(value) ? Number.MAX_VALUE : value);
  const pairs = found.map((entry) => [orLast(rank(entry)), entry]);
  return pairs.sort(([a], [b]) => a - b).map(([, entry]) => entry);
}

/** The section, and a function that lists only the entries that fit. */
function entriesTable() {
  if (entries.length === 0) return { view: null };
  let only = null;
  const search = html("input", {
    type: "search",
    placeholder: "Search keys, causes and owners",
    "aria-label": "Search entries",
    autocomplete: "off",
    spellcheck: "false",
    oninput: draw,
  });
  const options = ENTRY_ORDERS.map(([label]) => wrap("option", label));
  const order = html("select", { "aria-label": "Order", onchange: draw }, options);
  const count = html("span", { id: "range", class: "quiet", role: "status" });
  const clear = button("link", () => {
    only = null;
    draw();
    search.focus();
  });
  const rows = div("entry-rows");

  function draw() {
    const found = searched(only ? entries.filter(only.fits) : entries, search.value);
    const sorted = ranked(found, ENTRY_ORDERS[order.selectedIndex][1]);
    replace(rows, showMoreList("", sorted, ENTRIES_AT_ONCE, entryView));
    count.textContent = found.length ? entriesInWords(found.length) : "No entry matches";
    clear.hidden = !only;
    clear.textContent = only ? `${only.label}: clear this filter` : "";
  }

  /** Without a `label`, it lists all entries. */
  function listOnly(label, fits) {
    [only, search.value] = [label && { label, fits }, ""];
    draw();
    goTo("entries");
  }

  draw();
  const card = div("card", div("controls", search, order), div("list-bar", count, clear), rows);
  return { view: section("entries", "All entries", null, card), listOnly };
}

const allEntries = entriesTable();
