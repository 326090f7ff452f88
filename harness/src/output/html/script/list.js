// All tests, a page at a time, with the controls that filter them.

const PAGE_SIZE = 25;

const setFilter = (changes) => setState({ page: 1, ...changes });

function choice(key, label, options, chosen) {
  const select = html("select", {
    "aria-label": label,
    onchange: () => setFilter({ [key]: select.value }),
  });
  for (const [value, text] of options) select.append(html("option", { value }, text));
  watch([key], () => (select.value = chosen()));
  return select;
}

function searchControls() {
  const search = html("input", {
    id: "search",
    type: "search",
    placeholder: "Search names and messages ( / )",
    "aria-label": "Search tests",
    autocomplete: "off",
    spellcheck: "false",
    oninput: () => setFilter({ q: search.value }),
  });
  watch(["q"], () => search.value === state.q || (search.value = state.q));
  const suiteOptions = [["", "All suites"], ...suites.map(({ label }) => [label, label])];
  const orderOptions = [...ORDERS].map(([name, { label }]) => [name, label]);
  return div(
    "controls",
    search,
    suites.length > 1 && choice("suite", "Suite", suiteOptions, () => state.suite),
    choice("sort", "Order", orderOptions, chosenOrder),
  );
}

function statusChip(status) {
  const toggle = () => {
    const chosen = new Set(chosenStatuses());
    if (!chosen.delete(status)) chosen.add(status);
    setFilter({ status: [...chosen].join(",") });
  };
  const count = span("quiet");
  const element = button(`chip ${status}`, toggle, badge(status), " ", count);
  const update = (counts) => {
    count.textContent = number(counts.get(status) ?? 0);
    const isChosen = chosenStatuses().includes(status);
    element.setAttribute("aria-pressed", isChosen);
    element.hidden = !isChosen && !columns.statuses.includes(status);
  };
  return { element, update };
}

function rowView(test) {
  const where = [suites.length > 1 && suiteOf(test).label, classOf(test)].filter(Boolean);
  const category = categoryOf(test)?.name;
  const row = testButton("row", test, [
    badge(statusOf(test)),
    span("row-text", span("name", nameOf(test)), span("quiet", where.join(" · "))),
    span("reason quiet", category && span("tag", category), reasonOf(test).slice(0, 300)),
    data.history && span("row-history", historyStrip(test)),
    span("time quiet", timeOf(test)),
  ]);
  return wrap("li", row);
}

/** Names the filters that have no control of their own. */
function clearLabel() {
  if (state.group) return "Only one group of failures: clear filters";
  return state.category ? `Only ${state.category}: clear filters` : "Clear filters";
}

/** The section, and a function that moves the focus to a test's row. */
function testsList() {
  if (allTests.length === 0) return { view: null, focusRow() {} };
  let [shown, page, pages] = [[], 1, 1];
  const chips = Object.keys(STATUSES).map(statusChip);
  const rows = html("ul", { class: "rows" });
  const range = html("span", { id: "range", class: "quiet", role: "status" });
  const clear = button("link", () => {
    setState({ ...DEFAULTS, sort: state.sort });
    document.getElementById("search").focus();
  });
  // The buttons are never disabled, since that would drop the keyboard focus.
  const turnPage = (step) => () => setState({ page: Math.min(Math.max(page + step, 1), pages) });
  const previous = button("plain", turnPage(-1), "Previous");
  const next = button("plain", turnPage(1), "Next");

  const filters = Object.keys(FILTERS);
  watch([...filters, "sort"], () => {
    const [found, statuses] = [foundTests(), chosenStatuses()];
    const counts = new Map(tally(found));
    chips.forEach((chip) => chip.update(counts));
    shown = statuses.length ? found.filter((test) => statuses.includes(statusOf(test))) : found;
    clear.hidden = filters.every((key) => state[key] === "");
    clear.textContent = clearLabel();
  });
  watch([...filters, "sort", "page"], () => {
    pages = Math.max(1, Math.ceil(shown.length / PAGE_SIZE));
    page = Math.min(Math.max(Number.parseInt(state.page, 10) || 1, 1), pages);
    const [start, end] = [(page - 1) * PAGE_SIZE, Math.min(page * PAGE_SIZE, shown.length)];
    replace(rows, shown.slice(start, end).map(rowView));
    range.textContent = shown.length
      ? `${number(start + 1)}–${number(end)} of ${number(shown.length)}`
      : "No test matches";
    previous.setAttribute("aria-disabled", page === 1);
    next.setAttribute("aria-disabled", page === pages);
    previous.hidden = next.hidden = pages === 1;
  });

  function focusRow(test) {
    const at = shown.indexOf(test);
    if (at < 0) return goTo("tests");
    setState({ page: Math.floor(at / PAGE_SIZE) + 1 });
    rows.children[at % PAGE_SIZE].firstChild.focus();
  }

  const toggles = chips.map((chip) => chip.element);
  const bar = div("list-bar", div("chips", toggles, clear), div("pager", range, previous, next));
  const depth = Math.min(data.history?.depth ?? 0, RUNS_IN_A_ROW);
  const remark = depth > 0 && `With up to ${counted(depth, "earlier run")} of each, oldest first`;
  const view = section("tests", "Tests", remark, div("card", searchControls(), bar, rows));
  return { view, focusRow };
}
