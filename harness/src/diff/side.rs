//! One of the two runs, with each test once.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::known::List;
use crate::model::{Outcome, Run, SuiteRun, TestId, TestResult};
use crate::past::Mark;
use crate::signature::Signature;
use crate::triage;

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct State {
    /// Null for a whole suite.
    pub outcome: Option<Mark>,
    /// Of each of its failures.
    pub signatures: Vec<Signature>,
    pub seconds: f64,
    pub output_bytes: u64,
}

impl State {
    /// A test that is in several reports has the worst of each, and all their failures.
    fn note(&mut self, id: &TestId, result: &TestResult) {
        self.outcome = self.outcome.max(Some(Mark::of(&result.outcome)));
        self.seconds = self.seconds.max(result.seconds);
        self.output_bytes = self.output_bytes.max(result.output_bytes);
        let parts = result.outcome.failure().into_iter().flat_map(|failure| failure.parts());
        self.signatures.extend(parts.map(|part| Signature::of(id, part)));
        self.signatures.sort();
        self.signatures.dedup();
    }

    pub fn add(&mut self, other: &Self) {
        self.seconds += other.seconds;
        self.output_bytes = self.output_bytes.saturating_add(other.output_bytes);
    }
}

pub fn suites(runs: &[Run]) -> impl Iterator<Item = &SuiteRun> {
    runs.iter().flat_map(|run| &run.suites)
}

pub struct Side<'a> {
    pub tests: IndexMap<(Option<&'a str>, &'a TestId), State>,
    /// By suite, what was printed outside its tests.
    pub suites: IndexMap<Option<&'a str>, State>,
}

impl<'a> Side<'a> {
    /// `unnamed` is the suite of raw reports.
    pub fn of(runs: &'a [Run], unnamed: Option<&'a str>) -> Self {
        let mut side = Self { tests: IndexMap::new(), suites: IndexMap::new() };
        for suite in suites(runs) {
            let name = suite.name.as_deref().or(unnamed);
            for (id, result) in &suite.results {
                side.tests.entry((name, id)).or_default().note(id, result);
            }
            side.suites.entry(name).or_default().output_bytes += suite.output_bytes;
        }
        side
    }

    /// Adds, as not run, those of `earlier`'s tests that a filter left out here.
    pub fn add_unselected(&mut self, runs: &'a [Run], earlier: &Self) {
        let unselected = suites(runs)
            .flat_map(|suite| suite.unselected.iter().map(|id| (suite.name.as_deref(), id)));
        for test in unselected.filter(|test| earlier.tests.contains_key(test)) {
            self.tests.entry(test).or_default().outcome.get_or_insert(Mark::NotRun);
        }
    }
}

/// Tests that a failure blocked are none: with no list here, nothing could accept them.
pub fn gaps(which: &str, runs: &[Run]) -> Vec<String> {
    let list = List::default();
    let judged = triage::judge(runs, &list, chrono::NaiveDate::MIN);
    let outcomes = || suites(runs).flat_map(SuiteRun::outcomes);
    let is_whole = judged.complete
        && outcomes().any(Outcome::ran)
        && outcomes().all(|outcome| *outcome != Outcome::NotRun);
    judged.gaps.iter().filter(|_| !is_whole).map(|gap| format!("the {which} run: {gap}")).collect()
}
