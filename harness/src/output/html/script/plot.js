// A plot's frame and marks, and the logarithmic axes of benchmarks.

const PLOT = { width: 340, height: 200, left: 50, right: 322, top: 10, bottom: 176 };
const MAX_TICKS = 5;

/** Maps `low`..`high` to `from`..`to`, and keeps what lies outside at the edge. */
function logScale(low, high, from, to) {
  return (value) => {
    const share = low === high ? 0.5 : Math.log(Math.max(value, low) / low) / Math.log(high / low);
    return Number((from + Math.min(share, 1) * (to - from)).toFixed(1));
  };
}

const thinned = (ticks) => ticks.filter((_, at) => at % Math.ceil(ticks.length / MAX_TICKS) === 0);

/** `points` is sorted by size. Zero bytes, as for a barrier, is drawn left of the smallest size. */
function sizeAxis(points) {
  const sizes = [...new Set(points.map((point) => point.bytes))];
  const low = sizes[0] || (sizes[1] ?? 4) / 4;
  const scale = logScale(low, sizes.at(-1) || low, PLOT.left + 10, PLOT.right - 6);
  const ticks = [];
  for (const size of sizes) {
    if (ticks.length === 0 || scale(size) - scale(ticks.at(-1)) >= 52) ticks.push(size);
  }
  return { scale, ticks, label: bytes };
}

function valueAxis(values, margin, ticksOf, label) {
  const positive = values.filter((value) => value > 0);
  if (positive.length === 0) positive.push(1);
  const low = Math.max(positive.reduce((a, b) => Math.min(a, b)) / margin, 1e-9);
  const high = Math.max(Math.min(positive.reduce((a, b) => Math.max(a, b)) * margin, 1e15), low);
  const ticks = thinned(ticksOf(low, high).filter((tick) => tick >= low && tick <= high));
  return { scale: logScale(low, high, PLOT.bottom, PLOT.top), ticks, label };
}

function decades(low, high) {
  const factors = high / low > 200 ? [1] : high / low > 30 ? [1, 3] : [1, 2, 5];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  return ticks;
}

/** Even steps through 1, while the range is narrow. */
function ratioTicks(low, high) {
  const steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5];
  const step = steps.find((each) => (high - low) / each < MAX_TICKS);
  if (!step) return decades(low, high);
  return Array.from({ length: MAX_TICKS }, (_, at) => (Math.ceil(low / step) + at) * step);
}

const timeScale = (values) => valueAxis(values, 1.5, decades, microseconds);
const ratioScale = (values) => valueAxis(values, 1.04, ratioTicks, (ratio) => `${rounded(ratio)}×`);

const svgPath = (name, d) => svg("path", { class: name, d });
const line = (name, positions) => svgPath(name, `M${positions.join("L")}`);
const horizontal = (name, y) => svgPath(name, `M${PLOT.left},${y}H${PLOT.right}`);

/** Findings differ in shape as well as in colour. */
const SHAPES = {
  baseline: "m-2.5-2.5h5v5h-5z",
  within: "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
  slower: "m0-5.5l5 9h-10z",
  noisy: "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
};

function mark(shape, position, title) {
  const attributes = { class: `mark ${shape}`, d: `M${position}${SHAPES[shape]}` };
  return svg("path", attributes, title && svg("title", {}, title));
}

function plot(caption, x, y, ...marks) {
  const text = (anchor, left, top, label) =>
    svg("text", { x: left, y: top, "text-anchor": anchor }, label);
  const viewBox = `0 0 ${PLOT.width} ${PLOT.height}`;
  const drawing = svg("svg", { class: "plot", viewBox, role: "img", "aria-label": caption }, [
    y.ticks.map((tick) => [
      horizontal("grid", y.scale(tick)),
      text("end", PLOT.left - 6, y.scale(tick) + 3.5, y.label(tick)),
    ]),
    x.ticks.map((tick) => [
      svgPath("grid", `M${x.scale(tick)},${PLOT.top}V${PLOT.bottom}`),
      text("middle", x.scale(tick), PLOT.bottom + 16, x.label(tick)),
    ]),
    marks,
  ]);
  return figure(caption, drawing);
}
