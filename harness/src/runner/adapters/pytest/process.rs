//! A pytest process, or a launcher's ranks, as a stream of events that ends with an exit.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::events::{Collection, Event, Rank, Request, test_id};
use super::transport::Transport;
use crate::runner::attempt::EXIT_GRACE;
use crate::runner::log_checks::LogChecks;
use crate::runner::session::Session;
use crate::supervisor::{ExitOutcome, Log, Process, Watcher, because};
use harness_triage::error::Result;
use harness_triage::model::TestResult;

/// How often the ranks' event files are read.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_STRAGGLER_WAIT: Duration = Duration::from_secs(10);
/// How much is read from the end of a dead worker's captured output.
const MAX_RECOVERED_BYTES: u64 = 1 << 20;
/// The wait for Python to exit after pytest has ended, or for a launcher that has lost a rank.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const TALKING: &str = "talking to pytest";

pub struct PytestProcess {
    pub process: Process<LogChecks>,
    transport: Transport,
    /// Where pytest keeps the output that it captures, if it does.
    captured: tempfile::TempDir,
    /// The ranks that have collected their tests, by their index in the transport.
    pub ranks: BTreeMap<usize, Rank>,
    /// After the request to end, a missing rank is no error.
    is_closing: bool,
    pub exit: Option<ExitOutcome>,
}

pub enum Step {
    Event(usize, Event),
    Exited(ExitOutcome),
}

impl PytestProcess {
    /// The plug-in reports the collected tests only if `lists` is set.
    pub fn start(session: &Session, gpus: Option<&[usize]>, lists: bool) -> Result<Self> {
        static NUMBER: AtomicUsize = AtomicUsize::new(1);
        let transport = match session.suite.launcher.is_empty() {
            true => Transport::socket(),
            false => Transport::files(session.context.scratch.new_dir()?),
        };
        let (transport, mut runner) = (transport.map_err(because(TALKING))?, session.runner()?);
        runner.args(["-p", "harness_pytest", "--continue-on-collection-errors"]);
        // As in CI. A diff that is cut before its first change would make all failures look alike.
        runner.args(["-o", "truncation_limit_lines=0", "-o", "truncation_limit_chars=0"]);
        let captured = session.ranks_dir()?;
        runner.env("HARNESS_PYTEST_OUTPUT", captured.path());
        runner.env("HARNESS_PYTEST_CHANNEL", transport.address()).env("PYTHONUNBUFFERED", "1");
        runner.env("HARNESS_PYTEST_LISTS", if lists { "1" } else { "" });
        runner.env("HARNESS_PYTEST_FORKS", session.suite.fork_server.join(" "));
        let log =
            Log::new(session.log(&format!("worker-{}", NUMBER.fetch_add(1, Ordering::Relaxed))));
        let checks = LogChecks::outside_tests(&session.settings(None).log);
        let mut process = session.start_test(runner, gpus, log, checks)?;
        process.exit_grace = EXIT_GRACE;
        let ranks = BTreeMap::new();
        Ok(Self { process, transport, captured, ranks, is_closing: false, exit: None })
    }

