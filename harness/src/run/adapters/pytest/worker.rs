//! One pytest process, or a launcher's ranks in step, which runs test after test.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::events::{Collected, Event, Order, Progress, test_id};
use super::ranks::Rank;
use crate::error::{Error, Result};
use crate::model::{Facts, Kind, Outcome, TestId, TestResult};
use crate::process::{Ending, Log, Moment, Process, halt};
use crate::run::adapters::unexplained;
use crate::run::attempt::{Attempt, SETTLING, left_behind};
use crate::run::log_checks::LogChecks;
use crate::run::session::Session;

/// How often files are looked at.
const PACE: Duration = Duration::from_millis(5);
/// The least time that a worker gets to end.
const TO_END: Duration = Duration::from_secs(10);
/// How long before the limit a launcher's ranks give their stacks.
const STACKS_AHEAD: Duration = Duration::from_millis(300);
/// For what should exit by itself: Python after pytest has ended, or a launcher that lost a rank.
const TO_EXIT: Duration = Duration::from_secs(2);
const NO_TESTS: i32 = 5;
const LONGEST_TRACEBACKS: usize = 256 << 10;

pub struct Worker {
    process: Process<LogChecks>,
    channel: Channel,
    /// By their place in the channel.
    ranks: BTreeMap<usize, Rank>,
    /// Once they are told to end, a rank may be gone.
    is_closing: bool,
    pub gpus: Option<Vec<usize>>,
    /// The orders sent so far.
    pub orders: u64,
    ending: Option<Ending>,
    /// Whether a test has failed in it.
    has_failed: bool,
    /// When each test began, and the test unless it may leave processes or has failed anyway.
    begun: Vec<(Moment, Option<TestId>)>,
}

#[derive(Default)]
pub struct Collection {
    pub tests: Vec<Collected>,
    pub deselected: Vec<TestId>,
    pub facts: Facts,
    pub reports_on_session: bool,
}

enum Step {
    Event(usize, Event),
    Over(Ending),
}

/// What came of an order.
pub struct Ran {
    /// An error if the worker ended before it came to the test.
    pub result: Result<TestResult>,
    pub stops: bool,
    /// Whether the test failed and left processes, which may hold its GPUs.
    pub is_littered: bool,
}

fn broken(error: std::io::Error) -> Error {
    Error(format!("talking to pytest: {error}"))
}

impl Worker {
    /// Gives a worker that has collected its tests. They are listed only if it `lists`.
    pub fn start(
        session: &Session,
        gpus: Option<&[usize]>,
        lists: bool,
    ) -> Result<(Self, Collection)> {
        static NUMBER: AtomicUsize = AtomicUsize::new(1);
        let channel = match session.suite.launcher.is_empty() {
            true => Channel::socket(),
            false => Channel::files(session.context.scratch.new_folder()?),
        };
        let (channel, mut runner) = (channel.map_err(broken)?, session.runner()?);
        // pytest's own capture has no cap, and is lost in a hang.
        runner.args(["-p", "harness_pytest", "--capture=no", "--continue-on-collection-errors"]);
        runner.env("HARNESS_PYTEST_CHANNEL", channel.address()).env("PYTHONUNBUFFERED", "1");
        runner.env("HARNESS_PYTEST_LISTS", if lists { "1" } else { "" });
        let log =
            Log::new(session.log(&format!("worker-{}", NUMBER.fetch_add(1, Ordering::Relaxed))));
        let checks = LogChecks::outside_tests(&session.settings(None).log);
        let outside = (!session.settings(None).may_leave_processes).then(TestId::outside_tests);
        let begun = vec![(Moment::now(), outside)];
        let mut process = Process::start(&session.for_test(runner, gpus)?, log, checks)?;
        process.settling = SETTLING;
        let gpus = gpus.map(<[usize]>::to_vec);
        let mut worker = Self {
            process,
            channel,
            ranks: BTreeMap::new(),
            is_closing: false,
            gpus,
            orders: 0,
            ending: None,
            has_failed: false,
            begun,
        };
        let collection = worker.collect(session)?;
        Ok((worker, collection))
    }

    fn collect(&mut self, session: &Session) -> Result<Collection> {
        let (deadline, mut collection) =
            (Instant::now() + session.suite.startup_timeout.0, Collection::default());
        let (mut world, started) = ((!self.has_ranks()).then_some(1), Instant::now());
        while self.ranks.len() < self.channel.ranks().max(world.unwrap_or(1))
            || world.is_none() && self.has_stragglers(started.elapsed())?
        {
            match self.next(deadline)? {
                Step::Event(0, Event::Deselected { nodes }) => {
                    collection.deselected.extend(nodes.iter().map(|node| test_id(node)))
                }
                Step::Event(place, Event::Collected { tests, facts, rank, reports_on_session }) => {
                    world = world.or(rank.world_size());
                    self.ranks.insert(place, rank);
                    if place == 0 {
                        collection = Collection { tests, facts, reports_on_session, ..collection };
                    }
                }
                Step::Event(_, event) => record_aside(session, event),
                Step::Over(ending) => {
                    return Err(self
                        .process
                        .explain(&format!("pytest {ending} before it had collected its tests")));
                }
            }
        }
        Ok(collection)
    }

