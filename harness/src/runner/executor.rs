//! The threads that run tests. Each takes a task, runs its attempts and records the results.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;

use super::Context;
use super::attempt::Attempt;
use super::gpu_memory::{Admission, Demand, GpuMemory};
use super::health::Health;
use super::overlap::{self, Overlap};
use super::plan::SuitePlan;
use super::retries::{Attempted, Attempts};
use super::schedule::{NextAction, Schedule, Slot};
use super::tasks::{self, Item};
use super::timings::{self, Timings};
use crate::store::history::History;
use crate::supervisor::cancel;
use crate::sync::{Locked, map_on_threads};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::model::{
    Detail, Failure, Gap, Kind, Outcome, Results, TestId, TestResult, mask_id,
};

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
    overlap: Overlap,
    /// With `--side-by-side`, keeps the other tests waiting while the first one's worker starts.
    first_round: Mutex<()>,
    /// If tests share a GPU.
    gpu_memory: Option<GpuMemory>,
    /// For each plan, the bytes of a shared GPU that its tests used before.
    earlier_peaks: Vec<HashMap<TestId, u64>>,
}

pub fn run<'a>(
    context: &'a Context<'a>,
    plans: &'a [SuitePlan<'a>],
    timings: &Timings,
    history: Option<&History>,
) {
    let (items, schedule) = &tasks::schedule(context, plans, timings);
    let health = Health::new(context, schedule);
    let (fixtures, is_stopping, overlap, first_round) = Default::default();
    let shares_gpu = items.iter().flatten().any(|item| is_sharing(context, item));
    let measures_memory = shares_gpu && !context.request.order.side_by_side;
    let suites = plans.iter().map(|plan| &plan.session.identity);
    let executor = Executor {
        gpu_memory: measures_memory.then(GpuMemory::default),
        earlier_peaks: timings::gpu_memory(history.filter(|_| measures_memory), suites),
        context,
        plans,
        items,
        schedule,
        health,
        fixtures,
        is_stopping,
        overlap,
        first_round,
    };
    // A health check returns an error only on cancellation, which the end of the run reports.
    if items.iter().flatten().any(|item| item.gpus > 0) {
        let _ = executor.health.check(&Vec::from_iter(0..context.node.gpu_count()));
    }
    let threads = context.jobs.min(items.len());
    let tests = items.iter().flatten().map(|item| &plans[item.plan].listing.tests[item.test]);
    let count = tests.map(|test| test.ids().len()).sum();
    context.sink.progress.while_testing(count, threads, || {
        executor.while_measuring(|| {
            map_on_threads((0..threads).collect(), threads, |thread| executor.work(thread))
        });
    });
    plans.iter().for_each(SuitePlan::release);
    let _ = executor.health.check_suspects();
}

/// Virtual GPUs are one GPU, and a test without `gpus` sees all the real ones.
fn is_sharing(context: &Context, item: &Item) -> bool {
    let node = &context.node;
    node.gpu_count() > 0 && (item.settings.gpus.is_none() || node.is_virtual() && item.gpus > 0)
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
    fn while_measuring<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(memory) = &self.gpu_memory else { return work() };
        for (plan, peaks) in self.earlier_peaks.iter().enumerate() {
            peaks.values().for_each(|bytes| memory.learn(plan, *bytes));
        }
        memory.while_measuring(self.context.node.physical_gpus(), work)
    }

    /// Waits until the shared GPU has room for the test.
    fn admit(&self, item: &Item, thread: usize) -> Option<Admission<'_>> {
        let (memory, SuitePlan { session, listing, .. }) =
            (self.gpu_memory.as_ref()?, &self.plans[item.plan]);
        if item.settings.gpus.is_some() && item.gpus == 0 {
            return None;
        }
        let is_sharing = is_sharing(self.context, item);
        let known =
            self.earlier_peaks[item.plan].get(&mask_id(&listing.tests[item.test].id)).copied();
        let is_on_gpu =
            is_sharing && (item.gpus > 0 || self.context.node.is_virtual() || known.is_some());
        let demand = Demand { group: item.plan, known, is_sharing, is_on_gpu, is_alone: false };
        Some(memory.admit(thread, demand, || listing.adapter.release(session, Some(thread))))
    }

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
        let plan @ SuitePlan { session, listing, .. } = &self.plans[item.plan];
        let (test, sink, label) =
            (&listing.tests[item.test], &self.context.sink, &session.variant.label);
        let log = session.test_log(item.test, &test.id);
        let admission = self.admit(item, thread);
        let running = sink.progress.running(thread, &test.id);
        let (properties, worker, ranks) = Default::default();
        let first = Attempt {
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
            worker: &worker,
            ranks: &ranks,
            admission: admission.as_ref(),
        };
        let now = || Some(chrono::Utc::now().timestamp_millis());
        let (started, mut overlap) = (now(), self.overlap.start());
        let Attempted { results, tries, worker, needed_fresh_worker } = match self
            .results_if_not_started(item)
        {
            Some(results) => results.into(),
            None => {
                self.attempt(item, Attempts { plan, health: &self.health, first }, &mut overlap)?
            }
        };
        // A suite that runs whole may run its own tests in parallel.
        let concurrent = Some(overlap.was_concurrent()).filter(|is| *is || test.covers.is_none());
        let gpu_memory =
            admission.as_ref().and_then(Admission::peak).filter(|_| test.covers.is_none());
        drop((running, overlap));
        let has_run = results.values().any(|result| result.outcome.ran());
        admission.into_iter().for_each(|admission| admission.end(has_run));
        let kept_log = log.strip_prefix(&self.context.dir).ok().filter(|_| log.exists());
        let detail = Detail {
            started,
            ended: now(),
            concurrent,
            worker: worker.map(|worker| worker.id),
            fresh_worker: needed_fresh_worker,
            gpu_memory: gpu_memory.filter(|_| has_run),
            limit: test.covers.is_none().then_some(item.settings.limit.as_secs_f64()),
            log: kept_log.map(|log| log.display().to_string()),
            ..Detail::default()
        };
        sink.progress.expect_more(results.len().saturating_sub(test.ids().len()));
        for (id, result) in &results {
            let properties = properties.borrow_mut().remove(id).unwrap_or_default();
            let tries = tries.get(id).copied();
            let ranks = ranks
                .get()
                .filter(|_| id == &test.id && result.outcome.failure().is_some())
                .cloned()
                .map(Box::new);
            sink.result(label, id, result, Detail { properties, tries, ranks, ..detail.clone() });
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

    /// With `--side-by-side`, the first test runs again and again while the others run.
    fn attempt(
        &self,
        item: &Item,
        attempts: Attempts,
        running: &mut overlap::Running,
    ) -> Result<Attempted> {
        if !self.context.request.order.side_by_side {
            return attempts.run();
        }
        let is_fixture = |item: &&Item| self.plans[item.plan].listing.tests[item.test].is_fixture;
        let first = self.items.iter().flatten().find(|item| !is_fixture(item));
        let mut first_round = Some(self.first_round.locked());
        if !first.is_some_and(|first| std::ptr::eq(first, item)) {
            drop(first_round);
            return attempts.run();
        }
        let goes_on = |done, so_far: &Attempted| {
            first_round.take();
            (running.was_concurrent() || done == 1) && !so_far.has_failed()
        };
        Ok(attempts.repeat(goes_on)?.unwrap_or_default())
    }
}
