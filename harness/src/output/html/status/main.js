// Puts the status page together. A section with nothing to show is null.

/** Each tile counts entries, and lists them. */
const TILES = [
  ["Entries", "known", () => true],
  ["Expired", "unexpected", hasExpired],
  ["With a closed ticket", "unexpected", (entry) => closedTickets.has(entry.issue)],
  ["Expiring soon", "not_run", expiresSoon],
  ["No owner", "not_run", (entry) => entry.owner === null],
  ["Skip their test", "skipped", (entry) => entry.skip],
];

function tile([label, tone, fits]) {
  const count = entries.filter(fits).length;
  const list = () => allEntries.listOnly(count < entries.length && label, fits);
  return count > 0 && button(`tile ${tone}`, list, wrap("b", number(count)), span("badge", label));
}

const header = document.querySelector("header");
const facts = definitionList("facts", [["as of", data.as_of]]);
fill(header.firstElementChild, {}, [div("tiles", TILES.map(tile)), facts]);
const plots = withoutEmpty([countsSection(), trendSection(), flakiestSection()]);
document.getElementById("plain").replaceWith(...plots);
fill(document.querySelector("main"), {}, [allEntries.view]);
header.after(...withoutEmpty([navigation()]));
