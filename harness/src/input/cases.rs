//! Gathers a report's cases into tests. A case may be a retry of an earlier one, or its namesake
//! from another file.

use std::sync::Arc;

use foldhash::HashSet;
use indexmap::IndexMap;

use super::dialect::Attempt;
use harness_triage::model::{self, Outcome, SuiteRun, TestId, TestResult, merge_repeats};
use harness_triage::{repeats, secrets};

/// A stretch is the cases between two `<testsuite>` tags. Retries do not reach across one.
#[derive(Default)]
pub struct Cases {
    pub results: Vec<(TestId, TestResult)>,
    /// Where each finished stretch ends in `results`, and the name of its `<testsuite>`.
    stretches: Vec<(usize, Arc<str>)>,
    /// The failed attempts of tests that have no result yet, with the number of results before each.
    attempts: IndexMap<TestId, (Attempt, usize)>,
    properties: Vec<Recorded>,
}

struct Recorded {
    stretch: usize,
    id: TestId,
    properties: Vec<(String, String)>,
}

impl Cases {
    pub fn add_attempt(&mut self, id: TestId, attempt: Attempt) {
        self.attempts.insert(id, (attempt, self.results.len()));
    }

    pub fn add(&mut self, id: TestId, mut result: TestResult) {
        if !self.attempts.is_empty()
            && let Some((Attempt { failure, .. }, _)) = self.attempts.swap_remove(&id)
        {
            match result.outcome {
                Outcome::Passed => result.outcome = Outcome::Flaky(failure),
                // Failing and then skipping is not passing.
                Outcome::Skipped(_) => result.outcome = Outcome::Failed(failure),
                _ => {}
            }
        }
        self.results.push((id, result));
    }

    pub fn add_properties(&mut self, id: TestId, properties: Vec<(String, String)>) {
        self.properties.push(Recorded { stretch: self.stretches.len(), id, properties });
    }

    fn stretch_start(&self) -> usize {
        self.stretches.last().map_or(0, |(end, _)| *end)
    }

    /// Gives a result to each test whose last case is a failed attempt. Either it passed, or the
    /// run stopped there. pytest's `total` tells which, since it counts only finished tests.
    pub fn settle_attempts(&mut self, total: Option<usize>, is_whole: bool) {
        let finished = self.results.len();
        let all = finished - self.stretch_start() + self.attempts.len();
        for (id, (Attempt { failure, may_have_passed }, before)) in self.attempts.drain(..) {
            let went_on = total.map_or(before < finished, |total| total >= all);
            let outcome = match may_have_passed && is_whole && went_on {
                true => Outcome::Flaky(failure),
                false => Outcome::Failed(failure),
            };
            self.results.push((id, TestResult::new(outcome, 0.0)));
        }
    }

    pub fn end_stretch(&mut self, testsuite: Arc<str>, is_pytest: bool) {
        let start = self.stretch_start();
        if start == self.results.len() {
            return;
        }
        merge_repeats(&mut self.results, start, |first, mut later| {
            // pytest writes each failed attempt before the last as if it had passed.
            if is_pytest && matches!(first.outcome, Outcome::Passed | Outcome::Flaky(_)) {
                later.outcome = match (later.outcome, Outcome::after_unreported_failure()) {
                    (Outcome::Passed, flaky) => flaky,
                    (Outcome::Skipped(_), Outcome::Flaky(failure)) => Outcome::Failed(failure),
                    (outcome, _) => outcome,
                };
            }
            first.absorb(later);
        });
        self.stretches.push((self.results.len(), testsuite));
    }

    /// Moves the tests into `suite`, each once.
    pub fn finish(mut self, suite: &mut SuiteRun) {
        let repeats = match self.stretches.len() {
            0 | 1 => Vec::new(),
            _ => repeats::find(&self.results, |(id, _)| id),
        };
        let stretches = &self.stretches;
        let testsuite = |place| &*stretches[stretches.partition_point(|(end, _)| *end <= place)].1;
        let apart = repeats.iter().filter(|(later, first)| testsuite(*later) != testsuite(*first));
        let namesakes: HashSet<_> =
            apart.map(|(_, first)| self.results[*first].0.clone()).collect();
        if !repeats.is_empty() {
            for (place, (id, _)) in self.results.iter_mut().enumerate() {
                if namesakes.contains(id) {
                    qualify(id, testsuite(place));
                }
            }
            merge_repeats(&mut self.results, 0, TestResult::absorb);
        }
        for Recorded { stretch, mut id, properties } in self.properties {
            if let Some((_, testsuite)) = stretches.get(stretch).filter(|_| namesakes.contains(&id))
            {
                qualify(&mut id, testsuite);
            }
            let id = model::hide_id(&id).into_owned();
            suite.details.entry(id).or_default().properties = properties;
        }
        model::hide_names(&mut self.results);
        suite.results = self.results;
    }
}

/// The name and the end of the class stay, so a key for the plain test fits all its namesakes.
fn qualify(id: &mut TestId, testsuite: &str) {
    let testsuite = &*secrets::hide_name(testsuite);
    id.classname = match &*id.classname {
        _ if testsuite.is_empty() => return,
        class if class.is_empty() || class == &*id.name || class == testsuite => testsuite.into(),
        class => format!("{testsuite}.{class}").into(),
    };
}
