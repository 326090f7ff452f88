//! A pytest that runs test after test, and must then end well.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::events::{Collection, Event, Order};
use super::link::{Link, Step, TO_EXIT, record_aside};
use super::tally::Tally;
use crate::runner::adapters::unexplained;
use crate::runner::attempt::{Attempt, left_behind};
use crate::runner::session::Session;
use crate::supervisor::{ExitOutcome, ProcessStart, cancel};
use harness_triage::error::Result;
use harness_triage::model::{Kind, Outcome, TestId, TestResult};

/// The least time that a worker gets to end.
const TO_END: Duration = Duration::from_secs(10);
/// How long before the limit a launcher's ranks give their stacks.
const STACKS_AHEAD: Duration = Duration::from_millis(300);
const NO_TESTS: i32 = 5;

pub struct Worker {
    link: Link,
    pub gpus: Option<Vec<usize>>,
    /// The orders sent so far.
    pub orders: u64,
    /// Whether a test has failed in it.
    has_failed: bool,
    /// When each test began, and the test unless it may leave processes or has failed anyway.
    begun: Vec<(ProcessStart, Option<TestId>)>,
}

/// What came of an order.
pub struct Ran {
    /// An error if the worker ended before it came to the test.
    pub result: Result<TestResult>,
    pub stops: bool,
    pub warnings: u64,
    /// Whether the test failed and left processes, which may hold its GPUs.
    pub is_littered: bool,
}

impl Worker {
    /// Gives a worker that has collected its tests. They are listed only if it `lists`.
    pub fn start(
        session: &Session,
        gpus: Option<&[usize]>,
        lists: bool,
    ) -> Result<(Self, Collection)> {
        let outside = (!session.settings(None).may_leave_processes).then(TestId::outside_tests);
        let begun = vec![(ProcessStart::now(), outside)];
        let mut link = Link::start(session, gpus, lists)?;
        let collection = link.collect(session, |event| record_aside(session, event))?;
        let gpus = gpus.map(<[usize]>::to_vec);
        Ok((Self { link, gpus, orders: 0, has_failed: false, begun }, collection))
    }

    pub fn is_alive(&self) -> bool {
        self.link.is_alive()
    }

    /// The worker is idle before and after, so what it prints between is the test's.
    pub fn run(&mut self, attempt: &Attempt, node: &str, then: Option<&str>) -> Result<Ran> {
        self.link.process.drain();
        if let Some(dir) = &self.link.process.status_dir {
            dir.clear();
        }
        let own_log = std::mem::replace(&mut self.link.process.log, attempt.new_log());
        let own_checks = std::mem::replace(&mut self.link.process.watcher, attempt.log_checks());
        let ran = self.follow(attempt, node, then);
        (self.link.process.log, self.link.process.watcher) = (own_log, own_checks);
        ran
    }

