//! The threads that run tests: each takes a task, tries it as often as asked, and records it.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use indexmap::IndexMap;
use indexmap::map::Entry;

use super::Context;
use super::attempt::Attempt;
use super::health::Health;
use super::plan::SuitePlan;
use super::schedule::{NextAction, Schedule, Slot};
use super::tasks::{self, Job};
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
    parts: &'a [SuitePlan<'a>],
    /// By task.
    jobs: &'a [Vec<Job>],
    schedule: &'a Schedule,
    health: Health<'a>,
    /// By part and test, whether each fixture that has run failed.
    fixtures: Mutex<HashMap<(usize, usize), bool>>,
    /// By `--fail-fast`. Only clean-ups still run.
    is_winding_down: AtomicBool,
}

pub fn run<'a>(context: &'a Context<'a>, parts: &'a [SuitePlan<'a>], timings: &Timings) {
    let (jobs, schedule) = tasks::schedule(context, parts, timings);
    let health = Health::new(context, &schedule);
    let executor = Executor {
        context,
        parts,
        jobs: &jobs,
        schedule: &schedule,
        health,
        fixtures: Mutex::default(),
        is_winding_down: AtomicBool::new(false),
    };
    // A check fails only when the run is cancelled, and the run's end says so.
    if jobs.iter().flatten().any(|job| job.gpus > 0) {
        let _ = executor.health.check(&Vec::from_iter(0..context.node.gpu_count()));
    }
    let threads = context.jobs.min(jobs.len());
    let count =
        jobs.iter().flatten().map(|job| parts[job.part].listing.tests[job.test].ids().len()).sum();
    context.sink.progress.start_tests(count, threads);
    map_on_threads((0..threads).collect(), threads, |thread| executor.work(thread));
    parts.iter().for_each(|part| part.listing.adapter.release(&part.session, None));
    let _ = executor.health.check_suspects();
}

