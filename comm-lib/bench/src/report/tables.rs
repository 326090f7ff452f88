//! The results as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use super::results::{Pair, Results, Series, Shape, Summary, Times, fastest};
use crate::point::{Mode, name};
use crate::record::{PROTOCOLS, protocol_setting};

const MISSING: &str = "none";

/// Paragraphs and tables. The brief form leaves out the table of each operation and mode.
pub fn render(results: &Results, brief: bool) -> String {
    let mut blocks = Vec::new();
    if !results.gpus.is_empty() {
        let gpus = Vec::from_iter(results.gpus.iter().copied()).join(" and ");
        blocks.push(format!("{gpus}. Times are microseconds a call, unless they say otherwise."));
    }
    if !results.pairs.is_empty() {
        blocks.push("A ratio is NCCL's best time over ours. Its setting is in brackets.".into());
    }
    let (processes, threads): (Vec<_>, Vec<_>) =
        results.pairs.iter().partition(|(series, _)| series.processes);
    if !threads.is_empty() {
        blocks.push(summary(results));
    }
    blocks.extend(processes.into_iter().map(|(series, pairs)| comparison(series, pairs)));
    if !results.inits.is_empty() {
        blocks.push(init_times(results));
    }
    if !results.failures.is_empty() {
        let items = results.failures.iter().map(|(_, failure)| format!("- {failure}."));
        blocks.push(items.collect::<Vec<_>>().join("\n"));
    }
    if !brief {
        for (series, pairs) in threads {
            blocks.push(comparison(series, pairs));
            blocks.extend(bandwidth(pairs));
        }
        blocks.extend(results.protocols.iter().map(|(series, times)| protocols(series, times)));
    }
    blocks.join("\n\n")
}

fn summary(results: &Results) -> String {
    let modes = [Mode::Graph, Mode::Eager];
    let mut header = vec!["Operation".into()];
    for mode in modes {
        header.extend([format!("{mode:?}: geometric mean"), "least".into(), "at".into()]);
    }
    let threads = results.pairs.keys().filter(|series| !series.processes);
    let operations: BTreeSet<_> = threads.map(|series| series.operation).collect();
    let rows = operations.into_iter().map(|operation| {
        let mut row = vec![name(&operation)];
        for mode in modes {
            let pairs = results.pairs.get(&Series { processes: false, operation, mode });
            row.extend(pairs.and_then(Summary::of).map_or([MISSING; 3].map(Into::into), |found| {
                let Summary { geometric_mean, least: (least, shape), unpaired } = found;
                let gaps = if unpaired > 0 { format!(" ({unpaired} missing)") } else { "".into() };
                let shape = format!("{}, {} ranks", size_name(shape.bytes), shape.ranks);
                [format!("{geometric_mean:.2}{gaps}"), format!("{least:.2}"), shape]
            }));
        }
        row
    });
    table(header, rows)
}

fn comparison(series: &Series, pairs: &BTreeMap<Shape, Pair>) -> String {
    by_size_and_ranks(series, pairs, ["ours", "NCCL", "ratio"], |pair| {
        let peer = |(setting, time): (&str, f64)| {
            let values = setting.split(' ').filter_map(|variable| variable.split('=').nth(1));
            format!("{time:.1} ({})", values.collect::<Vec<_>>().join(", "))
        };
        let ours = number(pair.ours.map(|point| point.microseconds), 1);
        [ours, pair.peer().map_or(MISSING.into(), peer), number(pair.ratio(), 2)]
    })
}

fn bandwidth(pairs: &BTreeMap<Shape, Pair>) -> Option<String> {
    let points = pairs.values().filter_map(|pair| pair.ours);
    let largest = points.clone().next_back()?.bytes;
    let rates = points.filter(|point| point.bytes == largest).map(|point| {
        let rate = point.traffic_bytes as f64 / point.microseconds / 1e3;
        let (ranks, copy) = (point.ranks, point.copy_gb_per_second);
        format!("{ranks} ranks {rate:.0} GB/s, {:.0}% of a copy's {copy:.0}", 100.0 * rate / copy)
    });
    Some(format!("{}: {}.", size_name(largest), rates.collect::<Vec<_>>().join("; ")))
}

fn init_times(results: &Results) -> String {
    let rows = results.inits.iter().map(|(ranks, inits)| {
        let [ours, peer] = inits.medians().map(|median| number(median, 1));
        vec![format!("{ranks} ranks"), ours, peer, number(inits.ratio(), 2)]
    });
    table(["Init, ms", "ours", "NCCL", "ratio"].map(Into::into).into(), rows)
}

/// The fastest of the three is bold.
fn protocols(series: &Series, times: &BTreeMap<Shape, Times>) -> String {
    by_size_and_ranks(series, times, PROTOCOLS, |times| {
        PROTOCOLS.map(protocol_setting).map(|setting| {
            let time = number(times.get(setting.as_str()).copied(), 2);
            let wins = fastest(times).is_some_and(|(best, _)| best == setting);
            if wins { format!("**{time}**") } else { time }
        })
    })
}

/// A row for each size, and three columns for each number of ranks.
fn by_size_and_ranks<T>(
    series: &Series,
    entries: &BTreeMap<Shape, T>,
    [first, second, third]: [&str; 3],
    cells: impl Fn(&T) -> [String; 3],
) -> String {
    let sizes: BTreeSet<_> = entries.keys().map(|shape| shape.bytes).collect();
    let all_ranks: BTreeSet<_> = entries.keys().map(|shape| shape.ranks).collect();
    let noun = if series.processes { "processes" } else { "ranks" };
    let mut header = vec![format!("{}, {}", name(&series.operation), name(&series.mode))];
    for ranks in &all_ranks {
        header.extend([format!("{ranks} {noun}: {first}"), second.into(), third.into()]);
    }
    let rows = sizes.into_iter().map(|bytes| {
        let entries = all_ranks.iter().map(|&ranks| entries.get(&Shape { bytes, ranks }));
        let cells = entries.flat_map(|entry| entry.map_or([MISSING; 3].map(Into::into), &cells));
        std::iter::once(size_name(bytes)).chain(cells).collect()
    });
    table(header, rows)
}

fn table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = format!("|---|{}", "--:|".repeat(header.len() - 1));
    [line(header), rule].into_iter().chain(rows.map(line)).collect::<Vec<_>>().join("\n")
}

fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or(MISSING.into(), |value| format!("{value:.decimals$}"))
}

fn size_name(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    let (unit, name) =
        units.into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}
