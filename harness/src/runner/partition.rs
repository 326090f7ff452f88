//! Assigns tests to shards. Only names and the timings file count, so all shards agree.

use std::collections::BTreeMap;

use super::adapters::{self, Listed, Listing};
use super::plan::SuitePlan;
use super::timings::Timings;
use harness_triage::model::Shard;
use harness_triage::shard;
use harness_triage::text::digest;

/// Deselects other shards' tests. Returns a hash of the assignment, which all shards must share.
pub fn partition(plans: &mut [SuitePlan], this_shard: Shard, timings: &Timings) -> String {
    let (mut all_units, mut weights) = (Vec::new(), Vec::new());
    for (plan_index, plan) in plans.iter().enumerate() {
        let seconds = timings.of(plan.session.variant, &plan.listing.tests);
        if timings.is_given() && !seconds.is_empty() && seconds.iter().all(Option::is_none) {
            plan.session.warn("--timings has none of its tests".into());
        }
        for unit in units(&plan.listing, &plan.chosen) {
            let weight = |test: &usize| {
                (seconds[*test].unwrap_or(1.0) * 1e3).round().clamp(1.0, 1e12) as u64
            };
            weights.push(unit.iter().map(weight).sum());
            all_units.push((plan_index, unit));
        }
    }
    plans.iter_mut().for_each(|plan| plan.chosen.fill(false));
    let mut lines = Vec::new();
    let shards = shard::split(&weights, this_shard.count);
    for ((plan_index, unit), shard) in all_units.into_iter().zip(shards) {
        let plan = &mut plans[plan_index];
        for test in unit {
            plan.chosen[test] = shard == this_shard.index;
            lines.push(format!("{shard} {plan_index} {}", plan.listing.tests[test].id));
        }
    }
    lines.sort();
    digest(lines)
}

/// Groups the chosen tests that must share a shard, ordered by name. A fixture that a test needs is
/// in no group: it runs in every shard that needs it.
fn units(listing: &Listing, chosen: &[bool]) -> Vec<Vec<usize>> {
    let tests = &listing.tests;
    let mut needed: Vec<_> =
        tests.iter().zip(chosen).map(|(test, is_chosen)| *is_chosen && !test.is_fixture).collect();
    adapters::add_fixtures(tests, &mut needed);
    let is_assigned = |test: &usize| chosen[*test] && !(tests[*test].is_fixture && needed[*test]);
    let mut parents: Vec<_> = (0..tests.len()).collect();
    let mut first_of_group = BTreeMap::new();
    for test in (0..tests.len()).filter(is_assigned) {
        let group =
            if listing.adapter.needs_one_shard() { Some("") } else { tests[test].group.as_deref() };
        let first = group.map(|group| *first_of_group.entry(group).or_insert(test));
        for earlier in dependencies(tests, test, is_assigned).into_iter().chain(first) {
            let root = find_root(&mut parents, test);
            parents[root] = find_root(&mut parents, earlier);
        }
    }
    let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for test in (0..tests.len()).filter(is_assigned) {
        units.entry(find_root(&mut parents, test)).or_default().push(test);
    }
    let mut units: Vec<_> = units.into_values().collect();
    units.sort_by_cached_key(|unit| unit.iter().map(|test| &tests[*test].id).min());
    units
}

/// The "find" of a union-find, with path halving.
fn find_root(parents: &mut [usize], mut test: usize) -> usize {
    while parents[test] != test {
        parents[test] = parents[parents[test]];
        test = parents[test];
    }
    test
}

/// The assigned tests that `test` waits for, directly or through unassigned fixtures.
fn dependencies(tests: &[Listed], test: usize, is_assigned: impl Fn(&usize) -> bool) -> Vec<usize> {
    let mut reached = indexmap::IndexSet::from([test]);
    let mut next = 0;
    while let Some(&current) = reached.get_index(next) {
        if current == test || tests[current].is_fixture && !is_assigned(&current) {
            reached.extend(&tests[current].after);
        }
        next += 1;
    }
    reached.into_iter().skip(1).filter(is_assigned).collect()
}
