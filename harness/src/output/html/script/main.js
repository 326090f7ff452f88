// Puts the page together. A section with nothing to show is null.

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
const list = testsList();
const sections = withoutEmpty([
  div("overview", failuresSection(), suitesSection()),
  knownSection(),
  benchmarksSection(),
  timelineSection(),
  list.view,
  headroomSection(),
  omissionsSection(),
  detailDialog(list.focusRow),
]);
document.getElementById("plain").replaceWith(...sections);
header.after(...withoutEmpty([navigation()]));

addEventListener("keydown", focusSearch);
addEventListener("popstate", followHash);
followHash();
