// When each test ran: a band for each suite, and in it a lane for each test that ran at once.

/** Bars are rounded to this many steps, so the drawing does not grow with the run. */
const TIME_STEPS = 1200;
const MAX_LANES = 32;
const MAX_PINS = 30;
/** In pixels. Lanes get thinner as the bands use up their joint height. */
const HEIGHTS = { lane: 18, pin: 16, band: 160, all: 480 };
/** In seconds. A longer pause, as before a resumed run, is shortened to this. */
const LONGEST_PAUSE = 120;

const middleOf = ({ start, seconds }) => start + seconds / 2;

/** Sorted by start time. Tests that one command ran have no timeout, and share a bar. */
function timeSpans() {
  const spans = [];
  const commands = new Map();
  for (const test of allTests) {
    const started = columns.started[test];
    if (started == null) continue;
    const key = columns.limit[test] == null && `${columns.suite[test]} ${started}`;
    const shared = commands.get(key);
    if (shared) {
      shared.seconds += secondsOf(test);
      shared.count++;
      if (urgency[columns.status[test]] < urgency[columns.status[shared.test]]) shared.test = test;
    } else {
      spans.push({ test, start: started / 1000, seconds: secondsOf(test), count: 1 });
      if (key) commands.set(key, spans.at(-1));
    }
  }
  return spans.sort((a, b) => a.start - b.start);
}

/** Returns the end of the last span, and the seconds that were removed. */
function shortenPauses(spans) {
  let [end, removed] = [0, 0];
  for (const each of spans) {
    removed += Math.max(0, each.start - removed - end - LONGEST_PAUSE);
    each.start -= removed;
    end = Math.max(end, each.start + each.seconds);
  }
  return { end, removed };
}

function packLanes(spans) {
  const ends = [];
  for (const each of spans) {
    // Starts are in whole milliseconds.
    each.lane = ends.findIndex((end) => end <= each.start + 0.001);
    if (each.lane < 0)
      each.lane = ends.length < MAX_LANES ? ends.length : ends.indexOf(Math.min(...ends));
    ends[each.lane] = each.start + each.seconds;
  }
  return ends.length;
}

/** One path for each status, the most urgent on top. */
function barPaths(spans, total) {
  const leastUrgentFirst = Object.keys(STATUSES).reverse();
  const paths = new Map(leastUrgentFirst.map((status) => [status, new Set()]));
  for (const { test, start, seconds, lane } of spans) {
    const left = Math.min(Math.round((start / total) * TIME_STEPS), TIME_STEPS - 1);
    const width = Math.max(1, Math.round((seconds / total) * TIME_STEPS) - 1);
    paths.get(statusOf(test)).add(`M${left} ${lane + 0.1}h${width}v.8h${-width}z`);
  }
  return [...paths].map(([status, bars]) => svg("path", { class: status, d: [...bars].join("") }));
}

function spanInWords({ test, seconds, count }) {
  const name = count > 1 ? `${counted(count, "test")} of one command` : nameOf(test);
  return `${name}: ${STATUSES[statusOf(test)].label.toLowerCase()}, ${duration(seconds)}`;
}

/** The failures that get an icon: the most urgent, and none that would cover another. */
function pinnedSpans(spans, total, laneHeight) {
  const pinned = [];
  const covers = (a, b) =>
    Math.abs(middleOf(a) - middleOf(b)) * TIME_STEPS < HEIGHTS.pin * total &&
    Math.abs(a.lane - b.lane) * laneHeight < HEIGHTS.pin;
  for (const status of ["unexpected", "flaky", "known"]) {
    for (const each of spans) {
      if (pinned.length === MAX_PINS) return pinned;
      if (statusOf(each.test) !== status) continue;
      if (!pinned.some((other) => covers(each, other))) pinned.push(each);
    }
  }
  return pinned;
}

function bandView([suite, spans], total, maxHeight, readout) {
  const lanes = packLanes(spans);
  const height = Math.min(lanes * HEIGHTS.lane, maxHeight);
  const spanAt = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const time = ((event.clientX - box.left) / box.width) * total;
    const lane = Math.floor(((event.clientY - box.top) / box.height) * lanes);
    const slack = (2 * total) / box.width;
    const last = spans.findLast((each) => each.lane === lane && each.start <= time);
    return last && time <= last.start + last.seconds + slack ? last : null;
  };
  const attributes = {
    viewBox: `0 0 ${TIME_STEPS} ${lanes}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${suite.label}: up to ${lanes} at once`,
    style: { height: `${height}px` },
    onpointermove: (event) => {
      const found = spanAt(event);
      if (found) readout.textContent = spanInWords(found);
    },
    onclick: (event) => {
      const found = spanAt(event);
      if (found) openTest(found.test);
    },
  };
  const bars = svg("svg", attributes, barPaths(spans, total));
  const pin = (each) => {
    const [left, top] = [middleOf(each) / total, (each.lane + 0.5) / lanes].map(cssShare);
    const title = spanInWords(each);
    const attributes = { style: { left, top }, "aria-label": title, title };
    return fill(testButton("pin", each.test, icon(statusOf(each.test))), attributes, []);
  };
  const pinned = pinnedSpans(spans, total, height / lanes);
  return div("band", span("name", suite.label), div("track", bars, pinned.map(pin)));
}

function timeAxis(total) {
  const steps = [
    0.001, 0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600,
  ];
  const step = steps.find((each) => total / each < 6) ?? total / 4;
  const ticks = [];
  for (let time = 0; time < total * 0.92; time += step) {
    ticks.push(html("span", { style: { left: cssShare(time / total) } }, duration(time)));
  }
  return div("band axis", span(""), div("track quiet", ticks));
}

function timelineSection() {
  const spans = timeSpans();
  const { end, removed } = shortenPauses(spans);
  if (!(end > 0)) return null;
  const bands = groupBy(spans, (each) => suiteOf(each.test));
  const readout = html("p", { class: "readout quiet" }, "Hover over a bar to see its test.");
  const pauses = removed > 0 ? `, without ${duration(removed)} of pauses` : "";
  const maxHeight = Math.min(Math.max(HEIGHTS.all / bands.size, 2 * HEIGHTS.lane), HEIGHTS.band);
  const draw = (band) => bandView(band, end, maxHeight, readout);
  const views = showMoreList("bands", [...bands], 24, draw);
  const remark = `${duration(end)} from the first test to the last${pauses}`;
  return section("timeline", "Timeline", remark, div("card padded", views, timeAxis(end), readout));
}
