// The dialog with one test's details.

const NO_ROOM = "Omitted to limit the size of this page.";

const remarkView = (index) => html("p", { class: "remark" }, data.messages[index] ?? NO_ROOM);

function failureView([kind, messageIndex, traceIndex]) {
  const [message, trace] = [data.messages[messageIndex], data.traces[traceIndex]];
  return [
    html("h3", { class: "kind-title" }, words(kind)),
    message && !trace?.includes(message) && textBlock(message),
    trace && textBlock(trace),
    (messageIndex === null || traceIndex === null) && quiet(NO_ROOM),
    message === "" && trace === "" && quiet("The runner gave no reason."),
  ];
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

function propertiesOf(test) {
  const { entry } = detailsOf(test);
  const [limit, started, share] = [columns.limit[test], columns.started[test], shareOfLimit(test)];
  const point = comparisons.get(test);
  return [
    ["Suite", suiteOf(test).label],
    ["Time", duration(secondsOf(test))],
    ["Timeout", share !== null && `${duration(limit)}, ${percent(share)} used`],
    ["Started", started != null && `${duration(started / 1000)} after the first test`],
    ["Category", entry?.category],
    ["Entry", entry?.key],
    ["Issue", entry?.issue],
    ["Baseline", point && microseconds(point.baseline)],
    ["Candidate", point && microseconds(point.candidate)],
    ["Ratio", point && `${ratioInWords(point)}, limit ${rounded(point.limit)}`],
  ].filter(([, value]) => value);
}

const ratioInWords = ({ ratio, low, high }) =>
  `${rounded(ratio)} (${rounded(low)} to ${rounded(high)})`;

function detailView(test, close) {
  const { failures = [], further, remarks = [] } = detailsOf(test);
  const log = logView(test);
  return div(
    "detail",
    div("detail-top", badge(statusOf(test)), button("plain", close, "Close")),
    html("h2", { id: "detail-name" }, nameOf(test)),
    quiet(classOf(test)),
    definitionList("figures", propertiesOf(test)),
    remarks.map(remarkView),
    historyChart(test),
    failures.map(failureView),
    further && quiet(`Not in this page: ${counted(further, "further failure")} of this test.`),
    log && [wrap("h3", "Log"), log],
  );
}

function detailDialog() {
  let isOutside = false;
  const dialog = html("dialog", {
    "aria-labelledby": "detail-name",
    // The close event is asynchronous, so another test may already be open.
    onclose: () => dialog.open || setState({ test: "" }),
    // Close only if the click began on the backdrop, since a text selection may end there.
    onpointerdown: (event) => (isOutside = event.target === dialog),
    onclick: (event) => isOutside && event.target === dialog && close(),
  });
  const close = () => setState({ test: "" });
  watch(["test"], () => {
    const test = itemAt(allTests, state.test);
    if (test === undefined) return dialog.close();
    replace(dialog, detailView(test, close));
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
  });
  return dialog;
}
