//! The results as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use super::markdown::{MISSING, number, setting_name, size_name, table};
use super::results::{
    Pair, Results, Series, Shape, Summary, Times, fastest, gb_per_second, largest,
    percent_of_a_copy,
};
use crate::point::{Mode, Point};
use crate::record::{PROTOCOLS, protocol_setting};
use crate::route::Route;
use crate::setup::{BufferKind, Datatype, name};

type Section = (Route, Datatype);

const DEPLOYED: [Section; 5] = [
    (Route::Plain, Datatype::Float32),
    (Route::Unregistered, Datatype::Float32),
    (Route::Windows, Datatype::Float32),
    (Route::Plain, Datatype::Bfloat16),
    (Route::Windows, Datatype::Bfloat16),
];
const THREADS: Section = (Route::Threads, Datatype::Float32);
const PROCESSES: Section = (Route::Processes, Datatype::Float32);

/// Paragraphs and tables. The brief form leaves out the table of each operation and mode.
pub fn render(results: &Results, brief: bool) -> String {
    let mut blocks = Vec::new();
    if !results.gpus.is_empty() {
        let gpus = Vec::from_iter(results.gpus.iter().copied()).join(" and ");
        blocks.push(format!("{gpus}. Times are microseconds a call, unless they say otherwise."));
    }
    if !results.pairs.is_empty() {
        let key = "A ratio is NCCL's best time over ours. Its setting is in brackets, where a bare \
                   number is NCCL_MAX_CTAS.";
        blocks.push(key.into());
    }
    blocks.extend(DEPLOYED.into_iter().flat_map(|section| summary(results, section)));
    blocks.extend(results.products.render());
    blocks.extend(summary(results, THREADS));
    blocks.extend(every_point(results, PROCESSES));
    if !results.inits.is_empty() {
        blocks.extend(["## Init".into(), init_times(results)]);
    }
    if !results.failures.is_empty() {
        let items = results.failures.iter().map(|(_, failure)| format!("- {failure}."));
        blocks.extend(["## Stalls and failures".into(), items.collect::<Vec<_>>().join("\n")]);
    }
    if !brief {
        let sections = DEPLOYED.into_iter().chain([THREADS]);
        blocks.extend(sections.flat_map(|section| every_point(results, section)));
        blocks.extend(results.protocols.iter().map(|(series, times)| protocols(series, times)));
    }
    blocks.join("\n\n")
}

fn title((route, datatype): Section) -> String {
    let route = match route {
        Route::Plain => "Deployed route, plain buffers",
        Route::Unregistered => "Deployed route, plain buffers that graphs do not register",
        Route::Windows => "Deployed route, windows",
        Route::Threads => "Threads' own route",
        Route::Processes => "Processes that share the GPU",
    };
    format!("{route}, {}", name(&datatype))
}

fn series_in<'r, 'a>(
    results: &'r Results<'a>,
    section: Section,
) -> impl Iterator<Item = (&'r Series, &'r BTreeMap<Shape, Pair<'a>>)> {
    results.pairs.iter().filter(move |(series, _)| (series.route, series.datatype) == section)
}

/// No blocks if we have no results in this section.
fn summary(results: &Results, section @ (route, datatype): Section) -> Vec<String> {
    let operations: BTreeSet<_> =
        series_in(results, section).map(|(series, _)| series.operation).collect();
    if operations.is_empty() {
        return Vec::new();
    }
    let mut pairs = series_in(results, section).flat_map(|(_, pairs)| pairs.values());
    let against = match (route.faces_windows(), pairs.any(Pair::peer_tried_windows)) {
        (false, _) => "Against NCCL on plain buffers.",
        (true, false) => "Against NCCL on plain buffers only: it has no results on windows.",
        (true, true) => "Against the better of NCCL on plain buffers and on windows.",
    };
    let copy = "The last column is our lowest share of a copy's bandwidth at the largest size.";

    let modes = Vec::from_iter([Mode::Graph, Mode::Eager].into_iter().filter(|m| route.has(*m)));
    let mut header = vec!["Operation".into()];
    for mode in &modes {
        header.extend([format!("{mode:?}: geometric mean"), "lowest".into(), "at".into()]);
    }
    header.push("Of a copy".into());
    let rows = operations.into_iter().map(|operation| {
        let by_mode = modes
            .iter()
            .map(|&mode| results.pairs.get(&Series { route, datatype, operation, mode }));
        let shares = by_mode.clone().flatten().flat_map(largest).map(percent_of_a_copy);
        let mut row = vec![name(&operation)];
        row.extend(by_mode.flat_map(|pairs| summary_cells(pairs.and_then(Summary::of))));
        row.push(number(shares.reduce(f64::min), 0) + "%");
        row
    });
    vec![format!("## {}", title(section)), format!("{against} {copy}"), table(header, rows)]
}

fn summary_cells(summary: Option<Summary>) -> [String; 3] {
    let Some(Summary { geometric_mean, lowest: (lowest, shape), unpaired }) = summary else {
        return [MISSING; 3].map(Into::into);
    };
    let gaps = if unpaired > 0 { format!(" ({unpaired} missing)") } else { "".into() };
    let shape = format!("{}, {} ranks", size_name(shape.bytes), shape.ranks);
    [format!("{geometric_mean:.2}{gaps}"), format!("{lowest:.2}"), shape]
}

fn every_point(results: &Results, section: Section) -> Vec<String> {
    let mut blocks = Vec::new();
    for (series, pairs) in series_in(results, section) {
        blocks.push(comparison(series, pairs));
        blocks.extend(bandwidth(&largest(pairs)).filter(|_| section != PROCESSES));
    }
    if !blocks.is_empty() {
        blocks.insert(0, format!("## {}: every point", title(section)));
    }
    blocks
}

fn comparison(series: &Series, pairs: &BTreeMap<Shape, Pair>) -> String {
    by_size_and_ranks(series, pairs, ["ours", "NCCL", "ratio"], |pair| {
        let peer = |((buffers, setting), time)| {
            let windows = if buffers == BufferKind::Windows { "windows, " } else { "" };
            format!("{time:.1} ({windows}{})", setting_name(setting))
        };
        let ours = number(pair.ours.map(|point| point.microseconds), 1);
        [ours, pair.peer().map_or(MISSING.into(), peer), number(pair.ratio(), 2)]
    })
}

fn bandwidth(points: &[&Point]) -> Option<String> {
    let rates = points.iter().map(|point| {
        let (rate, percent) = (gb_per_second(point), percent_of_a_copy(point));
        let (ranks, copy) = (point.ranks, point.copy_gb_per_second);
        format!("{ranks} ranks {rate:.0} GB/s, {percent:.0}% of a copy's {copy:.0}")
    });
    Some(format!("{}: {}.", size_name(points.first()?.bytes), rates.collect::<Vec<_>>().join("; ")))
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
    let noun = if series.route == Route::Processes { "processes" } else { "ranks" };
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
