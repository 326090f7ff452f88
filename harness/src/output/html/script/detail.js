// The dialog with one test's details.

/** Whether `text` has a line that is in none of the `shown` texts. */
const addsTo = (text, ...shown) =>
  text?.split("\n").some((line) => !["", ...shown].some((other) => other?.includes(line.trim())));

/** Marks the first line of the errors, and scrolls past the frames above it. */
function traceBlock(trace, errors) {
  const line = errors?.split("\n")[0];
  // Source code that raises the error may quote it earlier.
  const at = line ? trace.lastIndexOf(line) : -1;
  if (at < 0) return textBlock(trace);
  const marked = wrap("mark", line);
  const block = textBlock([trace.slice(0, at), marked, trace.slice(at + line.length)]);
  requestAnimationFrame(() => (block.scrollTop = marked.offsetTop - 0.7 * block.clientHeight));
  return fill(block, { class: "trace" }, []);
}

/** A failure's `errors`, and the `rest` of its texts as far as they say more. */
function failureViews([kind, errorsIndex, messageIndex, traceIndex]) {
  const [message, trace] = [data.messages[messageIndex], data.traces[traceIndex]];
  const errors = data.messages[errorsIndex] || message;
  const rest = withoutEmpty([
    addsTo(message, errors, trace) && traceBlock(message, errors),
    addsTo(trace, errors) && traceBlock(trace, errors),
    (messageIndex === null || traceIndex === null) && quiet(NO_ROOM),
  ]);
  return {
    errors: [
      html("h3", { class: "kind-title" }, words(kind)),
      errors && fill(textBlock(errors), { class: "errors" }, []),
      message === "" && trace === "" && quiet("The runner gave no reason."),
    ],
    rest,
  };
}

/** Scrolls to the end, where the cause usually is. The block has no height until it is shown. */
function logBlock(text) {
  const block = fill(textBlock(text), { class: "log" }, []);
  requestAnimationFrame(() => (block.scrollTop = block.scrollHeight));
  return block;
}

function logView(test) {
  const [name, { log }] = [columns.log[test], detailsOf(test)];
  if (!name) return null;
  const path = quiet(wrap("code", name));
  if (!log) return [path, quiet("The page holds only the logs of tests that failed.")];
  if (log.absent) return [path, quiet(`Not in this page: ${log.absent}.`)];
  return [path, log.text === null ? quiet(NO_ROOM) : logBlock(data.logs[log.text])];
}

/** The ranks' last calls side by side. The call that matters is in the same row for all. */
function callsView(ranks) {
  if (!ranks?.columns.length) return null;
  const length = Math.max(...ranks.columns.map(({ calls }) => calls.length));
  const rows = Array.from({ length }, (_, row) => ranks.columns.map(({ calls }) => calls[row]));
  const cell = (call) =>
    call
      ? div(`call ${call.is_marked ? "marked" : ""}`, wrap("code", call.call), quiet(call.state))
      : "";
  const cells = rows.filter((row) => row.some(Boolean)).map((row) => row.map(cell));
  const others = ranks.ranks_without_column;
  return [
    wrap("h3", "Last calls"),
    div("calls", table(ranks.columns.map((column) => column.ranks), cells)),
    others > 0 && quiet(`${counted(others, "more rank")} made other calls.`),
  ];
}

function pointProperties(test, point) {
  const time = (side, role) =>
    [microseconds(point[side]), libraryOf(suiteOf(test), role)].filter(Boolean).join(" on ");
  return [
    ["Candidate", time("candidate", "library")],
    ["Baseline", time("baseline", "baseline")],
    ["Ratio", `${ratioInWords(point)}, limit ${rounded(point.limit)}`],
    ["Interval", `${CONFIDENCE} confidence or more, from ${counted(point.rounds, "round")}`],
  ];
}

function propertiesOf(test) {
  const [limit, started, share] = [columns.limit[test], columns.started[test], shareOfLimit(test)];
  const point = comparisons.get(test);
  return [
    ["Suite", suiteOf(test).label],
    ...(point ? pointProperties(test, point) : [["Time", hasRun(test) && timeOf(test)]]),
    ["Timeout", !point && share !== null && `${duration(limit)}, ${percent(share)} used`],
    ["Started", started != null && `${duration(started / 1000)} after the first test`],
  ].filter(([, value]) => value);
}

/** The chance that a true ratio is within both of its bounds. */
const CONFIDENCE = `${rounded(100 * (1 - data.risks[0] - data.risks[1]))}%`;

const ratioInWords = ({ ratio, low, high }) =>
  `${rounded(ratio)} (${rounded(low)} to ${rounded(high)})`;

const closeTest = () => setState({ test: "" });

const panel = (status, name, ...children) =>
  div(
    `detail ${status ?? ""}`,
    div("detail-top", status ? badge(status) : span(""), button("plain", closeTest, "Close")),
    html("h2", { id: "detail-name" }, name),
    children,
  );

function detailView(test) {
  const { failures = [], further, remarks = [], ranks } = detailsOf(test);
  const [first, ...others] = failures.map(failureViews);
  const log = logView(test);
  return panel(statusOf(test), nameOf(test), [
    quiet(classOf(test)),
    first?.errors,
    remarks.map(remarkView),
    callsView(ranks),
    renameView(test),
    entryView(test),
    rerunView(test, "this test"),
    definitionList("figures", propertiesOf(test)),
    first?.rest.length > 0 && [wrap("h3", "Traceback and output"), first.rest],
    others.map(({ errors, rest }) => [errors, rest]),
    further && quiet(`Not in this page: ${counted(further, "further failure")} of this test.`),
    historyChart(test),
    log && [wrap("h3", "Log"), log],
  ]);
}

/** For a link that names no test of this run, or several. */
function noTestView(link, matches) {
  const title = matches
    ? `${counted(matches, "test")} of this run have this name`
    : "This run has no such test";
  const q = matches ? link : link.split(/::|: /).at(-1);
  const search = button("link", () => listOnly({ q }), `Search for ${q}`);
  return panel(null, title, quiet(wrap("code", link)), search);
}

/** `focusRow` takes the focus when a test closes that no button had opened. */
function detailDialog(focusRow) {
  let [isOutside, hasOpener, test] = [false, false, undefined];
  const dialog = html("dialog", {
    "aria-labelledby": "detail-name",
    // The close event is asynchronous, so another test may already be open.
    onclose: () => dialog.open || closeTest(),
    // Close only if the click began on the backdrop, since a text selection may end there.
    onpointerdown: (event) => (isOutside = event.target === dialog),
    onclick: (event) => isOutside && event.target === dialog && closeTest(),
  });
  watch(["test"], () => {
    if (!state.test) {
      dialog.close();
      if (dialog.hasChildNodes() && !hasOpener) focusRow(test);
      return;
    }
    const tests = linkedTests(state.test);
    test = tests.length === 1 ? tests[0] : undefined;
    if (!dialog.open) hasOpener = document.activeElement !== document.body;
    replace(dialog, test === undefined ? noTestView(state.test, tests.length) : detailView(test));
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
  });
  return dialog;
}
