// All that is known of one test, in a dialog.

const NO_ROOM = "This page had no room for it.";

function failureView([kind, messagePlace, tracePlace]) {
  const [message, trace] = [data.messages[messagePlace], data.traces[tracePlace]];
  return [
    html("h3", { class: "kind-title" }, words(kind)),
    message && !trace?.includes(message) && textBlock(message),
    trace && textBlock(trace),
    (messagePlace === null || tracePlace === null) && quiet(NO_ROOM),
    message === "" && trace === "" && quiet("The runner gave no reason."),
  ];
}

/** Starts at its end, where the cause mostly is. It has no height until it is shown. */
function logBlock(text) {
  const block = fill(textBlock(text), { class: "log" }, []);
  requestAnimationFrame(() => (block.scrollTop = block.scrollHeight));
  return block;
}

function logView(test) {
  const [name, { log }] = [columns.log[test], aboutOf(test)];
  if (!name) return null;
  const place = quiet(html("code", {}, name));
  if (!log) return [place, quiet("The page holds only the logs of tests that failed.")];
  if (log.absent) return [place, quiet(`Not in this page: ${log.absent}.`)];
  return [place, log.text === null ? quiet(NO_ROOM) : logBlock(data.logs[log.text])];
}

function figuresOf(test) {
  const { entry } = aboutOf(test);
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
  const { failures = [], further, remarks = [] } = aboutOf(test);
  const log = logView(test);
  return div(
    "detail",
    div("detail-top", badge(statusOf(test)), button("plain", close, "Close")),
    html("h2", { id: "detail-name" }, nameOf(test)),
    quiet(classOf(test)),
    pairs("figures", figuresOf(test)),
    remarks.map((place) => html("p", { class: "remark" }, data.messages[place] ?? NO_ROOM)),
    historyChart(test),
    failures.map(failureView),
    further && quiet(`Not in this page: ${counted(further, "further failure")} of this test.`),
    log && [html("h3", {}, "Log"), log],
  );
}

function detailDialog() {
  let isOutside = false;
  const dialog = html("dialog", {
    "aria-labelledby": "detail-name",
    // The event comes late, when another test may be open already.
    onclose: () => dialog.open || setState({ test: "" }),
    // Only a click that began on the backdrop: a selection may end there.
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
