// How much of their timeouts the tests used.

/** Where the verdict starts to warn: NEAR_LIMIT in triage/mod.rs. */
const NEAR_LIMIT = 0.6;
const NEAREST_SHOWN = 8;
const BINS = 10;

function histogram(tests) {
  const counts = new Array(BINS).fill(0);
  for (const test of tests)
    counts[Math.min(Math.max(Math.floor(shareOfLimit(test) * BINS), 0), BINS - 1)]++;
  const tallest = Math.log1p(Math.max(...counts));
  const bin = (count, at) =>
    html(
      "span",
      {
        class: at / BINS >= NEAR_LIMIT ? "near" : "",
        role: "img",
        "aria-label": `${counted(count, "test")} from ${percent(at / BINS)}`,
      },
      count > 0 && number(count),
      html("i", { style: { height: cssShare((0.8 * Math.log1p(count)) / tallest) } }),
    );
  const ticks = [0, 0.2, 0.4, 0.6, 0.8, 1].map((share) => span("", percent(share)));
  return html(
    "figure",
    {},
    html("figcaption", {}, "Tests by share of their timeout, on a log scale"),
    div("bins", counts.map(bin)),
    div("bin-axis quiet", ticks),
  );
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
    html("b", {}, percent(share)),
    span("quiet", `${duration(secondsOf(test))} of ${duration(columns.limit[test])}`),
  );
}

function headroomSection() {
  const timed = columns.limit.length ? allTests.filter((test) => shareOfLimit(test) !== null) : [];
  if (timed.length === 0) return null;
  const shares = allTests.map(shareOfLimit);
  const near = timed.filter((test) => shares[test] > NEAR_LIMIT).length;
  const nearest = timed.sort((a, b) => shares[b] - shares[a]).slice(0, NEAREST_SHOWN);
  const list = html(
    "figure",
    {},
    html("figcaption", {}, "Nearest their timeout"),
    nearest.map(gauge),
    timed.length > NEAREST_SHOWN && button("link", () => listOnly({ sort: "limit" }), "List all"),
  );
  const remark = `${number(near)} of ${counted(timed.length, "test")} used over ${percent(NEAR_LIMIT)}`;
  return section(
    "headroom",
    "Timeout headroom",
    remark,
    div("card padded headroom", histogram(timed), list),
  );
}
