//! Which of the chosen tests are this shard's. It depends on their names and the timings file
//! alone, so every shard comes to the same answer.

use std::collections::BTreeMap;

use super::adapters::{self, Listed, Listing};
use super::plan::SuitePlan;
use super::timings::Timings;
use harness_triage::model::Shard;
use harness_triage::shard;
use harness_triage::text::digest;

/// Unchooses the tests of other shards, and gives a hash of the whole deal.
pub fn partition(parts: &mut [SuitePlan], own: Shard, timings: &Timings) -> String {
    let (mut hands, mut weights) = (Vec::new(), Vec::new());
    for (place, part) in parts.iter().enumerate() {
        let seconds = timings.of(part.session.variant, &part.listing.tests);
        if timings.is_given() && !seconds.is_empty() && seconds.iter().all(Option::is_none) {
            part.session
                .context
                .sink
                .warn(&part.session.variant.label, "--timings has none of its tests".into());
        }
        for unit in units(&part.listing, &part.chosen) {
            let weight = |test: &usize| {
                (seconds[*test].unwrap_or(1.0) * 1e3).round().clamp(1.0, 1e12) as u64
            };
            weights.push(unit.iter().map(weight).sum());
            hands.push((place, unit));
        }
    }
    parts.iter_mut().for_each(|part| part.chosen.fill(false));
    let mut lines = Vec::new();
    for ((place, unit), index) in hands.into_iter().zip(shard::split(&weights, own.count)) {
        for test in unit {
            parts[place].chosen[test] = index == own.index;
            lines.push(format!("{index} {place} {}", parts[place].listing.tests[test].id));
        }
    }
    lines.sort();
    digest(lines)
}

/// The chosen tests, in groups that must stay together, ordered by name. A fixture that some test
/// needs is in none: it runs wherever that test does.
fn units(listing: &Listing, chosen: &[bool]) -> Vec<Vec<usize>> {
    let tests = &listing.tests;
    let mut needed: Vec<_> =
        tests.iter().zip(chosen).map(|(test, is_chosen)| *is_chosen && !test.is_fixture).collect();
    adapters::add_fixtures(tests, &mut needed);
    let is_dealt = |test: &usize| chosen[*test] && !(tests[*test].is_fixture && needed[*test]);
    let mut leaders: Vec<_> = (0..tests.len()).collect();
    let leader = |leaders: &mut Vec<usize>, mut test: usize| {
        while leaders[test] != test {
            leaders[test] = leaders[leaders[test]];
            test = leaders[test];
        }
        test
    };
    let mut firsts = BTreeMap::new();
    for test in (0..tests.len()).filter(is_dealt) {
        let group =
            if listing.adapter.needs_one_shard() { Some("") } else { tests[test].group.as_deref() };
        let first = group.map(|group| *firsts.entry(group).or_insert(test));
        for earlier in awaited(tests, test, &is_dealt).into_iter().chain(first) {
            let (own, other) = (leader(&mut leaders, test), leader(&mut leaders, earlier));
            leaders[own] = other;
        }
    }
    let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for test in (0..tests.len()).filter(is_dealt) {
        units.entry(leader(&mut leaders, test)).or_default().push(test);
    }
    let mut units: Vec<_> = units.into_values().collect();
    units.sort_by_cached_key(|unit| unit.iter().map(|test| &tests[*test].id).min());
    units
}

/// The dealt tests that `test` waits for, itself or through fixtures that are not dealt.
fn awaited(tests: &[Listed], test: usize, is_dealt: &impl Fn(&usize) -> bool) -> Vec<usize> {
    let mut reached = indexmap::IndexSet::from([test]);
    let mut next = 0;
    while let Some(&own) = reached.get_index(next) {
        if own == test || tests[own].is_fixture && !is_dealt(&own) {
            reached.extend(&tests[own].after);
        }
        next += 1;
    }
    reached.into_iter().skip(1).filter(is_dealt).collect()
}
