// The counts beside the verdict, the suites, and what the page lacks.

/** The rest are with the suites. */
const HEADLINE_FACTS = ["gpu", "gpus", "virtual_gpus", "cuda", "rocm", "driver", "commit"];

const sharedFacts = Object.entries(suites[0]?.facts ?? {}).filter(([name, value]) =>
  suites.every((suite) => suite.facts[name] === value),
);

function countTiles() {
  const tile = ([status, count]) =>
    button(
      `tile ${status}`,
      () => listOnly({ status }),
      html("b", {}, number(count)),
      badge(status),
    );
  return totals.length > 0 && div("tiles", totals.map(tile));
}

function runFacts() {
  const shared = new Map(sharedFacts);
  const facts = [
    ["run", data.time && moment(data.time)],
    ["scope", data.scopes.join(", ")],
    ...HEADLINE_FACTS.map((name) => [words(name), shared.get(name)]),
  ];
  return pairs(
    "facts",
    facts.filter(([, value]) => value),
  );
}

function suiteView({ label, facts, lacks_proof, place, tests }) {
  const counts = tally(tests);
  const seconds = tests.reduce((sum, test) => sum + secondsOf(test), 0);
  const count = ([status, count]) => span("count", statusIcon(status), number(count));
  const view = folded(
    [
      span(
        "suite-top",
        html("b", {}, label),
        span(
          "counts",
          lacks_proof && span("count", icon("not_run"), "No proof"),
          counts.map(count),
          !tests.length && "no tests of its own",
        ),
      ),
      proportions(counts),
    ],
    () => [
      pairs("figures", [["Tests' time", duration(seconds)], ...Object.entries(facts)]),
      tests.length > 0 &&
        button("plain", () => listOnly({ suite: place }), `List ${counted(tests.length, "test")}`),
    ],
  );
  view.className = lacks_proof ? "suite unproven" : "suite";
  return view;
}

function suitesSection() {
  if (suites.length === 0) return null;
  const remark = `${counted(allTests.length, "test")} in ${counted(suites.length, "suite")}`;
  const hasFailed = new Set([...groupPlaces.keys()].map(suiteOf));
  const trouble = (suite) => 2 * hasFailed.has(suite) + suite.lacks_proof;
  const worstFirst = suites.slice().sort((a, b) => trouble(b) - trouble(a));
  return section("suites", "Suites", remark, inSteps("card suites", worstFirst, 24, suiteView));
}

function omissionsSection() {
  if (data.omissions.length === 0) return null;
  const list = html(
    "ul",
    {},
    data.omissions.map((sentence) => html("li", {}, sentence)),
  );
  return section("omissions", "Not in this page", null, div("card padded", list));
}
