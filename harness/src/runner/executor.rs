//! The threads that run tests. Each takes a task, runs its attempts and records the results.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use indexmap::map::{Entry, IndexMap};

use super::Context;
use super::attempt::Attempt;
use super::health::Health;
use super::plan::SuitePlan;
use super::schedule::{NextAction, Schedule, Slot};
use super::tasks::{self, Item};
use super::timings::Timings;
use crate::config::Runner;
use crate::config::request::RetryPolicy;
use crate::store::record::{Event, ResultEvent};
use crate::supervisor::cancel;
use crate::sync::{Locked, map_on_threads};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::model::{Detail, Failure, Gap, Kind, Outcome, Results, TestId, TestResult};

struct Executor<'a> {
    context: &'a Context<'a>,
    plans: &'a [SuitePlan<'a>],
    /// The tests of each task.
    items: &'a [Vec<Item>],
    schedule: &'a Schedule,
    health: Health<'a>,
    /// Whether each finished fixture failed, keyed by plan and test index.
    fixtures: Mutex<HashMap<(usize, usize), bool>>,
    /// Set by `--fail-fast`. Only clean-up fixtures still run.
    is_stopping: AtomicBool,
}

pub fn run<'a>(context: &'a Context<'a>, plans: &'a [SuitePlan<'a>], timings: &Timings) {
    let (items, schedule) = &tasks::schedule(context, plans, timings);
    let health = Health::new(context, schedule);
    let (fixtures, is_stopping) = Default::default();
    let executor = Executor { context, plans, items, schedule, health, fixtures, is_stopping };
    // A health check returns an error only on cancellation, which the end of the run reports.
    if items.iter().flatten().any(|item| item.gpus > 0) {
        let _ = executor.health.check(&Vec::from_iter(0..context.node.gpu_count()));
    }
    let threads = context.jobs.min(items.len());
    let tests = items.iter().flatten().map(|item| &plans[item.plan].listing.tests[item.test]);
    let count = tests.map(|test| test.ids().len()).sum();
    context.sink.progress.while_testing(count, threads, || {
        map_on_threads((0..threads).collect(), threads, |thread| executor.work(thread));
    });
    plans.iter().for_each(SuitePlan::release);
    let _ = executor.health.check_suspects();
}

/// Stops the schedule if this thread panics, since others would wait for its slot forever.
struct StopOnPanic<'a>(&'a Schedule);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.stop();
        }
    }
}

