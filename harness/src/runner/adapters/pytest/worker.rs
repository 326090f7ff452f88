//! A worker: a pytest process that runs test after test, and must then exit cleanly.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::events::{Collection, Event, Request};
use super::outcome::OutcomeBuilder;
use super::process::{EXIT_TIMEOUT, PytestProcess, Step, record_stray_event};
use crate::runner::adapters::unexplained;
use crate::runner::attempt::{Attempt, left_behind};
use crate::runner::session::Session;
use crate::supervisor::{ExitOutcome, ProcessStart, cancel};
use harness_triage::error::Result;
use harness_triage::model::{Kind, Outcome, TestId, TestResult};

/// The least time that a worker gets to end.
const MIN_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long before the time limit a launcher's ranks dump their stacks.
const STACKS_AHEAD: Duration = Duration::from_millis(300);
const NO_TESTS: i32 = 5;

/// The number of workers that this process has started.
static STARTED: AtomicU32 = AtomicU32::new(0);

pub struct Worker {
    pytest: PytestProcess,
    pub id: u32,
    pub gpus: Option<Vec<usize>>,
    /// The number of requests sent so far.
    pub requests: u64,
    has_failed: bool,
    /// When each test began, and its id unless it may leave processes or has already failed.
    test_starts: Vec<(ProcessStart, Option<TestId>)>,
}

pub struct Response {
    /// An error if the worker ended before it came to the test.
    pub result: Result<TestResult>,
    pub stops: bool,
    pub warnings: u64,
    /// Whether the test failed and left processes, which may hold its GPUs.
    pub has_leaked: bool,
    /// Whether the test failed, and the tests so far have left files, sockets or processes open.
    pub holds_resources: bool,
}

impl Worker {
    /// Returns once the worker has collected its tests. It reports them only if `lists` is set.
    pub fn start(
        session: &Session,
        gpus: Option<&[usize]>,
        lists: bool,
    ) -> Result<(Self, Collection)> {
        let outside = (!session.settings(None).may_leave_processes).then(TestId::outside_tests);
        let test_starts = vec![(ProcessStart::now(), outside)];
        let mut pytest = PytestProcess::start(session, gpus, lists)?;
        let collection = pytest.collect(session, |event| record_stray_event(session, event))?;
        let gpus = gpus.map(<[usize]>::to_vec);
        let id = STARTED.fetch_add(1, Ordering::Relaxed) + 1;
        Ok((Self { pytest, id, gpus, requests: 0, has_failed: false, test_starts }, collection))
    }

    pub fn is_alive(&self) -> bool {
        self.pytest.is_alive()
    }

    /// The worker is idle before and after, so all that it prints in between is the test's output.
    pub fn run(&mut self, attempt: &Attempt, request: Request) -> Result<Response> {
        self.pytest.process.drain();
        self.pytest.process.next_test();
        attempt.track(&self.pytest.process);
        let own_log = std::mem::replace(&mut self.pytest.process.log, attempt.new_log());
        let own_checks = std::mem::replace(&mut self.pytest.process.watcher, attempt.log_checks());
        let response = self.request_test(attempt, request);
        (self.pytest.process.log, self.pytest.process.watcher) = (own_log, own_checks);
        response
    }