    /// For a launcher that does not say how many ranks it starts.
    fn has_stragglers(&mut self, patience: Duration) -> Result<bool> {
        let until = Instant::now() + patience.min(TO_END);
        while Instant::now() < until && self.ranks.len() == self.channel.ranks() && self.is_alive()
        {
            self.ending = self.process.poll(Instant::now() + PACE, None)?;
            self.channel.fill().map_err(broken)?;
        }
        Ok(self.ranks.len() < self.channel.ranks())
    }

    /// At the deadline the worker is ended, and that is its ending.
    fn next(&mut self, deadline: Instant) -> Result<Step> {
        let (mut was_due, mut lost) = (false, None::<(Instant, String)>);
        loop {
            if let Some((rank, event)) = self.channel.take().map_err(broken)? {
                return Ok(Step::Event(rank, event));
            } else if let Some(ending) = self.ending.clone() {
                self.process.end();
                return Ok(Step::Over(ending));
            } else if let Some((_, name)) =
                lost.take_if(|(since, _)| was_due || since.elapsed() > TO_EXIT)
            {
                // The launcher has had its time to say why.
                self.ending = Some(Ending::Lost(name));
                continue;
            } else if was_due {
                return Ok(Step::Over(self.ending.insert(self.process.time_out()).clone()));
            }
            if self.has_ranks() && !self.is_closing && lost.is_none() {
                lost = self
                    .ranks
                    .values()
                    .find(|rank| rank.is_gone())
                    .map(|rank| (Instant::now(), rank.name.clone()));
            }
            let (now, bell) = (Instant::now(), self.channel.bell());
            was_due = now >= deadline;
            self.ending = self
                .process
                .poll(if bell.is_some() { deadline } else { deadline.min(now + PACE) }, bell)?;
            self.channel.fill().map_err(broken)?;
        }
    }

    fn has_ranks(&self) -> bool {
        self.channel.bell().is_none()
    }

    pub fn is_alive(&self) -> bool {
        self.ending.is_none()
    }

    /// The worker is idle before and after, so what it prints between is the test's.
    pub fn run(&mut self, attempt: &Attempt, node: &str, then: Option<&str>) -> Result<Ran> {
        self.process.drain();
        let own_log = std::mem::replace(&mut self.process.log, attempt.new_log());
        let own_checks = std::mem::replace(&mut self.process.watcher, attempt.log_checks());
        let ran = self.follow(attempt, node, then);
        (self.process.log, self.process.watcher) = (own_log, own_checks);
        ran
    }

