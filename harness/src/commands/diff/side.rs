//! One of the two runs, with each test once.

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use harness_triage::evaluate;
use harness_triage::history::{StoredOutcome, are_alike};
use harness_triage::known::List;
use harness_triage::model::{Gap, Outcome, Run, SuiteRun, TestId, TestResult};
use harness_triage::signature::Signature;

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct State {
    /// Null for a whole suite.
    pub outcome: Option<StoredOutcome>,
    /// The signature of each failure.
    pub signatures: Vec<Signature>,
    pub seconds: f64,
    pub output_bytes: u64,
}

impl State {
    /// Merges a result. A test in several reports gets the worst values, and all the failures.
    fn merge(&mut self, id: &TestId, result: &TestResult) {
        self.outcome = self.outcome.max(Some(StoredOutcome::of(&result.outcome)));
        self.seconds = self.seconds.max(result.seconds);
        self.output_bytes = self.output_bytes.max(result.output_bytes);
        let parts = result.outcome.failure().into_iter().flat_map(|failure| failure.parts());
        self.signatures.extend(parts.map(|part| Signature::of(id, part)));
        self.signatures.sort();
        self.signatures.dedup();
    }

    /// Whether `other` has every failure of `self`.
    pub fn fails_within(&self, other: &Self) -> bool {
        self.signatures.iter().all(|own| {
            other.signatures.binary_search(own).is_ok()
                || other.signatures.iter().any(|theirs| are_alike(own, theirs))
        })
    }

    pub fn add(&mut self, other: &Self) {
        self.seconds += other.seconds;
        self.output_bytes = self.output_bytes.saturating_add(other.output_bytes);
    }
}

pub fn suites(runs: &[Run]) -> impl Iterator<Item = &SuiteRun> {
    runs.iter().flat_map(|run| &run.suites)
}

/// A suite's name and variant.
pub type SuiteKey<'a> = (Option<&'a str>, Option<&'a str>);

/// Pairs the suites of one run with those of the other.
pub struct SuitePairing<'a> {
    /// The name for a raw report's unnamed suite: that of the only named suite, if there is just
    /// one.
    unnamed: Option<&'a str>,
    /// Suites with several variants in a run. Other suites are compared regardless of variant.
    with_variants: HashSet<Option<&'a str>>,
}

impl<'a> SuitePairing<'a> {
    pub fn of(before: &'a [Run], after: &'a [Run]) -> Self {
        let names: HashSet<_> =
            suites(before).chain(suites(after)).filter_map(|suite| suite.name.as_deref()).collect();
        let mut with_variants = HashSet::default();
        for runs in [before, after] {
            let mut first = HashMap::default();
            let is_further = |suite: &&'a SuiteRun| {
                *first.entry(&suite.name).or_insert(suite.variant()) != suite.variant()
            };
            with_variants
                .extend(suites(runs).filter(is_further).map(|suite| suite.name.as_deref()));
        }
        Self { unnamed: names.iter().copied().next().filter(|_| names.len() == 1), with_variants }
    }

    fn key(&self, suite: &'a SuiteRun) -> SuiteKey<'a> {
        let name = suite.name.as_deref();
        (name.or(self.unnamed), suite.variant().filter(|_| self.with_variants.contains(&name)))
    }
}

pub struct Side<'a> {
    pub tests: IndexMap<(SuiteKey<'a>, &'a TestId), State>,
    /// Totals by suite, which start with the output from outside any test.
    pub suites: IndexMap<SuiteKey<'a>, State>,
}

impl<'a> Side<'a> {
    pub fn of(runs: &'a [Run], pairing: &SuitePairing<'a>) -> Self {
        let mut side = Self { tests: IndexMap::new(), suites: IndexMap::new() };
        for suite in suites(runs) {
            let name = pairing.key(suite);
            for (id, result) in &suite.results {
                side.tests.entry((name, id)).or_default().merge(id, result);
            }
            side.suites.entry(name).or_default().output_bytes += suite.output_bytes;
        }
        side
    }

    /// Adds, as not run, those of `earlier`'s tests that a filter left out here.
    pub fn add_unselected(&mut self, runs: &'a [Run], pairing: &SuitePairing<'a>, earlier: &Self) {
        let unselected = suites(runs)
            .flat_map(|suite| suite.unselected.iter().map(|id| (pairing.key(suite), id)));
        for test in unselected.filter(|test| earlier.tests.contains_key(test)) {
            self.tests.entry(test).or_default().outcome.get_or_insert(StoredOutcome::NotRun);
        }
    }
}

/// The gaps of one side. Blocked tests are not gaps here, since `diff` has no list to excuse them.
pub fn gaps(which: &str, runs: &[Run]) -> Vec<Gap> {
    let list = List::default();
    let judged = evaluate::classify(runs, &list, chrono::NaiveDate::MIN);
    let outcomes = || suites(runs).flat_map(SuiteRun::outcomes);
    let is_whole = judged.complete
        && outcomes().any(Outcome::ran)
        && outcomes().all(|outcome| *outcome != Outcome::NotRun);
    let gaps = judged.gaps.iter().filter(|_| !is_whole).cloned();
    gaps.map(|gap| gap.prefixed(&format!("the {which} run"))).collect()
}
