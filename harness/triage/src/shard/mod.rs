//! Splits a run into shards, checks sets of shards, and joins them.

mod join;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashSet;
use indexmap::IndexMap;

pub use join::{join, validate_set};

use crate::model::{Gap, GapKind, Run};
use crate::text::counted;

/// A suite's fingerprint ends in the hash of its checkout's edits, if there are any.
pub fn with_edits(fingerprint: &str, edits: Option<String>) -> String {
    edits.map_or(fingerprint.to_owned(), |edits| format!("{fingerprint}+{edits}"))
}

/// Returns the hash of the config, facts and tests, and the hash of the edits.
pub fn split_fingerprint(fingerprint: &str) -> (&str, Option<&str>) {
    fingerprint.split_once('+').map_or((fingerprint, None), |(tests, edits)| (tests, Some(edits)))
}

/// Adds a gap to each set of shards in `runs` that lacks a shard or misses a minimum.
pub fn require_whole_sets(runs: &mut [Run]) {
    let mut sets: IndexMap<_, Vec<&mut Run>> = IndexMap::new();
    for run in runs {
        if let Some(shard) = run.shard {
            sets.entry((shard.count, run.plan.clone())).or_default().push(run);
        }
    }
    let has_several = sets.len() > 1;
    for ((count, _), mut set) in sets {
        let problems = match missing(set.iter().map(|run| &**run), count) {
            Some(lost) if has_several => {
                let why = format!("beside {}; the other shards do not match it", set[0].source);
                vec![GapKind::MissingShard.gap(format!("{lost} {why}"))]
            }
            Some(lost) => vec![GapKind::MissingShard.gap(lost)],
            None if count == 1 => Vec::new(),
            None => shortfalls(&set),
        };
        set[0].problems.extend(problems);
    }
}

/// Merges each complete set of `shards` as `merge` would, and pairs the run with its first shard's
/// index. Also returns a message for each incomplete set.
pub fn into_runs(shards: Vec<(usize, Run)>) -> (Vec<(usize, Run)>, Vec<String>) {
    let mut sets: Vec<(usize, Vec<Run>)> = Vec::new();
    for (index, run) in shards {
        let has_room = |(_, set): &&mut (usize, Vec<Run>)| {
            set[0].plan == run.plan && set.iter().all(|other| other.shard != run.shard)
        };
        match sets.iter_mut().find(has_room) {
            Some((_, set)) => set.push(run),
            None => sets.push((index, vec![run])),
        }
    }
    let (mut runs, mut lacks) = (Vec::new(), Vec::new());
    for (index, set) in sets {
        let (source, count) = (set[0].source.clone(), set[0].shard.map_or(1, |shard| shard.count));
        match missing(set.iter(), count) {
            Some(missing) => lacks.push(format!("beside {source}, {missing}")),
            None => runs.push((index, Run { source, ..join(set).0 })),
        }
    }
    (runs, lacks)
}

/// Says which of `count` shards are not among `runs`.
pub fn missing<'a>(runs: impl Iterator<Item = &'a Run>, count: usize) -> Option<String> {
    let there: HashSet<_> = runs.filter_map(|run| Some(run.shard?.index)).collect();
    let lost: Vec<_> =
        (1..=count).filter(|index| !there.contains(index)).map(|index| index.to_string()).collect();
    match &lost[..] {
        [] => None,
        [one] => Some(format!("shard {one} of {count} is missing")),
        _ => Some(format!("shards {} of {count} are missing", lost.join(", "))),
    }
}

fn shortfalls(set: &[&mut Run]) -> Vec<Gap> {
    let mut suites: IndexMap<_, (usize, HashSet<_>)> = IndexMap::new();
    for suite in set.iter().flat_map(|run| &run.suites) {
        let (minimum, ran) = suites.entry(suite.label().unwrap_or_default()).or_default();
        *minimum = suite.minimum;
        let results = suite.results.iter().filter(|(_, result)| result.outcome.ran());
        ran.extend(results.map(|(id, _)| id));
    }
    suites.retain(|_, (minimum, ran)| ran.len() < *minimum);
    let gaps = suites.iter().map(|(suite, (minimum, ran))| {
        let ran = counted(ran.len(), "test");
        let text = format!("only {ran} ran in all shards, but the suite's `minimum` is {minimum}");
        GapKind::TooFewTests.gap(text).of_suite(suite)
    });
    gaps.collect()
}

/// Assigns each of `weights` a shard from 1 to `count`: the heaviest first, to the least loaded
/// shard. Equal weights are assigned round-robin.
pub fn split(weights: &[u64], count: usize) -> Vec<usize> {
    let mut heaviest_first: Vec<_> = (0..weights.len()).collect();
    heaviest_first.sort_by_key(|index| Reverse(weights[*index]));
    let mut loads: BinaryHeap<_> = (1..=count).map(|shard| Reverse((0, shard))).collect();
    let mut shards = vec![0; weights.len()];
    for index in heaviest_first {
        let mut lightest = loads.peek_mut().expect("at least one shard");
        let (load, shard) = &mut lightest.0;
        (*load, shards[index]) = (weights[index].max(1).saturating_add(*load), *shard);
    }
    shards
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn no_shard_has_a_whole_test_more_than_another(
            weights in prop::collection::vec(1..5000u64, 0..60),
            count in 1..9usize,
        ) {
            let shards = super::split(&weights, count);
            let of = |shard| shards.iter().zip(&weights).filter(move |(own, _)| **own == shard).map(|(_, weight)| *weight);
            let loads: Vec<u64> = (1..=count).map(|shard| of(shard).sum()).collect();
            prop_assert_eq!(loads.iter().sum::<u64>(), weights.iter().sum::<u64>());
            for (shard, load) in (1..).zip(&loads) {
                prop_assert!(load - of(shard).min().unwrap_or(0) <= *loads.iter().min().unwrap());
            }
        }
    }
}
