//! Supervised commands. Each runs below a supervisor, which ends every process that it starts.

mod background;
pub mod cancel;
mod inspector;
pub mod log;
mod pool;
pub mod probe;
pub mod subreaper;
mod tree;
mod variables;
pub mod wire;

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::Signal;

pub use background::Background;
pub use inspector::{Explanation, Inspector};
pub use log::{CommandOutput, Log};
pub use pool::{shut_down, survivors};
pub use subreaper::Leftover;
pub use tree::{ProcessInfo, ProcessStart, find_ancestor, is_alive, is_stopped};
pub use variables::{prepend_path, set_variable, variable};

use crate::secrets::learn_command;
use harness_triage::error::{Error, Result};
use harness_triage::model::RankReport;
use harness_triage::secrets;
use pool::Connection;
use subreaper::{GRACE_PERIOD, KILL_TIMEOUT, Launch, POLL_INTERVAL, Reply, Request};

/// This path works even after the executable has been replaced.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
const MAX_CAPTURE: usize = 256 << 20;

#[derive(Clone, PartialEq)]
pub enum ExitOutcome {
    Exited(ExitStatus),
    TimedOut,
    NotStarted(String),
    /// What the command lost, such as its supervisor or a rank.
    Lost(String),
}

impl ExitOutcome {
    fn lost_supervisor() -> Self {
        Self::Lost("the process that watched it".into())
    }

    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Exited(status) => status.code(),
            _ => None,
        }
    }
}

impl std::fmt::Display for ExitOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let status = match self {
            Self::Exited(status) => status,
            Self::TimedOut => return f.write_str("ran out of time"),
            Self::NotStarted(why) => return write!(f, "could not start {why}"),
            Self::Lost(what) => return write!(f, "lost {what}"),
        };
        match (status.code(), status.signal().and_then(signal_hook::low_level::signal_name)) {
            (Some(code), _) => write!(f, "exited with code {code}"),
            (None, Some(signal)) => write!(f, "was killed by {signal}"),
            (None, None) => write!(f, "ended with {status}"),
        }
    }
}

/// Sees all of a command's output, however little of it the log keeps.
pub trait Watcher {
    fn see(&mut self, _output: &[u8]) {}

    /// A new time limit that counts from now, and replaces the current one.
    fn new_limit(&mut self) -> Option<Duration> {
        None
    }
}

impl Watcher for () {}

/// Keeps a command's output, and stops once it holds `LIMIT` bytes or more.
#[derive(Default)]
pub struct Capture<const LIMIT: usize>(pub Vec<u8>);

impl<const LIMIT: usize> Watcher for Capture<LIMIT> {
    fn see(&mut self, output: &[u8]) {
        if self.0.len() < LIMIT {
            self.0.extend_from_slice(output);
        }
    }
}

/// Shows the output to two watchers. Neither can change the time limit.
impl<A: Watcher, B: Watcher> Watcher for (A, B) {
    fn see(&mut self, output: &[u8]) {
        self.0.see(output);
        self.1.see(output);
    }
}

pub struct Process<W: Watcher = ()> {
    /// `None` once the command and its descendants have ended.
    supervisor: Option<Connection>,
    pub log: Log,
    pub watcher: W,
    /// The first signal by which the command is ended, and the time until SIGKILL.
    pub termination: (Signal, Duration),
    /// How long the command's children get to end by themselves after it has exited.
    pub exit_grace: Duration,
    /// The children that did not end within `exit_grace`.
    pub leftovers: Vec<Leftover>,
    /// For a test.
    pub inspector: Option<Box<dyn Inspector>>,
    /// What the ranks were doing when the command was aborted or failed.
    pub ranks: RankReport,
    started: Instant,
    elapsed: Option<Duration>,
    exit: Option<ExitOutcome>,
    is_tree_gone: bool,
    /// Whether the supervisor cannot be reused.
    is_poisoned: bool,
    buffer: Vec<u8>,
    captured: Vec<u8>,
    hang_report: String,
}