    fn follow(&mut self, attempt: &Attempt, node: &str, then: Option<&str>) -> Result<Ran> {
        let (limit, since) = (attempt.settings.limit, ProcessStart::now());
        let stacks_after =
            self.link.has_ranks().then(|| (limit - STACKS_AHEAD.min(limit / 4)).as_secs_f64());
        self.link.send(&Order { node: Some(node), then, stacks_after })?;
        self.orders += 1;
        let (mut tally, mut started, mut cut_off) = (Tally::new(self.orders), Instant::now(), None);
        while cut_off.is_none() && tally.finished() < self.link.rank_count() {
            match self.link.next(started + limit)? {
                Step::Event(_, Event::Missing { node }) => {
                    let advice = "tests need the same ids in each collection";
                    bail!(Runner, "a worker did not collect {node}; {advice}");
                }
                Step::Event(rank, event) => {
                    // A retry by pytest-rerunfailures restarts the time limit.
                    if matches!(event, Event::Started { order } if order == self.orders) {
                        started = Instant::now();
                    }
                    if let Some(other) = tally.note(rank, event) {
                        record_aside(attempt.session, other);
                    }
                }
                Step::Over(ending) if tally.has_begun() => {
                    self.link.rescue_output();
                    cut_off = Some(self.cut_off(attempt, &ending))
                }
                Step::Over(ending) => {
                    cancel::check()?;
                    let what = format!("pytest {ending} between two tests");
                    let result = Err(self.link.process.explain(&what));
                    return Ok(Ran { result, stops: false, warnings: 0, is_littered: false });
                }
            }
        }
        // If it has ended just after the test, that is judged when it is next used.
        self.link.ending.take_if(|_| cut_off.is_none());
        let process = &mut self.link.process;
        process.drain();
        if !tally.tracebacks.is_empty() {
            process.log.note(&format!("pytest reports:{}", tally.tracebacks));
        }
        let (seconds, stops) = (started.elapsed().min(limit).as_secs_f64(), tally.stops);
        let (warnings, by_rank) = (tally.warnings, std::mem::take(&mut tally.properties));
        let properties: IndexSet<_> = by_rank.into_values().flatten().collect();
        attempt.properties.borrow_mut().insert(attempt.id.clone(), Vec::from_iter(properties));
        let mut outcome = tally.outcome(cut_off, &self.link.ranks);
        if let Outcome::Failed(failure) = &mut outcome {
            harness_triage::signature::add_output(failure, || process.log.tail());
        }
        let has_failed = outcome.is_failure();
        self.has_failed |= has_failed;
        let is_answerable = !has_failed && !attempt.settings.may_leave_processes;
        self.begun.push((since, is_answerable.then(|| attempt.id.clone())));
        let result =
            process.watcher.apply(TestResult { outcome, seconds, output_bytes: process.log.bytes });
        let is_littered = has_failed && process.has_children_since(since);
        Ok(Ran { result: Ok(result), stops, warnings, is_littered })
    }

    fn cut_off(&self, attempt: &Attempt, ending: &ExitOutcome) -> Outcome {
        let mut outcome = attempt.cut_off(ending, &self.link.process);
        // pytest-timeout's thread method ends the whole process.
        if let Outcome::Failed(failure) = &mut outcome
            && failure.text.contains("+++ Timeout +++")
        {
            Arc::make_mut(failure).kind = Kind::Timeout;
        }
        outcome
    }

    /// Lets it tear down its fixtures and exit, which it must do with 0.
    pub fn close(mut self, session: &Session) {
        if self.is_alive() && cancel::reason().is_none() {
            let closed = self.wind_down(session);
            // Cancelling the run interrupts the teardown, which is not the worker's fault.
            session.check_proof(if cancel::reason().is_some() { Ok(()) } else { closed });
        }
        self.link.process.end();
        let checked = self.link.process.watcher.apply(TestResult::new(Outcome::Passed, 0.0));
        if checked.outcome.is_failure() {
            session.record(&TestId::outside_tests(), &checked);
        }
    }

    /// Only now is it known what no fixture's teardown ends.
    fn blame_leftovers(&self, session: &Session) {
        let mut blamed = foldhash::HashSet::default();
        for leftover in &self.link.process.leftovers {
            let during = self.begun.iter().rev().find(|(begun, _)| *begun < leftover.started);
            if let Some((_, Some(id))) = during
                && blamed.insert(id)
            {
                session.record(id, &left_behind(leftover));
            }
        }
    }

    fn wind_down(&mut self, session: &Session) -> Result<()> {
        self.link.send(&Order::default())?;
        let (mut deadline, mut ended) =
            (Instant::now() + session.settings(None).limit.max(TO_END), 0);
        loop {
            match self.link.next(deadline)? {
                Step::Event(_, Event::Ended) => {
                    ended += 1;
                    // Python now waits for the threads and children that a failed test left.
                    if self.has_failed && ended == self.link.rank_count() {
                        deadline = deadline.min(Instant::now() + TO_EXIT);
                    }
                }
                Step::Event(_, Event::Missing { node }) => {
                    bail!(Runner, "a rank did not collect {node}")
                }
                Step::Event(_, event) => record_aside(session, event),
                Step::Over(ending) => {
                    let is_clean = ending.code() == Some(0)
                        || ending == ExitOutcome::TimedOut && self.has_failed;
                    self.blame_leftovers(session);
                    if ending.code() == Some(NO_TESTS) {
                        bail!(Runner, "pytest collected no test, and {ending}");
                    }
                    return match is_clean && ended == self.link.rank_count() {
                        true => Ok(()),
                        false => Err(unexplained(&self.link.process, &ending)),
                    };
                }
            }
        }
    }
}
