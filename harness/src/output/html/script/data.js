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
const hasRun = (test) => !["skipped", "not_run"].includes(statusOf(test));

/** Empty if the class equals the test's name. */
function classOf(test) {
  const name = columns.classes[columns.class[test]];
  return name === columns.name[test] ? "" : name;
}

/** The test's key in the list of known failures. */
const keyOf = (test) => (classOf(test) ? `${classOf(test)}::${nameOf(test)}` : nameOf(test));

/** The fraction of its timeout that a test used, or null if it has none. */
function shareOfLimit(test) {
  const limit = columns.limit[test];
  return limit > 0 && hasRun(test) ? secondsOf(test) / limit : null;
}

/** One line on why a test failed or did not run. */
function reasonOf(test) {
  const { signature, failures, remarks } = detailsOf(test);
  const own = [signature, failures?.[0][1], remarks?.[0]].map((index) => data.messages[index]);
  const text = data.groups[groupIndices.get(test)]?.signature || own.find(Boolean) || "";
  return text.trim().split("\n")[0];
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
