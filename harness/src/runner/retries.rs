//! Runs one test as often as `--repeat` and `--retries` ask, and merges the attempts' results.

use std::cell::OnceCell;
use std::path::Path;

use foldhash::HashMap;
use indexmap::map::{Entry, IndexMap};

use super::attempt::{Attempt, WorkerUse};
use super::gpu_memory::Shortage;
use super::health::Health;
use super::plan::SuitePlan;
use crate::config::Runner;
use crate::config::request::RetryPolicy;
use crate::store::record::{Event, ResultEvent};
use crate::supervisor::cancel;
use harness_triage::error::Result;
use harness_triage::model::{Detail, Failure, Kind, Outcome, Results, TestId, TestResult, Tries};

/// How often a test that passed in a fresh worker must fail again in its old one. One failure more
/// could be chance.
const CHECKS_IN_OLD_WORKER: usize = 3;

pub struct Attempts<'a> {
    pub plan: &'a SuitePlan<'a>,
    pub health: &'a Health<'a>,
    pub first: Attempt<'a>,
}

/// What the attempts at one listed test came to.
#[derive(Default)]
pub struct Attempted {
    pub results: IndexMap<TestId, TestResult>,
    /// Empty unless the test was repeated.
    pub tries: HashMap<TestId, Tries>,
    /// Of the first attempt.
    pub worker: Option<WorkerUse>,
    pub needed_fresh_worker: bool,
}

impl Attempted {
    pub fn has_failed(&self) -> bool {
        self.results.values().any(|result| result.outcome.is_failure())
    }
}

impl From<Results> for Attempted {
    fn from(results: Results) -> Self {
        Self { results: IndexMap::from_iter(results), ..Self::default() }
    }
}

