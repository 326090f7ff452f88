//! What a change does to its own verdict: the entries that it adds, and the tests that it drops.

use foldhash::{HashMap, HashSet};
use schemars::JsonSchema;
use serde::Serialize;

use super::audit::Gate;
use crate::known::{List, Rule};
use crate::model::{Run, SuiteRun, TestId};
use crate::shard;
use crate::triage::{Judgement, Status};

#[derive(Serialize, JsonSchema)]
pub struct AddedEntry {
    pub key: String,
    pub category: String,
    /// False if the key was there, with other entries.
    pub is_new_key: bool,
    /// False if an earlier entry surely excused all that this one does.
    pub widens: bool,
    /// How many tests it keeps from failing this gate.
    pub excuses: usize,
}

/// A stage that ran fewer tests than it did on the change's target.
#[derive(Serialize, JsonSchema)]
pub struct FewerTests {
    pub stage: String,
    pub ran: usize,
    pub ran_on_base: usize,
    /// The tests that ran only on the target.
    pub dropped: Vec<String>,
}

pub fn added_entries(judgement: &Judgement, list: &List, earlier: &List) -> Vec<AddedEntry> {
    let mut before = HashMap::<&str, Vec<&Rule>>::default();
    earlier.rules.iter().for_each(|rule| before.entry(&rule.key).or_default().push(rule));
    let mut excused = HashMap::<*const Rule, usize>::default();
    for rule in judgement.with(Status::Known).filter_map(|test| test.rule) {
        *excused.entry(rule).or_default() += 1;
    }
    let added = |rule: &Rule| {
        let old = before.get(&*rule.key).map_or(&[][..], Vec::as_slice);
        let is_same = |old: &&Rule| old.entry == rule.entry && old.suites() == rule.suites();
        (!old.iter().any(is_same)).then(|| AddedEntry {
            key: rule.key.clone(),
            category: rule.entry.category.clone(),
            is_new_key: old.is_empty(),
            widens: !old.iter().any(|old| covers(old, rule)),
            excuses: excused.get(&std::ptr::from_ref(rule)).copied().unwrap_or(0),
        })
    };
    list.rules.iter().filter_map(added).collect()
}

/// Whether `old` excuses all that `new` does. Patterns that differ are taken not to.
fn covers(old: &Rule, new: &Rule) -> bool {
    fn keeps<T: PartialEq>(old: Option<T>, new: Option<T>) -> bool {
        old.is_none() || old == new
    }
    let (was, is) = (&old.entry, &new.entry);
    keeps(old.suites(), new.suites())
        && keeps(was.kind, is.kind)
        && keeps(was.message.as_ref(), is.message.as_ref())
        && was.when.iter().all(|(fact, wanted)| is.when.get(fact) == Some(wanted))
        && was.expires.is_none_or(|last| is.expires.is_some_and(|day| day <= last))
        && (was.flaky || !is.flaky)
        && was.blocks >= is.blocks
        && keeps(is.timeout.as_ref(), was.timeout.as_ref())
        && was.matching == is.matching
}

impl Gate {
    /// Compares each stage with its run on `base`, where both are whole. Other `base_runs` are ignored.
    pub fn compare_tests(&mut self, runs: &[Run], mut base_runs: Vec<Run>, base: &str) {
        base_runs.retain(|run| run.stage.as_ref().is_some_and(|stage| stage.commit == base));
        shard::require_whole_sets(&mut base_runs);
        for stage in self.stages.iter().map(|stage| &stage.name) {
            let Some(there) = tests_that_ran(&base_runs, stage) else {
                self.uncompared_stages.push(stage.clone());
                continue;
            };
            let fewer = tests_that_ran(runs, stage).filter(|here| here.len() < there.len());
            let Some(here) = fewer else { continue };
            let name = |(suite, id): &Test| format!("{}: {id}", suite.as_deref().unwrap_or(stage));
            let mut dropped: Vec<_> = there.difference(&here).map(name).collect();
            dropped.sort_unstable();
            let (ran, ran_on_base) = (here.len(), there.len());
            self.fewer_tests.push(FewerTests { stage: stage.clone(), ran, ran_on_base, dropped });
        }
    }
}

/// A test with its suite's label.
type Test<'a> = (Option<String>, &'a TestId);

/// None if the stage has no run, or one that was cut short.
fn tests_that_ran<'a>(runs: &'a [Run], stage: &str) -> Option<HashSet<Test<'a>>> {
    let own = || runs.iter().filter(|run| run.stage.as_ref().is_some_and(|of| of.name == stage));
    let ran = |suite: &'a SuiteRun| {
        let results = suite.results.iter().filter(|(_, result)| result.outcome.ran());
        results.map(|(id, _)| (suite.label(), id))
    };
    let is_whole = own().next().is_some() && own().all(|run| run.problems.is_empty());
    is_whole.then(|| own().flat_map(|run| &run.suites).flat_map(ran).collect())
}
