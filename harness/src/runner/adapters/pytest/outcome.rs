//! Builds the outcome of one test from its events, over all phases and ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::events::{Event, Phase, Rank};
use crate::input::skip_outcome;
use harness_triage::model::{Failure, Outcome, TestResult};
use harness_triage::signature::append;
use harness_triage::text::{last_lines, shortened};

/// How many failures of one test, such as of subtests, are kept in full, and how many at all. With
/// more, it is unknown whether entries match them, so the test cannot be excused.
const MAX_FULL_FAILURES: usize = 20;
const MAX_FAILURES: usize = 5000;
const MAX_TRACEBACK_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct OutcomeBuilder {
    request: u64,
    ranks: BTreeMap<usize, RankState>,
    pub stops: bool,
    pub tracebacks: String,
    pub warnings: u64,
    pub holds_files: bool,
    /// By rank.
    pub properties: BTreeMap<usize, Vec<(String, String)>>,
}

impl OutcomeBuilder {
    pub fn new(request: u64) -> Self {
        Self { request, ..Self::default() }
    }

    /// Returns the event if it is not about this test.
    pub fn add(&mut self, rank: usize, event: Event) -> Option<Event> {
        match event {
            Event::Started { request } if request == self.request => {
                self.ranks.entry(rank).or_default();
            }
            Event::Phase(phase) if phase.request == self.request => {
                let has_traceback = phase.outcome != "held" && !phase.text.is_empty();
                if has_traceback && self.tracebacks.len() < MAX_TRACEBACK_BYTES {
                    let text = format!("\n{}\n", harness_triage::secrets::mask(&phase.text));
                    append(&mut self.tracebacks, &text, MAX_TRACEBACK_BYTES, 64 << 10);
                }
                self.ranks.entry(rank).or_default().add(phase);
            }
            Event::Properties { request, pairs } if request == self.request => {
                self.properties.insert(rank, pairs);
            }
            Event::Finished { request, stops, warnings, holds_files }
                if request == self.request =>
            {
                self.warnings = self.warnings.max(warnings);
                self.ranks.entry(rank).or_default().is_finished = true;
                self.stops |= stops;
                self.holds_files |= holds_files;
            }
            other => return Some(other),
        }
        None
    }

    pub fn has_begun(&self) -> bool {
        !self.ranks.is_empty()
    }

    pub fn finished(&self) -> usize {
        self.ranks.values().filter(|rank| rank.is_finished).count()
    }

    /// The worst of the ranks' outcomes and `outcome_without_result`. With several ranks, it names those at fault.
    pub fn outcome(
        mut self,
        outcome_without_result: Option<Outcome>,
        ranks: &BTreeMap<usize, Rank>,
    ) -> Outcome {
        let (mut worst, mut failed_ranks) = (TestResult::new(Outcome::NotRun, 0.0), Vec::new());
        ranks.keys().for_each(|index| _ = self.ranks.entry(*index).or_default());
        for (index, state) in self.ranks {
            let (is_finished, outcome) = (state.is_finished, state.outcome());
            let failed_rank = ranks.get(&index).filter(|_| !is_finished || outcome.is_failure());
            failed_ranks.extend(failed_rank.map(|rank| &*rank.name));
            worst.merge_from(TestResult::new(outcome, 0.0));
        }
        outcome_without_result
            .into_iter()
            .for_each(|outcome| worst.merge_from(TestResult::new(outcome, 0.0)));
        if let Outcome::Failed(failure) = &mut worst.outcome
            && ranks.len() > 1
        {
            failed_ranks.sort_unstable();
            let text = format!("{}\nThis was {}", failure.text.trim_end(), failed_ranks.join(", "));
            Arc::make_mut(failure).text = text.into();
        }
        worst.outcome
    }
}

/// One test on one rank.
#[derive(Default)]
struct RankState {
    outcome: Option<Outcome>,
    /// An attempt that pytest-rerunfailures has retried.
    failed_attempt: Option<Arc<Failure>>,
    /// A failure that a retrying plug-in has not yet reported, and never will if the teardown
    /// hangs.
    unreported: Option<Arc<Failure>>,
    failures: usize,
    is_finished: bool,
}

impl RankState {
    fn add(&mut self, mut phase: Phase) {
        if phase.outcome == "held" {
            self.unreported.get_or_insert_with(|| phase.failure());
            return;
        }
        self.unreported = None;
        self.failures += usize::from(phase.outcome == "failed");
        if self.failures > MAX_FULL_FAILURES {
            phase.message = shortened(&phase.message, 500);
            phase.text = shortened(&last_lines(&phase.text, 10).join("\n"), 1500);
        }
        if let (MAX_FAILURES.., Some(Outcome::Failed(first))) = (self.failures, &mut self.outcome) {
            Arc::make_mut(first).excusable = false;
            return;
        }
        match (&*phase.outcome, &mut self.outcome) {
            ("rerun", own) => (self.failed_attempt, *own) = (Some(phase.failure()), None),
            ("failed", Some(Outcome::Failed(first))) => {
                Arc::make_mut(first).merge_from(phase.failure())
            }
            ("failed", own) => *own = Some(Outcome::Failed(phase.failure())),
            (_, Some(Outcome::Failed(_))) => {}
            ("skipped", own) => {
                let skipped = || skip_outcome(&phase.message);
                *own = Some(self.failed_attempt.take().map_or_else(skipped, Outcome::Failed))
            }
            ("passed", own) if phase.phase == "call" => {
                *own = Some(self.failed_attempt.take().map_or(Outcome::Passed, Outcome::Flaky))
            }
            _ => {}
        }
    }

    /// A failed attempt stands unless the test then passed and finished.
    fn outcome(self) -> Outcome {
        let unreported = self.unreported.filter(|_| !self.is_finished);
        match self.outcome {
            Some(Outcome::Flaky(failure)) if !self.is_finished => Outcome::Failed(failure),
            Some(outcome) => outcome,
            None => unreported.or(self.failed_attempt).map_or(Outcome::NotRun, Outcome::Failed),
        }
    }
}
