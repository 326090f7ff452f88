// Numbers and times, in words.

const number = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const rounded = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${Math.round(share * 100)}%`;
const percentChange = (ratio) => `${ratio < 1 ? "" : "+"}${((ratio - 1) * 100).toFixed(1)}%`;
const words = (name) => name.replaceAll("_", " ");

function duration(seconds) {
  const whole = Math.round(seconds);
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  if (whole < 60) return `${Number(seconds.toFixed(1))} s`;
  const [large, unit, small, smallUnit] =
    whole < 3600
      ? [Math.floor(whole / 60), "min", whole % 60, "s"]
      : [Math.floor(whole / 3600), "h", Math.floor((whole % 3600) / 60), "min"];
  return small ? `${large} ${unit} ${small} ${smallUnit}` : `${large} ${unit}`;
}

function inUnits(value, base, units) {
  let step = 0;
  while (value >= base ** (step + 1) && step + 1 < units.length) step++;
  return `${rounded(value / base ** step)} ${units[step]}`;
}

const microseconds = (value) => inUnits(value, 1000, ["µs", "ms", "s"]);
const bytes = (value) => inUnits(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

/** In UTC, so that all readers of a page quote the same time. */
function utcTime(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return "an unknown time";
  return `${date.toISOString().slice(0, 16).replace("T", " ")} UTC`;
}
