// Which tests the filters leave, and in which order.

const urgency = columns.statuses.map((status) => Object.keys(STATUSES).indexOf(status));

/** The lowest rank comes first. Equal ranks stay in the runner's order. */
const ORDERS = new Map([
  ["status", { label: "Most urgent first", rank: (test) => urgency[columns.status[test]] }],
  ["run", { label: "Runner's order", rank: (test) => test }],
  ["time", { label: "Slowest first", rank: (test) => -secondsOf(test) }],
]);
if (columns.limit.length > 0) {
  const rank = (test) => -(shareOfLimit(test) ?? -1);
  ORDERS.set("limit", { label: "Nearest its timeout", rank });
}
if (columns.started.length > 0) {
  const rank = (test) => columns.started[test] ?? Number.MAX_VALUE;
  ORDERS.set("start", { label: "Started first", rank });
}

const chosenOrder = () => (ORDERS.has(state.sort) ? state.sort : DEFAULTS.sort);
const chosenStatuses = () =>
  state.status.split(",").filter((name) => columns.statuses.includes(name));

function sortedTests() {
  const order = ORDERS.get(chosenOrder());
  if (!order.tests) {
    const ranks = allTests.map(order.rank);
    order.tests = allTests.slice().sort((a, b) => ranks[a] - ranks[b]);
  }
  return order.tests;
}

/** A cache of the searched texts. A text that many tests share is searched only once. */
const lowercased = {};

function searchFilter(term) {
  const lower = (texts) => texts.map((text) => text.toLowerCase());
  lowercased.keys ??= lower(allTests.map(keyOf));
  lowercased.suites ??= lower(suites.map((suite) => suite.label));
  lowercased.messages ??= lower(data.messages);
  lowercased.signatures ??= lower(data.groups.map((group) => group.signature));
  const [inSuite, inMessage, inSignature] = ["suites", "messages", "signatures"].map((name) =>
    lowercased[name].map((text) => text.includes(term)),
  );
  const isInDetails = (test, { signature, failures, remarks, entry }) =>
    inMessage[signature] ||
    failures?.some(([, message]) => inMessage[message]) ||
    remarks?.some((remark) => inMessage[remark]) ||
    entry?.category.toLowerCase().includes(term) ||
    inSignature[groupIndices.get(test)];
  return (test) =>
    inSuite[columns.suite[test]] ||
    lowercased.keys[test].includes(term) ||
    (test in data.about && isInDetails(test, data.about[test]));
}

/** Applies every filter except the status filter, whose buttons count these tests. */
function foundTests() {
  const checks = state.q.toLowerCase().split(/\s+/).filter(Boolean).map(searchFilter);
  const suite = itemAt(suites, state.suite);
  if (suite) checks.unshift((test) => columns.suite[test] === suite.index);
  if (itemAt(data.groups, state.group)) {
    checks.unshift((test) => groupIndices.get(test) === Number(state.group));
  }
  return checks.reduce((tests, check) => tests.filter(check), sortedTests());
}
