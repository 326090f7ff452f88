// A test's earlier runs, as bars: the height is the time, and a sign marks what did not pass.

const RUNS_IN_A_ROW = 10;
/** The history does not know which failures were expected. */
const STATUS_OF_MARK = { failed: "unexpected" };
const MARK_OF_STATUS = { unexpected: "failed", known: "failed", now_passing: "passed" };

/** Oldest first. */
function earlierRuns(test) {
  const flat = data.history?.results[test] ?? [];
  const runs = [];
  for (let at = flat.length - 3; at >= 0; at -= 3) {
    const [record, mark, milliseconds] = flat.slice(at, at + 3);
    const result = { mark: data.history.marks[mark], seconds: milliseconds / 1000 };
    runs.push({ ...data.history.records[record], ...result });
  }
  return runs;
}

function historyInWords(runs) {
  const parts = ["failed", "flaky", "passed", "skipped", "not_run"]
    .map((mark) => [mark, runs.filter((run) => run.mark === mark).length])
    .filter(([, count]) => count > 0)
    .map(([mark, count]) => `${count} ${words(mark)}`);
  return `${counted(runs.length, "earlier run")}: ${parts.join(", ")}`;
}

const markIcon = (mark) => icon(STATUS_OF_MARK[mark] ?? mark);

/** For a row: a pass is a dot, and anything else has its icon. */
function historyStrip(test) {
  const runs = earlierRuns(test).slice(-RUNS_IN_A_ROW);
  if (runs.length === 0) return null;
  const sign = ({ mark }) => (mark === "passed" ? span("dot passed") : markIcon(mark));
  return labelled("strip", historyInWords(runs), runs.map(sign));
}

function historyChart(test) {
  const earlier = earlierRuns(test);
  if (earlier.length === 0) return null;
  const status = statusOf(test);
  const { facts } = suiteOf(test);
  const own = { mark: MARK_OF_STATUS[status] ?? status, seconds: secondsOf(test), facts };
  const runs = [...earlier, own];
  const longest = Math.max(...runs.map((run) => run.seconds));
  const when = (run) => (run === own ? "This run" : utcTime(run.time));
  const bar = (run) =>
    html(
      "span",
      { class: run.mark, title: `${when(run)}: ${words(run.mark)}, ${duration(run.seconds)}` },
      html("i", { style: { height: cssShare(longest && (0.8 * run.seconds) / longest) } }),
      markIcon(run.mark),
    );
  const changes = (run, before = run) =>
    Object.entries(run.facts)
      .filter(([name, value]) => before.facts[name] !== value)
      .map((fact) => fact.join(" "))
      .join(", ");
  const row = (run, at) => [
    when(run),
    words(run.mark),
    duration(run.seconds),
    changes(run, runs[at - 1]),
  ];
  const tallest = `The last bar is this run, and the tallest is ${duration(longest)}.`;
  const header = ["Run", "Outcome", "Time", "New facts"];
  return [
    wrap("h3", "History"),
    quiet(`${historyInWords(earlier)}. ${tallest}`),
    html("div", { class: "runs", "aria-hidden": true }, runs.map(bar)),
    collapsed("Each run", () => table(header, runs.map(row).reverse())),
  ];
}
