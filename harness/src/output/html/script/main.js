// Puts the page together. A section with nothing to show is null.

function navigation() {
  const link = (part) => button("", () => goTo(part.id), part.getAttribute("aria-label"));
  const parts = [...document.querySelectorAll(".part")];
  return (
    parts.length > 1 && html("nav", { "aria-label": "Sections" }, div("column", parts.map(link)))
  );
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
fill(header.firstElementChild, {}, [
  countTiles(),
  totals.length > 0 && proportions(totals),
  runFacts(),
]);
document
  .getElementById("plain")
  .replaceWith(
    ...present([
      div("overview", failuresSection(), suitesSection()),
      benchmarksSection(),
      timelineSection(),
      testsSection(),
      headroomSection(),
      omissionsSection(),
      detailDialog(),
    ]),
  );
header.after(...present([navigation()]));

function followHash() {
  readHash();
  if (["q", "status", "suite", "group"].some((key) => state[key])) goTo("tests");
}

addEventListener("keydown", focusSearch);
addEventListener("hashchange", followHash);
followHash();
