// Plots against time: the runs' failures, and the size of the list.

/** With more runs than this, neighbours share a point. */
const MAX_POINTS = 60;
const MAX_MARKS = 30;
const COUNT_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power));
const SECOND_STEPS = [0.001, 0.01, 0.1, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800];

/** Each has a plot of its own, since thousands of listed failures would flatten the others. */
const RUN_SERIES = [
  ["Failures of listed tests, per run", "known", "known_failures"],
  ["Other failures, per run", "unexpected", "other_failures"],
  ["Flaky tests, per run", "flaky", "flaky"],
  ["Time of listed failures, per run", "known", "known_seconds"],
];

const linearScale = (low, high, from, to) => (value) =>
  Number((from + (low === high ? 0.5 : (value - low) / (high - low)) * (to - from)).toFixed(1));

const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const utcDay = (time) => utcTime(time).slice(0, 10);
const countInWords = (value) => number(Number(value.toFixed(1)));

function dateAxis(first, last) {
  const middle = (first + last) / 2;
  const isShort = last - first < 2 * DAY;
  const label = (time) => (isShort && last > first ? utcTime(time).slice(5, 16) : utcDay(time));
  const ticks = last > first ? [first, middle, last] : [first];
  return { scale: linearScale(first, last, PLOT.left + 4, PLOT.right - 16), ticks, label };
}

/** From zero to a round value. */
function amountAxis(most, isTime) {
  const counts = COUNT_STEPS.flat();
  const steps = isTime && most > 0 ? [...SECOND_STEPS, ...counts.map((n) => n * 3600)] : counts;
  const step = steps.find((each) => most / each < MAX_TICKS - 1) ?? most;
  const length = Math.max(Math.ceil(most / step), 1) + 1;
  const ticks = Array.from({ length }, (_, at) => at * step);
  const short = (seconds) => (seconds > 3600 ? `${number(seconds / 3600)} h` : duration(seconds));
  const scale = linearScale(0, ticks.at(-1), PLOT.bottom, PLOT.top);
  return { scale, ticks, label: isTime ? short : number };
}

/** Splits the runs into at most `MAX_POINTS` batches of about equal size. */
function batches(runs) {
  const length = Math.min(runs.length, MAX_POINTS);
  const start = (at) => Math.floor((at * runs.length) / length);
  return Array.from({ length }, (_, at) => runs.slice(start(at), start(at + 1)));
}

/** Strips that each show their point's figures to the pointer. */
function tooltips(positions, titles) {
  const between = (at) => (positions[at - 1]?.[0] + positions[at]?.[0]) / 2;
  return titles.map((title, at) => {
    const [left, right] = [between(at) || PLOT.left, between(at + 1) || PLOT.right];
    const d = `M${left},${PLOT.top}H${right}V${PLOT.bottom}H${left}z`;
    return svg("path", { class: "tooltip", d }, svg("title", {}, title));
  });
}

const marksAt = (positions) =>
  positions.length <= MAX_MARKS && positions.map((position) => mark("within", position));

function trendCard(caption, tone, latest, x, y, ...marks) {
  const drawing = plot(caption, x, y, svg("g", { class: tone }, marks));
  return div("card padded trend", drawing, quiet("Latest: ", wrap("b", latest)));
}

function runsPlot(runs, [caption, tone, field]) {
  const isTime = field === "known_seconds";
  const inWords = isTime ? duration : countInWords;
  const x = dateAxis(runs[0].time, runs.at(-1).time);
  const y = amountAxis(largest(runs.map((run) => run[field])), isTime);
  const points = batches(runs).map((batch) => {
    const values = batch.map((run) => run[field]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const mean = values.reduce((a, b) => a + b) / values.length;
    const [first, last] = [batch[0], batch.at(-1)];
    const commit = first.commit ? `, commit ${first.commit.slice(0, 10)}` : "";
    const title =
      batch.length === 1
        ? `${utcTime(first.time)}${commit}: ${inWords(mean)}`
        : `${batch.length} runs from ${utcTime(first.time)}: ${inWords(mean)} on average, ` +
          `${inWords(low)} to ${inWords(high)}`;
    return { time: (first.time + last.time) / 2, low, high, mean, title };
  });
  const at = (name) => points.map((point) => [x.scale(point.time), y.scale(point[name])]);
  const titles = points.map((point) => point.title);
  return trendCard(caption, tone, inWords(runs.at(-1)[field]), x, y, [
    runs.length > MAX_POINTS && line("spread", [...at("high"), ...at("low").reverse()]),
    line("curve", at("mean")),
    marksAt(at("mean")),
    tooltips(at("mean"), titles),
  ]);
}

/** A size holds until the next change, and the last one until today. */
function sizePlot(sizes) {
  const times = sizes.map((size) => Date.parse(size.day));
  const end = Math.max(times.at(-1), Date.parse(data.as_of));
  const x = { ...dateAxis(times[0], end), label: utcDay };
  const y = amountAxis(largest(sizes.map((size) => size.keys)), false);
  const positions = sizes.map((size, at) => [x.scale(times[at]), y.scale(size.keys)]);
  const steps = positions.map(([left, top]) => `H${left}V${top}`).join("");
  const titles = sizes.map((size) => `${size.day}: ${counted(size.keys, "key")}`);
  return trendCard("Keys in the list", "known", number(sizes.at(-1).keys), x, y, [
    svgPath("curve", `M${positions[0]}${steps}H${x.scale(end)}`),
    marksAt(positions),
    tooltips(positions, titles),
  ]);
}

function trendRemark(runs) {
  if (runs === 0) return data.has_history && "Every run was narrowed to some tests, or cut short";
  const about = `${counted(runs, "run")} of whole suites, under today's list`;
  const most = Math.ceil(runs / MAX_POINTS);
  const batched = `A point is the mean of up to ${most} runs, and the band is their range`;
  return most > 1 ? `${about}. ${batched}` : about;
}

function trendSection() {
  const runs = data.trend.map((run) => ({ ...run, time: Date.parse(run.time) }));
  const plots = withoutEmpty([
    runs.length > 0 && RUN_SERIES.map((series) => runsPlot(runs, series)),
    data.list_sizes.length > 0 && sizePlot(data.list_sizes),
  ]);
  if (plots.length === 0 && !data.has_history) return null;
  return section("trend", "Trend", trendRemark(runs.length), div("charts", plots));
}
