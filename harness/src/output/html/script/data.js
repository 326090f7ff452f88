// Reads the JSON from data.rs. A test is an index into the columns.

const data = JSON.parse(document.getElementById("data").textContent);
const columns = data.tests;
const allTests = Array.from(columns.name.keys());

/** The most urgent first. */
const STATUSES = {
  unexpected: { label: "Unexpected", icon: "failed" },
  not_run: { label: "Not run", icon: "incomplete" },
  flaky: { label: "Flaky", icon: "flaky" },
  now_passing: { label: "Now passing", icon: "rising" },
  known: { label: "Known", icon: "known" },
  passed: { label: "Passed", icon: "passed" },
  skipped: { label: "Skipped", icon: "skipped" },
};

const statusOf = (test) => columns.statuses[columns.status[test]];
const secondsOf = (test) => columns.seconds[test] ?? 0;
const detailsOf = (test) => data.about[test] ?? {};
const nameOf = (test) => columns.name[test] || "(nameless)";
const totalSeconds = (tests) => tests.reduce((sum, test) => sum + secondsOf(test), 0);
const hasRun = (test) => !["skipped", "not_run"].includes(statusOf(test));

/** Empty if the class equals the test's name. */
function classOf(test) {
  const name = columns.classes[columns.class[test]];
  return name === columns.name[test] ? "" : name;
}

/** The fraction of its timeout that a test used, or null if it has none. */
function shareOfLimit(test) {
  const limit = columns.limit[test];
  return limit > 0 && hasRun(test) ? secondsOf(test) / limit : null;
}

/** Errors in the form of a signature. */
const inOneLine = (errors) =>
  errors.trim().replaceAll("\n\n", " | ").replaceAll(":\n", ": ").replaceAll("\n", "; ");

const titleOf = (group) => (group.errors ? inOneLine(group.errors) : group.signature);

/** One line on why a test failed or did not run. */
function reasonOf(test) {
  const { failures, remarks } = detailsOf(test);
  const errors = data.messages[failures?.[0][1]];
  if (errors) return inOneLine(errors);
  // Without its own errors, a test has only what it shares with its group.
  const shared = data.groups[groupIndices.get(test)]?.signature;
  const own = [failures?.[0][2], remarks?.[0]].map((index) => data.messages[index]);
  return (shared || own.find(Boolean) || "").trim().split("\n")[0];
}

/** The entry of the list that applies to a test, if any. */
const entryOf = (test) => data.entries[detailsOf(test).entry];
const categoryOf = (test) => data.categories[entryOf(test)?.category];

/** A benchmark point has no time as a test, so it shows the time that was measured. */
function timeOf(test) {
  const point = comparisons.get(test);
  return point ? microseconds(point.candidate) : duration(secondsOf(test));
}

/** The name and version of a suite's `library` or `baseline`. Empty if it has none. */
const libraryOf = ({ facts }, role) =>
  [facts[role], facts[`${role}_version`]].filter(Boolean).join(" ");

/** A map from each key to its items. `Map.groupBy` is too new for some browsers. */
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Pairs of a status and its count, without the zeros. */
function tally(tests) {
  const counts = columns.statuses.map(() => 0);
  for (const test of tests) counts[columns.status[test]]++;
  return Object.keys(STATUSES)
    .map((status) => [status, counts[columns.statuses.indexOf(status)]])
    .filter(([, count]) => count > 0);
}

const suites = data.suites.map(([label, suite], index) => ({ ...suite, label, index, tests: [] }));
const suiteOf = (test) => suites[columns.suite[test]];
for (const test of allTests) suiteOf(test).tests.push(test);

const groupIndices = new Map();
data.groups.forEach((group, index) => group.tests.forEach((test) => groupIndices.set(test, index)));

const comparisons = new Map(data.comparisons);
const totals = tally(allTests);