impl Attempts<'_> {
    /// Has no results if the test's GPU turned out to be unhealthy.
    pub fn run(&self) -> Result<Attempted> {
        let SuitePlan { session, listing, .. } = self.plan;
        let RetryPolicy { repeat, retries, fail_fast, .. } = session.context.request.retry_policy;
        // A fixture that starts a server could not do so twice.
        let repeat = repeat.filter(|_| !listing.tests[self.first.test].is_fixture);
        // A perf suite already measures many rounds, so a retry could only pass by luck.
        let retries = retries.filter(|_| session.suite.kind != Runner::Perf);
        let attempted = match repeat {
            Some(count) => self
                .repeat(|done, so_far| done < count && !(fail_fast && self.has_unexpected(so_far))),
            None => self.retry(retries.unwrap_or(0)),
        };
        Ok(attempted?.unwrap_or_default())
    }

    /// Runs the test once, and again for as long as `goes_on` says so of the number of attempts.
    pub fn repeat(
        &self,
        mut goes_on: impl FnMut(u32, &Attempted) -> bool,
    ) -> Result<Option<Attempted>> {
        let mut all = Attempted::default();
        for done in 1.. {
            let Some(results) = self.attempt(&mut all, self.first.thread, false)? else {
                return Ok(None);
            };
            for (id, result) in results.iter().filter(|(_, result)| result.outcome.ran()) {
                let (tries, outcome) = (all.tries.entry(id.clone()).or_default(), &result.outcome);
                *tries = *tries + Tries::one(outcome.failure().is_some());
            }
            let events = self.merge(&mut all, results, false);
            if !goes_on(done, &all) {
                break;
            }
            self.record(events);
        }
        Ok(Some(all))
    }

    fn retry(&self, retries: u16) -> Result<Option<Attempted>> {
        let (mut all, own_thread) = (Attempted::default(), self.first.thread);
        let Some(results) = self.attempt(&mut all, own_thread, false)? else { return Ok(None) };
        let mut events = self.merge(&mut all, results, true);
        // The state that earlier tests left in the worker may be the cause.
        let is_suspect = retries > 0
            && self.has_unexpected(&all)
            && all.worker.is_some_and(|worker| worker.earlier_tests > 0);
        // To keep that worker for a check, the retries get one that belongs to no real thread.
        let spare_thread = own_thread + self.plan.session.context.jobs;
        let keeps_worker = is_suspect && self.may_keep_worker(&all);
        let thread = if keeps_worker { spare_thread } else { own_thread };
        for _ in 0..retries {
            if !self.has_unexpected(&all) {
                break;
            }
            self.record(events);
            let results = self.attempt(&mut all, thread, true);
            keeps_worker.then(|| self.release(spare_thread));
            let Some(results) = results? else { return Ok(None) };
            events = self.merge(&mut all, results, true);
        }
        all.needed_fresh_worker =
            is_suspect && !all.has_failed() && (!keeps_worker || self.fails_in_old_worker(&all)?);
        keeps_worker.then(|| self.release(own_thread));
        Ok(Some(all))
    }

    /// Whether the worker is still there, and cannot be in the way of a second one.
    fn may_keep_worker(&self, all: &Attempted) -> bool {
        let (suite, config) = (self.plan.session.suite, self.plan.session.context.config);
        all.worker.is_some_and(|worker| worker.is_kept && !worker.holds_resources)
            && config.jobs.is_none_or(|jobs| jobs.get() > 1)
            && suite.max_jobs() > 1
            && suite.launcher.is_empty()
            && self.first.gpus.is_none_or(<[usize]>::is_empty)
    }

    /// These attempts only explain the retry, and are no part of the result.
    fn fails_in_old_worker(&self, all: &Attempted) -> Result<bool> {
        let (log, properties) = (self.first.log.with_extension("check.log"), Default::default());
        let attempt = Attempt { log: &log, properties: &properties, ..self.first };
        let mut fails = true;
        for _ in 0..CHECKS_IN_OLD_WORKER {
            let results = self.plan.listing.adapter.run(&attempt);
            let _ = std::fs::remove_file(&log);
            fails = results?.iter().any(|(_, result)| result.outcome.is_failure());
            let is_there =
                |now: WorkerUse| now.is_kept && all.worker.is_some_and(|old| old.id == now.id);
            if !fails || !attempt.worker.get().is_some_and(is_there) {
                break;
            }
        }
        Ok(fails)
    }

    /// `None` if the test's GPU is unhealthy afterwards.
    fn attempt(
        &self,
        all: &mut Attempted,
        thread: usize,
        is_retry: bool,
    ) -> Result<Option<Results>> {
        // Two logs are kept: the first failure's, and the latest.
        let later_log = self.first.log.with_extension("again.log");
        let log: &Path = if all.has_failed() { &later_log } else { self.first.log };
        let _ = std::fs::remove_file(log);
        let attempt = Attempt { log, thread, follows_failure: is_retry, ..self.first };
        let results = self.run_with_room(attempt)?;
        all.worker = all.worker.or(attempt.worker.get());
        if results.iter().any(|(_, result)| result.outcome.is_failure()) {
            // The signal that cancels the run may have reached the test too.
            cancel::check()?;
        }
        Ok(self.are_gpus_healthy(&results)?.then_some(results))
    }

    /// An attempt that runs out of GPU memory beside other tests is made again, alone.
    fn run_with_room(&self, attempt: Attempt) -> Result<Results> {
        let (SuitePlan { session, listing, .. }, ranks) = (self.plan, OnceCell::new());
        let first = listing.adapter.run(&Attempt { ranks: &ranks, ..attempt })?;
        let admission = attempt.admission.filter(|_| !listing.tests[attempt.test].is_fixture);
        let shortage = admission.and_then(|it| Some((it, it.shortage(&first, attempt.log)?)));
        if shortage.is_none_or(|(_, shortage)| shortage == Shortage::Suspected) {
            ranks.into_inner().into_iter().for_each(|report| _ = attempt.ranks.set(report));
        }
        let Some((admission, shortage)) = shortage else { return Ok(first) };
        cancel::check()?;
        let _ = std::fs::rename(attempt.log, attempt.log.with_extension("shared.log"));
        self.release(attempt.thread);
        admission.wait_until_alone(|| self.release(self.first.thread));
        let alone = listing.adapter.run(&attempt)?;
        let what = match shortage {
            Shortage::Stated => "ran out of GPU memory beside other tests",
            Shortage::Suspected => "may have lacked GPU memory beside other tests",
        };
        session.warn(format!("{} {what}, and ran again alone", attempt.id));
        // A failure that memory is not known to explain makes the test flaky.
        let mut merged: IndexMap<_, _> =
            IndexMap::from_iter(first.into_iter().filter(|_| shortage == Shortage::Suspected));
        for (id, result) in alone {
            match result.outcome {
                Outcome::Failed(_) => drop(merged.insert(id, result)),
                _ => merge_attempt(merged.entry(id), result, true),
            }
        }
        Ok(merged.into_iter().collect())
    }

    /// Returns the events that record the attempt's failures, in case another attempt follows.
    fn merge(&self, all: &mut Attempted, results: Results, is_retry: bool) -> Vec<Event> {
        let label = &self.plan.session.variant.label;
        let failures = results.iter().filter(|(_, result)| result.outcome.is_failure());
        let event = |(id, result): &_| ResultEvent::new(label, id, result, Detail::default());
        let events = failures.map(event).map(Event::Attempt).collect();
        for (id, result) in results {
            merge_attempt(all.results.entry(id), result, is_retry);
        }
        events
    }

    fn record(&self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.plan.session.context.sink.write(event));
    }

    fn has_unexpected(&self, all: &Attempted) -> bool {
        all.results.iter().any(|(id, result)| self.plan.session.is_unexpected(id, result))
    }

    fn release(&self, thread: usize) {
        self.plan.listing.adapter.release(&self.plan.session, Some(thread));
    }

    /// Checks the attempt's GPUs if it crashed or timed out.
    fn are_gpus_healthy(&self, results: &Results) -> Result<bool> {
        let failures = || results.iter().filter(|(_, result)| result.outcome.is_failure());
        let mut errors = failures().flat_map(|(_, result)| result.outcome.failure());
        let is_crash_or_hang = |error: &Failure| matches!(error.kind, Kind::Crash | Kind::Timeout);
        let gpus = self.first.gpus.unwrap_or_default();
        if gpus.is_empty() || !errors.any(|failure| failure.parts().any(is_crash_or_hang)) {
            return Ok(true);
        }
        // A worker may hold the GPU's memory, or the only context that it allows.
        self.release(self.first.thread);
        let label = &self.plan.session.variant.label;
        failures().for_each(|(id, _)| self.health.suspect(label, id, gpus));
        self.health.check(gpus)
    }
}

/// Only failing and then passing on a retry is flaky. Otherwise the worse outcome stands.
fn merge_attempt(merged: Entry<TestId, TestResult>, later: TestResult, is_retry: bool) {
    match merged {
        Entry::Vacant(entry) => drop(entry.insert(later)),
        Entry::Occupied(mut entry) => match (&entry.get().outcome, &later.outcome) {
            (Outcome::Failed(failure), Outcome::Passed | Outcome::Flaky(_)) if is_retry => {
                entry.insert(TestResult { outcome: Outcome::Flaky(failure.clone()), ..later });
            }
            _ => entry.get_mut().absorb_round(later),
        },
    }
}