    /// Logs the output that a dead worker had captured and not yet passed on.
    pub fn recover_output(&mut self) {
        let read = |entry: std::fs::DirEntry| -> std::io::Result<Vec<u8>> {
            let (mut file, mut output) = (std::fs::File::open(entry.path())?, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_RECOVERED_BYTES)))?;
            file.take(MAX_RECOVERED_BYTES).read_to_end(&mut output).map(|_| output)
        };
        let files = self.captured.path().read_dir().into_iter().flatten().flatten();
        for output in files.flat_map(read).filter(|output| !output.is_empty()) {
            self.process.log.add(&output);
            self.process.watcher.see(&output);
        }
    }

    /// Waits until every rank is ready for requests. `on_stray` gets the other events.
    pub fn collect(&mut self, session: &Session, on_stray: impl Fn(Event)) -> Result<Collection> {
        let (deadline, mut collection) =
            (Instant::now() + session.suite.startup_timeout.0, Collection::default());
        let (mut world, started) = ((!self.has_ranks()).then_some(1), Instant::now());
        while self.ranks.len() < self.rank_count().max(world.unwrap_or(1))
            || world.is_none() && self.has_stragglers(started.elapsed())?
        {
            match self.next(deadline)? {
                Step::Event(0, Event::Deselected { node_ids }) => {
                    collection.deselected.extend(node_ids.iter().map(|node_id| test_id(node_id)))
                }
                Step::Event(index, Event::Collected(ready)) => {
                    world = world.or(ready.rank.world_size());
                    self.ranks.insert(index, ready.rank);
                    if index == 0 {
                        collection =
                            Collection { deselected: collection.deselected, ..ready.collection };
                    }
                }
                Step::Event(_, event) => on_stray(event),
                Step::Exited(exit) => {
                    let what = format!("pytest {exit} before it had collected its tests");
                    return Err(self.process.explain(&what));
                }
            }
        }
        Ok(collection)
    }

    /// Waits for late ranks of a launcher that does not say how many it starts.
    fn has_stragglers(&mut self, timeout: Duration) -> Result<bool> {
        let until = Instant::now() + timeout.min(MAX_STRAGGLER_WAIT);
        while Instant::now() < until && self.ranks.len() == self.rank_count() && self.is_alive() {
            self.exit = self.process.poll(Instant::now() + POLL_INTERVAL, None)?;
            self.transport.fill().map_err(because(TALKING))?;
        }
        Ok(self.ranks.len() < self.rank_count())
    }

    /// The next event or the exit. At the deadline the worker is killed, and has timed out.
    pub fn next(&mut self, deadline: Instant) -> Result<Step> {
        let (mut was_overdue, mut lost) = (false, None::<(Instant, String)>);
        loop {
            if let Some((rank, event)) = self.transport.take().map_err(because(TALKING))? {
                return Ok(Step::Event(rank, event));
            } else if let Some(exit) = self.exit.clone() {
                self.process.end();
                return Ok(Step::Exited(exit));
            }
            // A launcher that has lost a rank gets time to report why.
            let rank = lost.take_if(|(since, _)| was_overdue || since.elapsed() > EXIT_TIMEOUT);
            if rank.is_some() || was_overdue {
                let exit = rank.map_or(ExitOutcome::TimedOut, |(_, name)| ExitOutcome::Lost(name));
                self.exit = Some(self.process.give_up(exit));
                continue;
            }
            if self.has_ranks() && !self.is_closing && lost.is_none() {
                let gone = self.ranks.values().find(|rank| rank.is_gone());
                lost = gone.map(|rank| (Instant::now(), rank.name.clone()));
            }
            let (now, wake_fd) = (Instant::now(), self.transport.wake_fd());
            was_overdue = now >= deadline;
            let until =
                if wake_fd.is_some() { deadline } else { deadline.min(now + POLL_INTERVAL) };
            self.exit = self.process.poll(until, wake_fd)?;
            self.transport.fill().map_err(because(TALKING))?;
        }
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        self.is_closing = request.node_id.is_none();
        self.transport.send(request).map_err(because(TALKING))
    }

    pub fn rank_count(&self) -> usize {
        self.transport.ranks()
    }

    pub fn has_ranks(&self) -> bool {
        self.transport.wake_fd().is_none()
    }

    pub fn is_alive(&self) -> bool {
        self.exit.is_none()
    }
}

/// Records an event that is about no running test.
pub fn record_stray_event(session: &Session, event: Event) {
    if let Event::Collected(ready) = &event {
        let (rank, advice) = (&ready.rank.name, "have the launcher set RANK and WORLD_SIZE");
        let late = error!(Runner, "tests began without {rank}, which was late; {advice}");
        session.record_problem(Err(late));
    }
    if let Some((id, outcome)) = event.into_result() {
        session.record(&id, &TestResult::new(outcome, 0.0));
    }
}
