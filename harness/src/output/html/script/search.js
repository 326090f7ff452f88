// Which tests the filters leave, and in which order.

const urgency = columns.statuses.map((status) => Object.keys(STATUSES).indexOf(status));

/** The least rank comes first. Equal ranks stay in the runner's order. */
const ORDERS = new Map([
  ["status", { label: "Most urgent first", rank: (test) => urgency[columns.status[test]] }],
  ["run", { label: "Runner's order", rank: (test) => test }],
  ["time", { label: "Slowest first", rank: (test) => -secondsOf(test) }],
]);
if (columns.limit.length > 0) {
  ORDERS.set("limit", {
    label: "Nearest its timeout",
    rank: (test) => -(shareOfLimit(test) ?? -1),
  });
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

/** The texts that tests share are searched once each, and not once for each test. */
const lowered = {};

function finder(term) {
  const lower = (texts) => texts.map((text) => text.toLowerCase());
  lowered.keys ??= lower(allTests.map(keyOf));
  lowered.suites ??= lower(suites.map((suite) => suite.label));
  lowered.messages ??= lower(data.messages);
  lowered.signatures ??= lower(data.groups.map((group) => group.signature));
  const [inSuite, inMessage, inSignature] = ["suites", "messages", "signatures"].map((name) =>
    lowered[name].map((text) => text.includes(term)),
  );
  const isInAbout = (test, { signature, failures, remarks, entry }) =>
    inMessage[signature] ||
    failures?.some(([, message]) => inMessage[message]) ||
    remarks?.some((remark) => inMessage[remark]) ||
    entry?.category.toLowerCase().includes(term) ||
    inSignature[groupPlaces.get(test)];
  return (test) =>
    inSuite[columns.suite[test]] ||
    lowered.keys[test].includes(term) ||
    (test in data.about && isInAbout(test, data.about[test]));
}

/** Before the filter by status, whose buttons count these. */
function foundTests() {
  const checks = state.q.toLowerCase().split(/\s+/).filter(Boolean).map(finder);
  const suite = itemAt(suites, state.suite);
  if (suite) checks.unshift((test) => columns.suite[test] === suite.place);
  if (itemAt(data.groups, state.group)) {
    checks.unshift((test) => groupPlaces.get(test) === Number(state.group));
  }
  return checks.reduce((tests, check) => tests.filter(check), sortedTests());
}