/// Wakes the other threads if this one panics, since its seat is then never given up.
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
                    let (jobs, then) = (&self.jobs[task], then.map(|task| &self.jobs[task][0]));
                    for (place, job) in jobs.iter().enumerate() {
                        let then = jobs.get(place + 1).or(then).map(|job| job.test);
                        if let Err(error) = self.run(job, &gpus[..job.gpus], thread, then) {
                            self.give_up(job, error);
                            break;
                        }
                    }
                    ended = Some(task);
                }
                (NextAction::Leave, Some(Slot { group, .. })) => {
                    let SuitePlan { session, listing, .. } = &self.parts[*group];
                    listing.adapter.release(session, Some(thread));
                    self.schedule.leave(slot.take().expect("just seen"));
                }
                _ => return,
            }
        }
    }

    /// What kept one test from giving a result would keep the suite's others too.
    fn give_up(&self, job: &Job, error: Error) {
        let SuitePlan { session, listing, .. } = &self.parts[job.part];
        let (is_first, test) = (self.schedule.stop_group(job.part), &listing.tests[job.test]);
        session.was_given_up.store(true, Ordering::Relaxed);
        // A cancellation is told once, for the whole run.
        if error.kind != ErrorKind::Cancelled && (is_first || cancel::reason().is_some()) {
            let gap = Gap::from(error);
            let gap = if test.covers.is_some() { gap } else { gap.prefixed(&test.id.to_string()) };
            self.context.sink.transient_problem(Some(&session.variant.label), gap);
        }
    }

    fn run(&self, job: &Job, gpus: &[usize], thread: usize, then: Option<usize>) -> Result<()> {
        let SuitePlan { session, listing, .. } = &self.parts[job.part];
        let (test, sink, label) =
            (&listing.tests[job.test], &self.context.sink, &session.variant.label);
        let log = session.test_log(job.test, &test.id);
        sink.progress.running(&test.id);
        let properties = RefCell::default();
        let attempt = Attempt {
            session,
            test: job.test,
            id: &test.id,
            settings: &job.settings,
            gpus: job.settings.gpus.map(|_| gpus),
            thread,
            then,
            follows_failure: false,
            log: &log,
            properties: &properties,
        };
        let started = Some(chrono::Utc::now().timestamp_millis());
        let results = match self.instead_of_running(job) {
            Some(results) => results,
            None => self.try_out(job, attempt)?,
        };
        let detail = Detail {
            started,
            properties: Vec::new(),
            limit: test.covers.is_none().then_some(job.settings.limit.as_secs_f64()),
            log: log
                .strip_prefix(&self.context.dir)
                .ok()
                .filter(|_| log.exists())
                .map(|log| log.display().to_string()),
        };
        sink.progress.expect_more(results.len().saturating_sub(test.ids().len()));
        for (id, result) in &results {
            let properties = properties.borrow_mut().remove(id).unwrap_or_default();
            sink.result(label, id, result, Detail { properties, ..detail.clone() });
            sink.progress.finished(label, id, result);
            if result.outcome.is_failure() {
                self.health.suspect(label, id, gpus);
            }
        }
        if test.is_fixture && results.iter().any(|(_, result)| result.outcome != Outcome::NotRun) {
            let has_failed = results.iter().any(|(_, result)| result.outcome.is_failure());
            self.fixtures.locked().insert((job.part, job.test), has_failed);
        }
        if self.context.request.tries.fail_fast
            && self.any_unexpected(job, results.iter().map(|(id, result)| (id, result)))
        {
            self.is_winding_down.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The results of a test that is not to start.
    fn instead_of_running(&self, job: &Job) -> Option<Results> {
        let (tests, fixtures) = (&self.parts[job.part].listing.tests, self.fixtures.locked());
        let (test, state) = (&tests[job.test], |setup: &usize| fixtures.get(&(job.part, *setup)));
        if self.is_winding_down.load(Ordering::Relaxed)
            && test.undoes.iter().all(|setup| state(setup).is_none())
        {
            return Some(Vec::new());
        }
        if let Some(setup) = test.setups.iter().find(|setup| state(setup) == Some(&true)) {
            let text = format!("Failed test dependencies: {}", tests[*setup].id);
            let failure = Failure::new(Kind::NotStarted, "Fixture dependency failed", text);
            return Some(vec![(test.id.clone(), TestResult::new(Outcome::Failed(failure), 0.0))]);
        }
        test.setups.iter().any(|setup| state(setup).is_none()).then(Vec::new)
    }

    fn any_unexpected<'r>(
        &self,
        job: &Job,
        mut results: impl Iterator<Item = (&'r TestId, &'r TestResult)>,
    ) -> bool {
        let suite = &self.parts[job.part].session.identity;
        results.any(|(id, result)| self.context.expectations.is_unexpected(suite, id, result))
    }

    /// Runs a test as often as `--repeat` and `--retries` ask. On an unhealthy GPU it has no results.
    fn try_out(&self, job: &Job, first: Attempt) -> Result<Results> {
        let SuitePlan { session, listing, .. } = &self.parts[job.part];
        let RetryPolicy { repeat, retries, fail_fast } = self.context.request.tries;
        // A fixture that starts a server could not do so twice.
        let repeat = repeat.filter(|_| !listing.tests[job.test].is_fixture);
        // A regression is measured many times already, and a retry would only invite luck.
        let retries = retries.filter(|_| session.suite.kind != Runner::Perf);
        let most = repeat.unwrap_or(1 + u32::from(retries.unwrap_or(0)));
        let later_log = first.log.with_extension("again.log");
        let (mut so_far, mut has_failed) = (IndexMap::new(), false);
        for number in 1..=most {
            // Two logs are kept: the first failure's, and the latest.
            let log = if has_failed { &later_log } else { first.log };
            let _ = std::fs::remove_file(log);
            let results = listing.adapter.run(&Attempt {
                log,
                follows_failure: has_failed && repeat.is_none(),
                ..first
            })?;
            let failures = || results.iter().filter(|(_, result)| result.outcome.is_failure());
            if failures().next().is_some() {
                // The signal that cancels the run may have reached the test too.
                cancel::check()?;
                has_failed = true;
            }
            if !self.are_gpus_well(job, &first, &results)? {
                return Ok(Vec::new());
            }
            let attempts: Vec<_> = failures()
                .map(|(id, result)| {
                    ResultEvent::new(&session.variant.label, id, result, Detail::default())
                })
                .collect();
            results
                .into_iter()
                .for_each(|(id, result)| fold(so_far.entry(id), result, retries.is_some()));
            let is_unexpected = self.any_unexpected(job, so_far.iter());
            if number == most
                || if repeat.is_some() { is_unexpected && fail_fast } else { !is_unexpected }
            {
                break;
            }
            attempts
                .into_iter()
                .for_each(|attempt| self.context.sink.write(Event::Attempt(attempt)));
        }
        Ok(so_far.into_iter().collect())
    }

    /// Checks them after a crash or a hang.
    fn are_gpus_well(&self, job: &Job, attempt: &Attempt, results: &Results) -> Result<bool> {
        let failures = || {
            results.iter().filter_map(|(id, result)| {
                Some((id, result.outcome.failure().filter(|_| result.outcome.is_failure())?))
            })
        };
        let is_violent = |part: &Failure| matches!(part.kind, Kind::Crash | Kind::Timeout);
        let gpus = attempt.gpus.unwrap_or_default();
        if gpus.is_empty() || !failures().any(|(_, failure)| failure.parts().any(is_violent)) {
            return Ok(true);
        }
        let SuitePlan { session, listing, .. } = &self.parts[job.part];
        // A worker may hold the GPU's memory, or the only context that it allows.
        listing.adapter.release(session, Some(attempt.thread));
        failures().for_each(|(id, _)| self.health.suspect(&session.variant.label, id, gpus));
        self.health.check(gpus)
    }
}

/// Only failing and then passing on a retry is flaky. Otherwise the worse outcome stands.
fn fold(so_far: Entry<TestId, TestResult>, later: TestResult, is_retry: bool) {
    match so_far {
        Entry::Vacant(place) => drop(place.insert(later)),
        Entry::Occupied(mut place) => match (&place.get().outcome, &later.outcome) {
            (Outcome::Failed(failure), Outcome::Passed | Outcome::Flaky(_)) if is_retry => {
                place.insert(TestResult { outcome: Outcome::Flaky(failure.clone()), ..later });
            }
            _ => place.get_mut().absorb_round(later),
        },
    }
}
