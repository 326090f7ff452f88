// Bar charts: the entries by owner, category and age, and the flakiest tests.

const BARS_AT_ONCE = 10;

/** `onclick` is optional. */
function bar(label, share, value, remark, onclick) {
  const meter = span("meter", share > 0 && html("i", { style: { width: cssShare(share) } }));
  const name = html("span", { class: "name", title: label }, label);
  const parts = [name, wrap("b", value), span("quiet", remark), meter];
  return onclick ? button("bar", onclick, parts) : div("bar", parts);
}

/** With `field`, a bar lists the entries that have its name in that field. */
function countsChart(caption, counts, field) {
  if (counts.length === 0) return null;
  const most = counts.reduce((most, count) => Math.max(most, count.entries), 1);
  const draw = ({ name, entries: count, seconds }) => {
    const label = name ?? "no owner";
    const list = () => allEntries.listOnly(`Only ${label}`, (entry) => entry[field] === name);
    const time = data.has_history && duration(seconds);
    return bar(label, count / most, number(count), time, field && list);
  };
  return div("card padded", figure(caption, showMoreList("bars", counts, BARS_AT_ONCE, draw)));
}

function countsSection() {
  if (entries.length === 0) return null;
  const remark = data.has_history && "With the time that their tests' failures took in all runs";
  const charts = div(
    "charts known",
    countsChart("By owner", data.by_owner, "owner"),
    countsChart("By category", data.by_category, "category"),
    countsChart("By age", data.by_age),
  );
  return section("counts", "Entries", remark, charts);
}

function flakiestSection() {
  if (data.flakiest.length === 0) return null;
  const draw = ({ suite, platform, classname, name, failures, runs, rate, is_listed }) => {
    const key = classname && classname !== name ? `${classname}::${name}` : name;
    const parts = [`${failures} of ${runs} runs`, platform, is_listed ? "listed" : "not listed"];
    const remark = parts.filter(Boolean).join(" · ");
    return bar(suite ? `${suite}: ${key}` : key, rate, percent(rate), remark);
  };
  const bars = showMoreList("bars rates", data.flakiest, BARS_AT_ONCE, draw);
  const remark = "By the share of recent runs in which an attempt failed";
  return section("flakiest", "Flakiest tests", remark, div("card padded flaky", bars));
}
