// The filters and the open test. They live in the URL's hash, so a view can be shared.

const FILTERS = { q: "", status: "", suite: "", group: "", category: "" };
const DEFAULTS = { ...FILTERS, sort: "status", page: "1", test: "" };
const state = { ...DEFAULTS };
const watchers = [];
/** Marks the history entry that opening a test added, so that Back closes the test. */
const OPENED_HERE = "opened here";
/** `history.back()` is asynchronous. Until it is done, the URL must not be written. */
let isGoingBack = false;

function setState(changes) {
  for (const [key, value] of Object.entries(changes)) state[key] = String(value);
  watchers.forEach((watcher) => watcher());
  writeHash();
}

function writeHash() {
  if (isGoingBack) return;
  if (!state.test && history.state === OPENED_HERE) {
    isGoingBack = true;
    return history.back();
  }
  const chosen = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]);
  const url = new URL(location.href);
  const opens = state.test && !new URLSearchParams(url.hash.slice(1)).get("test");
  // Colons, commas and slashes are legal in a hash, and keep a test's name readable.
  url.hash = String(new URLSearchParams(chosen)).replace(/%3A|%2C|%2F/g, decodeURIComponent);
  try {
    if (opens) history.pushState(OPENED_HERE, "", url);
    else history.replaceState(history.state, "", url);
  } catch {
    // Sandboxed frames forbid both. The page works without them.
  }
}

/** Shows the view that the URL names. A link that says anything of the list lands on the list. */
function followHash() {
  if (isGoingBack) {
    isGoingBack = false;
    return writeHash();
  }
  const given = new URLSearchParams(location.hash.slice(1));
  const before = { ...state };
  for (const key of Object.keys(DEFAULTS)) state[key] = given.get(key) ?? DEFAULTS[key];
  const listKeys = Object.keys(DEFAULTS).filter((key) => key !== "test");
  const isSameList = listKeys.every((key) => state[key] === before[key]);
  const onlyTogglesTest = isSameList && state.test !== before.test;
  watchers.forEach((watcher) => watcher());
  if (listKeys.some((key) => given.has(key)) && !onlyTogglesTest) goTo("tests");
}

const openTest = (test) => setState({ test: linkTo(test) });

/** Calls `draw` whenever one of `keys` has changed. */
function watch(keys, draw) {
  let seen;
  watchers.push(() => {
    const now = JSON.stringify(keys.map((key) => state[key]));
    if (now === seen) return;
    seen = now;
    draw();
  });
}

/** Lists the tests that pass `filters`, and drops all other filters. */
function listOnly(filters) {
  setState({ ...DEFAULTS, ...filters });
  goTo("tests");
}