/// Runs a command that must succeed, and returns its standard output.
pub fn standard_output(command: &Command, log: Log, limit: Duration) -> Result<String> {
    let mut process = Process::launch(command, log, (), true)?;
    process.succeed(command, limit)?;
    match process.captured.len() > MAX_CAPTURE {
        true => Err(error!(Runner, "`{}` printed more than 256 MiB", description(command))),
        false => Ok(String::from_utf8_lossy(&process.captured).into_owned()),
    }
}

/// Runs a command that must succeed.
pub fn run(command: &Command, log: Log, limit: Duration) -> Result<()> {
    Process::start(command, log, ())?.succeed(command, limit)
}

/// For `map_err`: a runner error that reads `what: cause`, and keeps the cause as its source.
pub fn because<E: std::error::Error + Send + Sync + 'static>(what: &str) -> impl Fn(E) -> Error {
    move |cause| error!(Runner, "{what}: {cause}").caused_by(cause)
}

fn description(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    secrets::mask(&words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}

impl<W: Watcher> Process<W> {
    pub fn start(command: &Command, log: Log, watcher: W) -> Result<Self> {
        Self::launch(command, log, watcher, false)
    }

    fn launch(command: &Command, log: Log, watcher: W, captures: bool) -> Result<Self> {
        cancel::check()?;
        learn_command(command);
        let supervisor = Connection::acquire()
            .map_err(because("could not start a process to watch over tests"))?;
        // If the supervisor has just died, the first read detects it.
        let _ = wire::send(&supervisor.socket, &Request::Start(Launch::of(command, captures)));
        Ok(Self {
            supervisor: Some(supervisor),
            log,
            watcher,
            termination: (Signal::TERM, GRACE_PERIOD),
            exit_grace: POLL_INTERVAL,
            leftovers: Vec::new(),
            inspector: None,
            ranks: RankReport::default(),
            started: Instant::now(),
            elapsed: None,
            exit: None,
            is_tree_gone: false,
            is_poisoned: false,
            buffer: Vec::new(),
            captured: Vec::new(),
            hang_report: String::new(),
        })
    }

    /// Handles output and replies until `until`, or until `fd` is readable, and may return sooner.
    /// Returns the command's exit outcome, if it has ended. A cancelled run is an error.
    pub fn poll(&mut self, until: Instant, fd: Option<BorrowedFd>) -> Result<Option<ExitOutcome>> {
        if self.exit.is_none() {
            self.listen(Some(until), [Some(cancel::wake_fd()), fd]);
        }
        // Slurm and systemd signal the harness and its tests at once, and a test may react first.
        if let Some(ExitOutcome::Exited(status)) = &self.exit
            && status.signal().is_some_and(|signal| cancel::SIGNALS.contains(&signal))
        {
            let until = Instant::now() + Duration::from_millis(200);
            // Another signal, such as SIGCHLD, ends a wait early.
            while Instant::now() < until
                && wire::readable([cancel::wake_fd()], Some(until)) == [false]
            {}
        }
        match cancel::reason() {
            Some(reason) if self.exit.is_none() => {
                self.abort(reason, false);
                Err(self.explain("it was stopped"))
            }
            _ => Ok(self.exit.clone()),
        }
    }

    /// Waits for the command to exit. Its descendants keep running, unless it times out.
    pub fn wait_for_exit(&mut self, limit: Duration) -> Result<ExitOutcome> {
        let mut deadline = Instant::now() + limit;
        loop {
            // Polls once more after the deadline, in case the harness itself was delayed.
            let was_overdue = Instant::now() >= deadline;
            if let Some(exit) = self.poll(deadline, None)? {
                return Ok(exit);
            } else if let Some(limit) = self.watcher.new_limit() {
                deadline = Instant::now() + limit;
            } else if was_overdue {
                return Ok(self.give_up(ExitOutcome::TimedOut));
            }
        }
    }

    /// Waits for the command to exit, and then ends its descendants.
    pub fn wait(&mut self, limit: Duration) -> Result<ExitOutcome> {
        let exit = self.wait_for_exit(limit);
        self.end();
        exit
    }

    fn succeed(&mut self, command: &Command, limit: Duration) -> Result<()> {
        match self.wait(limit)? {
            exit if exit.code() == Some(0) => Ok(()),
            exit @ ExitOutcome::NotStarted(_) => Err(error!(Runner, "{exit}")),
            exit => Err(self.explain(&format!("`{}` {exit}", description(command)))),
        }
    }

    /// Gathers stacks, kills the command, and records `exit` as its exit outcome.
    pub fn give_up(&mut self, exit: ExitOutcome) -> ExitOutcome {
        self.abort(&format!("it {exit}"), exit == ExitOutcome::TimedOut);
        self.exit.insert(exit).clone()
    }

    fn abort(&mut self, why: &str, is_timeout: bool) {
        self.elapsed = Some(self.started.elapsed());
        if let Some(supervisor) = &self.supervisor {
            let processes = tree::descendants(supervisor.pid(), |_| true);
            let Explanation { text, ranks } = match &mut self.inspector {
                Some(inspector) => inspector.before_kill(&processes, supervisor.slot, is_timeout),
                None => Explanation::of_processes(&processes),
            };
            (self.hang_report, self.ranks) = (text, ranks);
        }
        self.end();
        self.log.note(&format!("{why}\n{}", self.hang_report));
    }

    /// For a test that has failed by itself. Only the log gets the details, since an entry's
    /// `message` would match them in the failure's text.
    pub fn inspect_failure(&mut self) {
        let is_inspected = !self.hang_report.is_empty() || self.ranks != RankReport::default();
        if let Some(inspector) = self.inspector.as_mut().filter(|_| !is_inspected) {
            let Explanation { text, ranks } = inspector.after_failure(self.supervisor.is_none());
            self.ranks = ranks;
            if !text.is_empty() {
                self.log.note(&format!("the test failed\n{text}"));
            }
        }
    }

    /// For a worker, before each test.
    pub fn next_test(&mut self) {
        self.ranks = RankReport::default();
        self.inspector.iter_mut().for_each(|inspector| inspector.next_test());
    }

    /// `None` once the command has ended.
    pub fn supervisor_pid(&self) -> Option<i32> {
        self.supervisor.as_ref().map(|supervisor| supervisor.pid().as_raw_pid())
    }

    /// Ends the command and its descendants, and reads the last of their output.
    pub fn end(&mut self) {
        let Some(supervisor) = &self.supervisor else { return };
        if !self.is_tree_gone {
            let (signal, grace) = self.termination;
            let has_exited = self.exit.as_ref().and_then(ExitOutcome::code).is_some();
            let exit_grace = if has_exited && cancel::reason().is_none() {
                self.exit_grace
            } else {
                POLL_INTERVAL
            };
            let request = Request::KillTree { exit_grace, signal: signal.as_raw(), grace };
            let _ = wire::send(&supervisor.socket, &request);
            // An `Exited` reply that crosses the request must not end the wait for `TreeKilled`.
            self.exit.get_or_insert_with(ExitOutcome::lost_supervisor);
            let until = Instant::now() + exit_grace + grace + KILL_TIMEOUT + GRACE_PERIOD;
            while !self.is_tree_gone && Instant::now() < until {
                self.listen(Some(until), [None, None]);
            }
        }
        self.drain();
        let supervisor = self.supervisor.take().expect("checked above");
        if self.is_tree_gone && !self.is_poisoned {
            supervisor.release()
        } else {
            supervisor.discard()
        }
        if matches!(self.exit, Some(ExitOutcome::Exited(status)) if !status.success()) {
            self.inspect_failure();
        }
    }

    /// Reads the output that has been written so far.
    pub fn drain(&mut self) {
        self.read_output(false);
        self.read_output(true);
    }

    fn read_output(&mut self, is_captured: bool) {
        let Some(supervisor) = &self.supervisor else { return };
        let mut pipe = if is_captured { &supervisor.captured } else { &supervisor.output };
        self.buffer.resize(rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize, 0);
        let has_read = !self.buffer.is_empty() && pipe.read_exact(&mut self.buffer).is_ok();
        if has_read && !is_captured {
            self.log.add(&self.buffer);
            self.watcher.see(&self.buffer);
        } else if has_read && self.captured.len() <= MAX_CAPTURE {
            self.captured.extend_from_slice(&self.buffer);
        }
    }

    /// Waits once for output, a reply or one of `others`. Returns whether `others[0]` is readable.
    fn listen(&mut self, until: Option<Instant>, others: [Option<BorrowedFd>; 2]) -> bool {
        let Some(supervisor) = &self.supervisor else { return true };
        let [first, second] = others.map(|fd| fd.unwrap_or(supervisor.socket.as_fd()));
        let fds = [
            supervisor.socket.as_fd(),
            supervisor.output.as_fd(),
            supervisor.captured.as_fd(),
            first,
            second,
        ];
        let [has_reply, has_output, has_captured, is_first_ready, _] = wire::readable(fds, until);
        if has_output {
            self.read_output(false);
        }
        if has_captured {
            self.read_output(true);
        }
        if has_reply {
            self.read_replies();
        }
        is_first_ready
    }

    fn read_replies(&mut self) {
        let Some(supervisor) = &mut self.supervisor else { return };
        if supervisor.inbox.fill(&supervisor.socket).unwrap_or(0) == 0 {
            (self.is_tree_gone, self.is_poisoned) = (true, true);
            self.exit.get_or_insert_with(ExitOutcome::lost_supervisor);
        }
        while let Some(Ok(reply)) = supervisor.inbox.take() {
            match reply {
                Reply::TreeKilled { leftovers, survivors } => {
                    (self.is_tree_gone, self.is_poisoned) = (true, !survivors.is_empty());
                    if self.exit.as_ref().and_then(ExitOutcome::code).is_some() {
                        self.leftovers = leftovers;
                    }
                }
                _ if self.exit.is_some() => {}
                Reply::NotStarted(why) => {
                    (self.exit, self.is_tree_gone) = (Some(ExitOutcome::NotStarted(why)), true)
                }
                Reply::Exited { status, elapsed, is_childless } => {
                    self.exit = Some(ExitOutcome::Exited(ExitStatus::from_raw(status)));
                    (self.elapsed, self.is_tree_gone) = (Some(elapsed), is_childless);
                }
            }
        }
    }

    pub fn seconds(&self) -> f64 {
        self.elapsed.unwrap_or_else(|| self.started.elapsed()).as_secs_f64()
    }

    /// Whether a descendant that started after `time` is still alive.
    pub fn has_children_since(&self, time: ProcessStart) -> bool {
        let mut descendants = self
            .supervisor
            .iter()
            .flat_map(|supervisor| tree::descendants(supervisor.pid(), |_| true));
        descendants.any(|process| process.started > time && !process.is_dead())
    }

    /// The end of the output, followed by the stacks and rank statuses of a hang.
    pub fn failure_text(&self) -> String {
        match self.hang_report.is_empty() {
            true => self.log.tail(),
            false => format!("{}\n\n{}", self.log.tail().trim_end(), self.hang_report),
        }
    }

    pub fn explain(&self, what: &str) -> Error {
        self.log.quote(&self.ranks.added_to(what), &self.failure_text())
    }
}

impl<W: Watcher> Drop for Process<W> {
    fn drop(&mut self) {
        self.end();
    }
}
