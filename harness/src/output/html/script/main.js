// Puts the page together. A section with nothing to show is null.

function navigation() {
  const link = (part) => button("", () => goTo(part.id), part.getAttribute("aria-label"));
  const parts = [...document.querySelectorAll(".part")];
  if (parts.length < 2) return null;
  return html("nav", { "aria-label": "Sections" }, div("column", parts.map(link)));
}

function focusSearch(event) {
  const search = document.getElementById("search");
  const isBusy = event.target.closest("input, select, dialog") || event.ctrlKey || event.metaKey;
  if (event.key !== "/" || isBusy || !search) return;
  event.preventDefault();
  goTo("tests");
  search.select();
}

const header = document.getElementById("verdict");
const countsBar = totals.length > 0 && proportions(totals);
fill(header.firstElementChild, {}, [countTiles(), countsBar, runFacts()]);
const sections = withoutEmpty([
  div("overview", failuresSection(), suitesSection()),
  benchmarksSection(),
  timelineSection(),
  testsSection(),
  headroomSection(),
  omissionsSection(),
  detailDialog(),
]);
document.getElementById("plain").replaceWith(...sections);
header.after(...withoutEmpty([navigation()]));

function followHash() {
  readHash();
  if (["q", "status", "suite", "group"].some((key) => state[key])) goTo("tests");
}

addEventListener("keydown", focusSearch);
addEventListener("hashchange", followHash);
followHash();