impl Executor<'_> {
    fn work(&self, thread: usize) {
        let (mut slot, mut ended, _guard) = (None, None, StopOnPanic(self.schedule));
        loop {
            match (self.schedule.next(&mut slot, ended.take()), &slot) {
                (NextAction::Run { task, then }, Some(Slot { gpus, .. })) => {
                    let (items, then) = (&self.items[task], then.map(|task| &self.items[task][0]));
                    for (index, item) in items.iter().enumerate() {
                        let then = items.get(index + 1).or(then).map(|item| item.test);
                        if let Err(error) = self.run(item, &gpus[..item.gpus], thread, then) {
                            self.give_up(item, error);
                            break;
                        }
                    }
                    ended = Some(task);
                }
                (NextAction::Leave, Some(Slot { group, .. })) => {
                    let SuitePlan { session, listing, .. } = &self.plans[*group];
                    listing.adapter.release(session, Some(thread));
                    self.schedule.leave(slot.take().expect("just seen"));
                }
                _ => return,
            }
        }
    }

    /// Stops the suite, since an error that prevents one test's result would prevent the others.
    fn give_up(&self, item: &Item, error: Error) {
        let SuitePlan { session, listing, .. } = &self.plans[item.plan];
        let (is_first, test) = (self.schedule.stop_group(item.plan), &listing.tests[item.test]);
        session.was_given_up.store(true, Ordering::Relaxed);
        // A cancellation is reported once, for the whole run.
        if error.kind != ErrorKind::Cancelled && (is_first || cancel::reason().is_some()) {
            let gap = Gap::from(error);
            let gap = if test.covers.is_some() { gap } else { gap.prefixed(&test.id.to_string()) };
            session.transient_problem(gap);
        }
    }

    fn run(&self, item: &Item, gpus: &[usize], thread: usize, then: Option<usize>) -> Result<()> {
        let SuitePlan { session, listing, .. } = &self.plans[item.plan];
        let (test, sink, label) =
            (&listing.tests[item.test], &self.context.sink, &session.variant.label);
        let log = session.test_log(item.test, &test.id);
        let running = sink.progress.running(thread, &test.id);
        let properties = RefCell::default();
        let attempt = Attempt {
            session,
            test: item.test,
            id: &test.id,
            settings: &item.settings,
            gpus: item.settings.gpus.map(|_| gpus),
            thread,
            then,
            follows_failure: false,
            log: &log,
            properties: &properties,
        };
        let started = Some(chrono::Utc::now().timestamp_millis());
        let results = match self.results_if_not_started(item) {
            Some(results) => results,
            None => self.run_attempts(item, attempt)?,
        };
        drop(running);
        let kept_log = log.strip_prefix(&self.context.dir).ok().filter(|_| log.exists());
        let detail = Detail {
            started,
            properties: Vec::new(),
            limit: test.covers.is_none().then_some(item.settings.limit.as_secs_f64()),
            log: kept_log.map(|log| log.display().to_string()),
        };
        sink.progress.expect_more(results.len().saturating_sub(test.ids().len()));
        for (id, result) in &results {
            let properties = properties.borrow_mut().remove(id).unwrap_or_default();
            sink.result(label, id, result, Detail { properties, ..detail.clone() });
            sink.progress.finished(label, id, result, session.is_unexpected(id, result));
            if test.covers.is_some() && result.outcome.ran() {
                session.warn_if_skip_was_ignored(id);
            }
            if result.outcome.is_failure() {
                self.health.suspect(label, id, gpus);
            }
        }
        if test.is_fixture && results.iter().any(|(_, result)| result.outcome != Outcome::NotRun) {
            let has_failed = results.iter().any(|(_, result)| result.outcome.is_failure());
            self.fixtures.locked().insert((item.plan, item.test), has_failed);
        }
        let fail_fast = self.context.request.retry_policy.fail_fast;
        if fail_fast && results.iter().any(|(id, result)| session.is_unexpected(id, result)) {
            self.is_stopping.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The results of a test that must not start, because of `--fail-fast` or a fixture.
    fn results_if_not_started(&self, item: &Item) -> Option<Results> {
        let (tests, fixtures) = (&self.plans[item.plan].listing.tests, self.fixtures.locked());
        let (test, state) = (&tests[item.test], |setup: &usize| fixtures.get(&(item.plan, *setup)));
        let must_clean_up = test.cleans_up_after.iter().any(|setup| state(setup).is_some());
        if self.is_stopping.load(Ordering::Relaxed) && !must_clean_up {
            return Some(Vec::new());
        }
        if let Some(setup) = test.setups.iter().find(|setup| state(setup) == Some(&true)) {
            let text = format!("Failed test dependencies: {}", tests[*setup].id);
            let failure = Failure::new(Kind::NotStarted, "Fixture dependency failed", text);
            return Some(vec![(test.id.clone(), TestResult::new(Outcome::Failed(failure), 0.0))]);
        }
        test.setups.iter().any(|setup| state(setup).is_none()).then(Vec::new)
    }

    /// Runs a test as `--repeat` and `--retries` ask. Returns no results on an unhealthy GPU.
    fn run_attempts(&self, item: &Item, first: Attempt) -> Result<Results> {
        let SuitePlan { session, listing, .. } = &self.plans[item.plan];
        let RetryPolicy { repeat, retries, fail_fast } = self.context.request.retry_policy;
        // A fixture that starts a server could not do so twice.
        let repeat = repeat.filter(|_| !listing.tests[item.test].is_fixture);
        // A perf suite already measures many rounds, so a retry could only pass by luck.
        let retries = retries.filter(|_| session.suite.kind != Runner::Perf);
        let max_attempts = repeat.unwrap_or(1 + u32::from(retries.unwrap_or(0)));
        let (label, later_log) = (&session.variant.label, first.log.with_extension("again.log"));
        let (mut merged, mut has_failed) = (IndexMap::new(), false);
        for number in 1..=max_attempts {
            // Two logs are kept: the first failure's, and the latest.
            let log = if has_failed { &later_log } else { first.log };
            let _ = std::fs::remove_file(log);
            let follows_failure = has_failed && repeat.is_none();
            let results = listing.adapter.run(&Attempt { log, follows_failure, ..first })?;
            let failures = || results.iter().filter(|(_, result)| result.outcome.is_failure());
            if failures().next().is_some() {
                // The signal that cancels the run may have reached the test too.
                cancel::check()?;
                has_failed = true;
            }
            if !self.are_gpus_healthy(item, &first, &results)? {
                return Ok(Vec::new());
            }
            let event = |(id, result): &_| ResultEvent::new(label, id, result, Detail::default());
            let attempts: Vec<_> = failures().map(event).map(Event::Attempt).collect();
            for (id, result) in results {
                merge_attempt(merged.entry(id), result, retries.is_some());
            }
            let is_unexpected = merged.iter().any(|(id, result)| session.is_unexpected(id, result));
            let is_settled =
                if repeat.is_some() { is_unexpected && fail_fast } else { !is_unexpected };
            if number == max_attempts || is_settled {
                break;
            }
            attempts.into_iter().for_each(|attempt| self.context.sink.write(attempt));
        }
        Ok(merged.into_iter().collect())
    }

    /// Checks the attempt's GPUs if it crashed or timed out.
    fn are_gpus_healthy(&self, item: &Item, attempt: &Attempt, results: &Results) -> Result<bool> {
        let failures = || results.iter().filter(|(_, result)| result.outcome.is_failure());
        let mut errors = failures().flat_map(|(_, result)| result.outcome.failure());
        let is_crash_or_hang = |error: &Failure| matches!(error.kind, Kind::Crash | Kind::Timeout);
        let gpus = attempt.gpus.unwrap_or_default();
        if gpus.is_empty() || !errors.any(|failure| failure.parts().any(is_crash_or_hang)) {
            return Ok(true);
        }
        let SuitePlan { session, listing, .. } = &self.plans[item.plan];
        // A worker may hold the GPU's memory, or the only context that it allows.
        listing.adapter.release(session, Some(attempt.thread));
        failures().for_each(|(id, _)| self.health.suspect(&session.variant.label, id, gpus));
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
