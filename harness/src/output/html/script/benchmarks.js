// For each series and mode: both libraries' times, and their ratio against its limit.

const SERIES_AT_ONCE = 6;
const FINDINGS = { slower: "slower", noisy: "too noisy to tell", within: "within the limit" };

const countOf = (points, finding) => points.filter((point) => point.finding === finding).length;

/** Series with slower points come first, and then series with noisy points. */
function benchmarkSeries() {
  const points = [...comparisons].map(([test, point]) => ({ ...point, test }));
  const keyOf = ({ test, series, mode }) => JSON.stringify([columns.suite[test], series, mode]);
  const more = (a, b, finding) => countOf(b, finding) - countOf(a, finding);
  return [...groupBy(points, keyOf).values()]
    .map((points) => points.sort((a, b) => a.bytes - b.bytes))
    .sort((a, b) => more(a, b, "slower") || more(a, b, "noisy"));
}

function findingsInWords(points) {
  return Object.entries(FINDINGS)
    .filter(([finding]) => countOf(points, finding) > 0)
    .map(([finding, text]) => `${number(countOf(points, finding))} ${text}`)
    .join(", ");
}

function timePlot(points, x) {
  const y = timeScale(points.flatMap((point) => [point.baseline, point.candidate]));
  const curve = (side, shapeOf) => {
    const position = (point) => [x.scale(point.bytes), y.scale(point[side])];
    const title = (point) => `${side}, ${bytes(point.bytes)}: ${microseconds(point[side])}`;
    const marks = points.map((point) => mark(shapeOf(point), position(point), title(point)));
    return [line(`curve ${side}`, points.map(position)), marks];
  };
  const baseline = curve("baseline", () => "baseline");
  const candidate = curve("candidate", (point) => point.finding);
  return plot("Median time by size", x, y, baseline, candidate);
}

function ratioPlot(points, x) {
  const values = points.flatMap(({ low, high, ratio, limit }) => [low, high, ratio, limit]);
  const y = ratioScale([1, ...values]);
  const position = (point, field) => [x.scale(point.bytes), y.scale(point[field])];
  const limits = points.map((point) => position(point, "limit"));
  const estimate = (point) => [
    line(`interval ${point.finding}`, [position(point, "low"), position(point, "high")]),
    mark(point.finding, position(point, "ratio"), `${bytes(point.bytes)}: ${ratioInWords(point)}`),
  ];
  return plot(`Candidate over baseline, ${CONFIDENCE} interval`, x, y, [
    horizontal("even", y.scale(1)),
    line("limit", [[PLOT.left, limits[0][1]], ...limits, [PLOT.right, limits.at(-1)[1]]]),
    points.map(estimate),
  ]);
}

function legend(points, suite) {
  const library = (fact, role) => {
    const name = libraryOf(suite, fact);
    return name ? `${name} (${role})` : role;
  };
  const swatch = { class: "plot", viewBox: "0 0 24 12", "aria-hidden": true };
  const key = (label, ...marks) => span("key", svg("svg", swatch, marks), label);
  const stroke = (name) => svgPath(name, "M0,6H24");
  return div(
    "legend quiet",
    key(library("baseline", "baseline"), stroke("curve baseline"), mark("baseline", [12, 6])),
    key(library("library", "candidate"), stroke("curve candidate"), mark("within", [12, 6])),
    key("limit", stroke("limit")),
    ["slower", "noisy"].map(
      (finding) => countOf(points, finding) > 0 && key(finding, mark(finding, [12, 7])),
    ),
  );
}

function figuresTable(points) {
  const row = (point) => [
    testButton("link", point.test, bytes(point.bytes)),
    microseconds(point.baseline),
    microseconds(point.candidate),
    ratioInWords(point),
    rounded(point.limit),
    point.rounds,
    point.finding,
  ];
  const header = ["Size", "Baseline", "Candidate", "Ratio", "Limit", "Rounds", "Finding"];
  return table(header, points.map(row));
}

function seriesView(points) {
  const { series, mode, test } = points[0];
  const suite = suiteOf(test);
  const x = sizeAxis(points);
  return div(
    "card padded series",
    wrap("h3", span("name", series), span("tag", mode)),
    quiet(`${suite.label} · ${findingsInWords(points)}`),
    div("plots", timePlot(points, x), ratioPlot(points, x)),
    legend(points, suite),
    collapsed("Figures", () => figuresTable(points)),
  );
}

function benchmarksSection() {
  if (comparisons.size === 0) return null;
  const remark = `${counted(comparisons.size, "point")}: ${findingsInWords([...comparisons.values()])}`;
  const list = showMoreList("all-series", benchmarkSeries(), SERIES_AT_ONCE, seriesView);
  return section("benchmarks", "Benchmarks", remark, list);
}
