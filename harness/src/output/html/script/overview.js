// The counts beside the verdict, the suites, and what the page lacks.

/** The other facts are shown with their suites. */
const HEADLINE_FACTS = ["gpu", "gpus", "virtual_gpus", "cuda", "rocm", "driver", "commit"];
const LIBRARIES_SHOWN = 4;

const sharedFacts = Object.entries(suites[0]?.facts ?? {}).filter(([name, value]) =>
  suites.every((suite) => suite.facts[name] === value),
);

function countTiles() {
  const tile = ([status, count]) =>
    button(`tile ${status}`, () => listOnly({ status }), wrap("b", number(count)), badge(status));
  return totals.length > 0 && div("tiles", totals.map(tile));
}

/** Only some suites load the library, so it is not among the shared facts. */
function librariesInWords(role) {
  const names = [...new Set(suites.map((suite) => libraryOf(suite, role)))].filter(Boolean);
  return names.length > LIBRARIES_SHOWN ? counted(names.length, "version") : names.join(", ");
}

function runFacts() {
  const shared = new Map(sharedFacts);
  const facts = [
    ["run", data.time && utcTime(data.time)],
    ["scope", data.scopes.join(", ")],
    ...["library", "baseline"].map((role) => [role, librariesInWords(role)]),
    ...HEADLINE_FACTS.map((name) => [words(name), shared.get(name)]),
  ].filter(([, value]) => value);
  return definitionList("facts", facts);
}

function suiteView({ label, facts, lacks_proof, tests }) {
  const counts = tally(tests);
  const seconds = totalSeconds(tests);
  const count = ([status, count]) => span("count", statusIcon(status), number(count));
  const noProof = lacks_proof && span("count", icon("not_run"), "No proof");
  const noTests = !tests.length && "no tests of its own";
  const summary = span("counts", noProof, counts.map(count), noTests);
  const title = [span("suite-top", wrap("b", label), summary), proportions(counts)];
  const view = collapsed(title, () => [
    definitionList("figures", [["Tests' time", duration(seconds)], ...Object.entries(facts)]),
    tests.length > 0 &&
      button("plain", () => listOnly({ suite: label }), `List ${counted(tests.length, "test")}`),
  ]);
  view.className = lacks_proof ? "suite unproven" : "suite";
  return view;
}

function suitesSection() {
  if (suites.length === 0) return null;
  const remark = `${counted(allTests.length, "test")} in ${counted(suites.length, "suite")}`;
  const hasFailed = new Set([...groupIndices.keys()].map(suiteOf));
  const severity = (suite) => 2 * hasFailed.has(suite) + suite.lacks_proof;
  const worstFirst = suites.slice().sort((a, b) => severity(b) - severity(a));
  const list = showMoreList("card suites", worstFirst, 24, suiteView);
  return section("suites", "Suites", remark, list);
}

function omissionsSection() {
  if (data.omissions.length === 0) return null;
  const list = wrap("ul", ...data.omissions.map((sentence) => wrap("li", sentence)));
  return section("omissions", "Not in this page", null, div("card padded", list));
}
