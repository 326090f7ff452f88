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
const chosenStatuses = () => state.status.split(",").filter(Boolean);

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
  // The terminal prints `suite: key`.
  lowercased.suites ??= lower(suites.map((suite) => `${suite.label}:`));
  lowercased.messages ??= lower(data.messages);
  lowercased.signatures ??= lower(data.groups.map((group) => group.signature));
  lowercased.categories ??= lower(data.categories.map((category) => category.name));
  lowercased.contacts ??= lower(data.contacts);
  lowercased.entries ??= lower(data.entries.map((entry) => entry.key));
  const has = {};
  for (const [name, texts] of Object.entries(lowercased)) {
    has[name] = texts.map((text) => text.includes(term));
  }
  const isInEntry = ({ category, owner, issue }) =>
    has.categories[category] || has.contacts[owner] || has.contacts[issue];
  const isInDetails = (test, { failures, remarks, entry }) =>
    failures?.some(([, errors, message]) => has.messages[errors] || has.messages[message]) ||
    remarks?.some((remark) => has.messages[remark]) ||
    (entry !== undefined && (has.entries[entry] || isInEntry(data.entries[entry]))) ||
    has.signatures[groupIndices.get(test)];
  const [keys, forms] = [dottedKeys(), dottedForms(term)];
  return (test) =>
    has.suites[columns.suite[test]] ||
    forms.some((form) => keys[test].includes(form)) ||
    (test in data.about && isInDetails(test, data.about[test]));
}

/** Drops the quotes that a command has around a test's name. */
const searchTerms = () =>
  state.q
    .toLowerCase()
    .replace(/^\s*(['"])(.+)\1\s*$/, "$2")
    .split(/\s+/)
    .filter(Boolean);

/** Applies every filter except the status filter, whose buttons count these tests. */
function foundTests() {
  const checks = searchTerms().map(searchFilter);
  if (state.suite) checks.unshift((test) => suiteOf(test).label === state.suite);
  if (state.category) checks.unshift((test) => categoryOf(test)?.name === state.category);
  if (state.group) {
    // A link names a group by one of its tests.
    const group = groupIndices.get(linkedTests(state.group)[0]) ?? null;
    checks.unshift((test) => groupIndices.get(test) === group);
  }
  return checks.reduce((tests, check) => tests.filter(check), sortedTests());
}
