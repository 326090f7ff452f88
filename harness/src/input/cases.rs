//! Merges a report's test cases into tests. A repeated name is either a retry, or a different test
//! in another `<testsuite>`.

use std::sync::Arc;

use foldhash::HashSet;
use indexmap::IndexMap;

use super::dialect::Attempt;
use harness_triage::model::{self, Detail, Outcome, SuiteRun, TestId, TestResult, merge_repeats};
use harness_triage::{repeats, secrets};

/// A segment is the cases between two `<testsuite>` tags. A retry never crosses segments.
#[derive(Default)]
pub struct Cases {
    pub results: Vec<(TestId, TestResult)>,
    /// Each finished segment's end in `results`, and the name of its `<testsuite>`.
    segments: Vec<(usize, Arc<str>)>,
    /// The failed attempts of tests that have no result yet, with the number of results before each.
    attempts: IndexMap<TestId, (Attempt, usize)>,
    details: Vec<CaseDetail>,
}

struct CaseDetail {
    segment: usize,
    id: TestId,
    detail: Detail,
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

    pub fn add_detail(&mut self, id: TestId, detail: Detail) {
        self.details.push(CaseDetail { segment: self.segments.len(), id, detail });
    }

    fn segment_start(&self) -> usize {
        self.segments.last().map_or(0, |(end, _)| *end)
    }

    /// Gives a result to each test whose last case is a failed attempt: either the test passed, or
    /// the run stopped there. pytest's `total` tells which, since it counts only finished tests.
    pub fn resolve_attempts(&mut self, total: Option<usize>, is_closed: bool) {
        let finished = self.results.len();
        let all = finished - self.segment_start() + self.attempts.len();
        for (id, (Attempt { failure, may_have_passed }, before)) in self.attempts.drain(..) {
            let run_continued = total.map_or(before < finished, |total| total >= all);
            let outcome = match may_have_passed && is_closed && run_continued {
                true => Outcome::Flaky(failure),
                false => Outcome::Failed(failure),
            };
            self.results.push((id, TestResult::new(outcome, 0.0)));
        }
    }

    pub fn end_segment(&mut self, testsuite: Arc<str>, retries_look_passed: bool) {
        let start = self.segment_start();
        if start == self.results.len() {
            return;
        }
        merge_repeats(&mut self.results, start, |first, mut later| {
            // The earlier "pass" was really a failed attempt.
            if retries_look_passed && matches!(first.outcome, Outcome::Passed | Outcome::Flaky(_)) {
                later.outcome = match (later.outcome, Outcome::after_unreported_failure()) {
                    (Outcome::Passed, flaky) => flaky,
                    (Outcome::Skipped(_), Outcome::Flaky(failure)) => Outcome::Failed(failure),
                    (outcome, _) => outcome,
                };
            }
            first.merge_from(later);
        });
        self.segments.push((self.results.len(), testsuite));
    }

    /// Moves the tests into `suite`, with one result for each test.
    pub fn finish(mut self, suite: &mut SuiteRun) {
        let repeats = match self.segments.len() {
            0 | 1 => Vec::new(),
            _ => repeats::find(&self.results, |(id, _)| id),
        };
        let segments = &self.segments;
        let testsuite = |index| &*segments[segments.partition_point(|(end, _)| *end <= index)].1;
        let across_suites =
            repeats.iter().filter(|(later, first)| testsuite(*later) != testsuite(*first));
        let ambiguous: HashSet<_> =
            across_suites.map(|(_, first)| self.results[*first].0.clone()).collect();
        if !repeats.is_empty() {
            for (index, (id, _)) in self.results.iter_mut().enumerate() {
                if ambiguous.contains(id) {
                    qualify(id, testsuite(index));
                }
            }
            merge_repeats(&mut self.results, 0, TestResult::merge_from);
        }
        for CaseDetail { segment, mut id, detail } in self.details {
            if let Some((_, testsuite)) = segments.get(segment).filter(|_| ambiguous.contains(&id))
            {
                qualify(&mut id, testsuite);
            }
            let id = model::mask_id(&id).into_owned();
            suite.details.insert(id, detail);
        }
        model::mask_names(&mut self.results);
        suite.results = self.results;
    }
}

/// Prefixes the class with `testsuite`. A key without the prefix still matches the test.
fn qualify(id: &mut TestId, testsuite: &str) {
    let testsuite = &*secrets::mask_name(testsuite);
    id.classname = match &*id.classname {
        _ if testsuite.is_empty() => return,
        class if class.is_empty() || class == &*id.name || class == testsuite => testsuite.into(),
        class => format!("{testsuite}.{class}").into(),
    };
}
