// How much of their timeouts the tests used.

/** Must equal NEAR_LIMIT in harness/triage/src/evaluate/classify.rs. */
const NEAR_LIMIT = 0.6;
const NEAREST_SHOWN = 8;
const BINS = 10;

function histogram(tests) {
  const counts = new Array(BINS).fill(0);
  for (const test of tests)
    counts[Math.min(Math.max(Math.floor(shareOfLimit(test) * BINS), 0), BINS - 1)]++;
  const tallest = Math.log1p(Math.max(...counts));
  const bin = (count, at) => {
    const label = `${counted(count, "test")} from ${percent(at / BINS)}`;
    const name = at / BINS >= NEAR_LIMIT ? "near" : "";
    const attributes = { class: name, role: "img", "aria-label": label };
    const bar = html("i", { style: { height: cssShare((0.8 * Math.log1p(count)) / tallest) } });
    return html("span", attributes, count > 0 && number(count), bar);
  };
  const ticks = [0, 0.2, 0.4, 0.6, 0.8, 1].map((share) => span("", percent(share)));
  const caption = "Tests by share of their timeout, on a log scale";
  return figure(caption, div("bins", counts.map(bin)), div("bin-axis quiet", ticks));
}

function gauge(test) {
  const share = shareOfLimit(test);
  const used = html("i", { style: { width: cssShare(Math.min(share, 1)) } });
  return testButton(
    share > NEAR_LIMIT ? "gauge near" : "gauge",
    test,
    statusIcon(statusOf(test)),
    span("name", nameOf(test)),
    span("meter", used),
    wrap("b", percent(share)),
    span("quiet", `${duration(secondsOf(test))} of ${duration(columns.limit[test])}`),
  );
}

function headroomSection() {
  const timed = columns.limit.length ? allTests.filter((test) => shareOfLimit(test) !== null) : [];
  if (timed.length === 0) return null;
  const shares = allTests.map(shareOfLimit);
  const near = timed.filter((test) => shares[test] > NEAR_LIMIT).length;
  const nearest = timed.sort((a, b) => shares[b] - shares[a]).slice(0, NEAREST_SHOWN);
  const listAll = button("link", () => listOnly({ sort: "limit" }), "List all");
  const gauges = [nearest.map(gauge), timed.length > NEAREST_SHOWN && listAll];
  const charts = [histogram(timed), figure("Nearest their timeout", gauges)];
  const remark = `${number(near)} of ${counted(timed.length, "test")} used over ${percent(NEAR_LIMIT)}`;
  return section("headroom", "Timeout headroom", remark, div("card padded headroom", charts));
}
