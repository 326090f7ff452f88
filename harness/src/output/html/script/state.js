// The filters and the open test. They live in the URL's hash, so a view can be shared.

const DEFAULTS = { q: "", status: "", suite: "", group: "", sort: "status", page: "1", test: "" };
const state = { ...DEFAULTS };
const watchers = [];

function readHash() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const key of Object.keys(DEFAULTS)) state[key] = given.get(key) ?? DEFAULTS[key];
  watchers.forEach((watcher) => watcher());
}

function setState(changes) {
  for (const [key, value] of Object.entries(changes)) state[key] = String(value);
  watchers.forEach((watcher) => watcher());
  const chosen = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]);
  const url = new URL(location.href);
  url.hash = new URLSearchParams(chosen).toString();
  try {
    history.replaceState(null, "", url);
  } catch {
    // Sandboxed frames forbid replaceState. The filters work without it.
  }
}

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

/** The item of `items` that a value from the hash names, if any. */
const itemAt = (items, value) => (/^\d+$/.test(value) ? items[Number(value)] : undefined);

function goTo(id) {
  const section = document.getElementById(id);
  section?.scrollIntoView();
  section?.focus({ preventScroll: true });
}

/** Lists the tests that pass `filters`, and drops all other filters. */
function listOnly(filters) {
  setState({ ...DEFAULTS, ...filters });
  goTo("tests");
}