    fn follow(&mut self, attempt: &Attempt, node: &str, then: Option<&str>) -> Result<Ran> {
        let (limit, since) = (attempt.settings.limit, Moment::now());
        let stacks_after =
            self.has_ranks().then(|| (limit - STACKS_AHEAD.min(limit / 4)).as_secs_f64());
        self.channel.send(&Order { node: Some(node), then, stacks_after }).map_err(broken)?;
        self.orders += 1;
        let mut ranks: BTreeMap<usize, Progress> = BTreeMap::new();
        let (mut started, mut stops, mut tracebacks) = (Instant::now(), false, String::new());
        while ranks.values().filter(|rank| rank.is_finished).count() < self.channel.ranks() {
            match self.next(started + limit)? {
                // A retry by pytest-rerunfailures starts again.
                Step::Event(rank, Event::Started { order }) if order == self.orders => {
                    ranks.entry(rank).or_default();
                    started = Instant::now();
                }
                Step::Event(rank, Event::Phase(phase)) if phase.order == self.orders => {
                    if phase.outcome != "held"
                        && !phase.text.is_empty()
                        && tracebacks.len() < LONGEST_TRACEBACKS
                    {
                        tracebacks += &format!("\n{}\n", phase.text);
                    }
                    ranks.entry(rank).or_default().note(phase);
                }
                Step::Event(rank, Event::Finished { order, stops: asks })
                    if order == self.orders =>
                {
                    ranks.entry(rank).or_default().is_finished = true;
                    stops |= asks;
                }
                Step::Event(_, Event::Missing { node }) => {
                    return Err(Error(format!(
                        "a worker did not collect {node}; tests need the same ids in each collection"
                    )));
                }
                Step::Event(_, event) => record_aside(attempt.session, event),
                Step::Over(ending) if ranks.is_empty() => {
                    let result =
                        Err(self.process.explain(&format!("pytest {ending} between two tests")));
                    return Ok(Ran { result, stops, is_littered: false });
                }
                Step::Over(_) => break,
            }
        }
        let is_whole =
            ranks.values().filter(|rank| rank.is_finished).count() >= self.channel.ranks();
        self.process.drain();
        let seconds = started.elapsed().min(limit).as_secs_f64();
        let mut result =
            TestResult { outcome: Outcome::NotRun, seconds, output_bytes: self.process.log.bytes };
        let cut_off =
            self.ending.as_ref().filter(|_| !is_whole).map(|ending| self.cut_off(attempt, ending));
        let mut culprits = Vec::new();
        for (place, progress) in ranks {
            let (is_finished, outcome) = (progress.is_finished, progress.outcome());
            let name = self.ranks.get(&place).filter(|_| !is_finished || outcome.is_failure());
            culprits.extend(name.map(|rank| &*rank.name));
            result.absorb(TestResult::new(outcome, 0.0));
        }
        cut_off.into_iter().for_each(|outcome| result.absorb(TestResult::new(outcome, 0.0)));
        if let Outcome::Failed(failure) = &mut result.outcome
            && self.has_ranks()
            && !culprits.is_empty()
        {
            culprits.sort_unstable();
            Arc::make_mut(failure).text =
                format!("{}\nThis was {}", failure.text.trim_end(), culprits.join(", ")).into();
        }
        if !tracebacks.is_empty() {
            self.process.log.note(&format!("pytest reports:{tracebacks}"));
        }
        let has_failed = result.outcome.is_failure();
        self.has_failed |= has_failed;
        let is_answerable = !has_failed && !attempt.settings.may_leave_processes;
        self.begun.push((since, is_answerable.then(|| attempt.id.clone())));
        // The worker ended just after the test, and is judged when it is closed.
        if is_whole {
            self.ending = None;
        }
        let is_littered = has_failed && self.process.has_children_since(since);
        Ok(Ran { result: Ok(self.process.watcher.apply(result)), stops, is_littered })
    }

    fn cut_off(&self, attempt: &Attempt, ending: &Ending) -> Outcome {
        let mut outcome = attempt.cut_off(ending, &self.process);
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
        if self.is_alive() && halt::reason().is_none() {
            let closed = self.wind_down(session);
            session.doubt(
                closed.or_else(|error| if halt::reason().is_some() { Ok(()) } else { Err(error) }),
            );
        }
        self.process.end();
        let checked = self.process.watcher.apply(TestResult::new(Outcome::Passed, 0.0));
        if checked.outcome.is_failure() {
            session.record(&TestId::outside_tests(), &checked);
        }
    }

    /// Only now is it known what no fixture's teardown ends.
    fn blame_leftovers(&self, session: &Session) {
        let mut blamed = foldhash::HashSet::default();
        for leftover in &self.process.leftovers {
            let during = self.begun.iter().rev().find(|(begun, _)| *begun < leftover.started);
            if let Some((_, Some(id))) = during
                && blamed.insert(id)
            {
                session.record(id, &left_behind(leftover));
            }
        }
    }

    fn wind_down(&mut self, session: &Session) -> Result<()> {
        self.channel.send(&Order::default()).map_err(broken)?;
        self.is_closing = true;
        let (mut deadline, mut ended) =
            (Instant::now() + session.settings(None).limit.max(TO_END), 0);
        loop {
            match self.next(deadline)? {
                Step::Event(_, Event::Ended) => {
                    ended += 1;
                    // Python now waits for the threads and children that a failed test left.
                    if self.has_failed && ended == self.channel.ranks() {
                        deadline = deadline.min(Instant::now() + TO_EXIT);
                    }
                }
                Step::Event(_, Event::Missing { node }) => {
                    return Err(Error(format!("a rank did not collect {node}")));
                }
                Step::Event(_, event) => record_aside(session, event),
                Step::Over(ending) => {
                    let is_clean =
                        ending.code() == Some(0) || ending == Ending::TimedOut && self.has_failed;
                    self.blame_leftovers(session);
                    if ending.code() == Some(NO_TESTS) {
                        return Err(Error(format!("pytest collected no test, and {ending}")));
                    }
                    let is_proof = is_clean && ended == self.channel.ranks();
                    return if is_proof {
                        Ok(())
                    } else {
                        Err(unexplained(&self.process, &ending))
                    };
                }
            }
        }
    }
}

fn record_aside(session: &Session, event: Event) {
    if let Event::Collected { rank, .. } = &event {
        let advice = "have the launcher set RANK and WORLD_SIZE";
        session.doubt(Err(Error(format!(
            "tests began without {}, which was late; {advice}",
            rank.name
        ))));
    }
    if let Some((id, outcome)) = event.into_finding() {
        session.record(&id, &TestResult::new(outcome, 0.0));
    }
}