    fn request_test(&mut self, attempt: &Attempt, request: Request) -> Result<Response> {
        let (limit, since) = (attempt.settings.limit, ProcessStart::now());
        let stacks_after =
            self.pytest.has_ranks().then(|| (limit - STACKS_AHEAD.min(limit / 4)).as_secs_f64());
        self.pytest.send(&Request { stacks_after, ..request })?;
        self.requests += 1;
        let (mut builder, mut started, mut outcome_without_result) =
            (OutcomeBuilder::new(self.requests), Instant::now(), None);
        while outcome_without_result.is_none() && builder.finished() < self.pytest.rank_count() {
            match self.pytest.next(started + limit)? {
                Step::Event(_, Event::Missing { node_id }) => {
                    let advice = "tests need the same ids in each collection";
                    bail!(Runner, "a worker did not collect {node_id}; {advice}");
                }
                Step::Event(rank, event) => {
                    // A retry by pytest-rerunfailures restarts the time limit.
                    if matches!(event, Event::Started { request } if request == self.requests) {
                        started = Instant::now();
                    }
                    if let Some(other) = builder.add(rank, event) {
                        record_stray_event(attempt.session, other);
                    }
                }
                Step::Exited(exit) if builder.has_begun() => {
                    self.pytest.recover_output();
                    outcome_without_result = Some(self.outcome_without_result(attempt, &exit))
                }
                Step::Exited(exit) => {
                    cancel::check()?;
                    let what = format!("pytest {exit} between two tests");
                    let result = Err(self.pytest.process.explain(&what));
                    let (stops, warnings, has_leaked, holds_resources) = Default::default();
                    return Ok(Response { result, stops, warnings, has_leaked, holds_resources });
                }
            }
        }
        // An exit just after the test is handled when the worker is next used.
        self.pytest.exit.take_if(|_| outcome_without_result.is_none());
        let process = &mut self.pytest.process;
        process.drain();
        if !builder.tracebacks.is_empty() {
            process.log.note(&format!("pytest reports:{}", builder.tracebacks));
        }
        let (seconds, stops) = (started.elapsed().min(limit).as_secs_f64(), builder.stops);
        let (warnings, by_rank) = (builder.warnings, std::mem::take(&mut builder.properties));
        let holds_files = builder.holds_files;
        let properties: IndexSet<_> = by_rank.into_values().flatten().collect();
        attempt.properties.borrow_mut().insert(attempt.id.clone(), Vec::from_iter(properties));
        let mut outcome = builder.outcome(outcome_without_result, &self.pytest.ranks);
        if let Outcome::Failed(failure) = &mut outcome {
            harness_triage::signature::add_output(failure, || process.log.tail());
        }
        attempt.explain(process, &mut outcome);
        let has_failed = outcome.is_failure();
        self.has_failed |= has_failed;
        let must_clean_up = !has_failed && !attempt.settings.may_leave_processes;
        self.test_starts.push((since, must_clean_up.then(|| attempt.id.clone())));
        let result =
            process.watcher.apply(TestResult { outcome, seconds, output_bytes: process.log.bytes });
        let has_leaked = has_failed && process.has_children_since(since);
        let holds_resources =
            has_failed && (holds_files || process.has_children_since(self.test_starts[1].0));
        Ok(Response { result: Ok(result), stops, warnings, has_leaked, holds_resources })
    }

    fn outcome_without_result(&self, attempt: &Attempt, exit: &ExitOutcome) -> Outcome {
        let mut outcome = attempt.outcome_without_result(exit, &self.pytest.process);
        // pytest-timeout's thread method ends the whole process.
        if let Outcome::Failed(failure) = &mut outcome
            && failure.text.contains("+++ Timeout +++")
        {
            Arc::make_mut(failure).kind = Kind::Timeout;
        }
        outcome
    }

    /// Lets the worker tear down its fixtures and exit, which it must do with code 0.
    pub fn close(mut self, session: &Session) {
        if self.is_alive() && cancel::reason().is_none() {
            let closed = self.shut_down(session);
            // Cancelling the run interrupts the teardown, which is not the worker's fault.
            session.record_problem(if cancel::reason().is_some() { Ok(()) } else { closed });
        }
        self.pytest.process.end();
        let checked = self.pytest.process.watcher.apply(TestResult::new(Outcome::Passed, 0.0));
        if checked.outcome.is_failure() {
            session.record(&TestId::outside_tests(), &checked);
        }
    }

    /// Leftovers are known only after the exit, since a fixture's teardown may end a process.
    fn blame_leftovers(&self, session: &Session) {
        let mut blamed = foldhash::HashSet::default();
        for leftover in &self.pytest.process.leftovers {
            let during = self.test_starts.iter().rev().find(|(start, _)| *start < leftover.started);
            if let Some((_, Some(id))) = during
                && blamed.insert(id)
            {
                session.record(id, &left_behind(leftover));
            }
        }
    }

    fn shut_down(&mut self, session: &Session) -> Result<()> {
        self.pytest.send(&Request::default())?;
        let (mut deadline, mut ended) =
            (Instant::now() + session.settings(None).limit.max(MIN_SHUTDOWN_TIMEOUT), 0);
        loop {
            match self.pytest.next(deadline)? {
                Step::Event(_, Event::Ended) => {
                    ended += 1;
                    // Python now waits for the threads and children that a failed test left.
                    if self.has_failed && ended == self.pytest.rank_count() {
                        deadline = deadline.min(Instant::now() + EXIT_TIMEOUT);
                    }
                }
                Step::Event(_, Event::Missing { node_id }) => {
                    bail!(Runner, "a rank did not collect {node_id}")
                }
                Step::Event(_, event) => record_stray_event(session, event),
                Step::Exited(exit) => {
                    let is_clean =
                        exit.code() == Some(0) || exit == ExitOutcome::TimedOut && self.has_failed;
                    self.blame_leftovers(session);
                    if exit.code() == Some(NO_TESTS) {
                        bail!(Runner, "pytest collected no test, and {exit}");
                    }
                    return match is_clean && ended == self.pytest.rank_count() {
                        true => Ok(()),
                        false => Err(unexplained(&self.pytest.process, &exit)),
                    };
                }
            }
        }
    }
}
