//! One attempt at running one test.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use super::gpu_memory::Admission;
use super::library::Library;
use super::log_checks::LogChecks;
use super::session::Session;
use super::settings::Settings;
use crate::supervisor::{ExitOutcome, Leftover, Log, Process, Watcher, log};
use harness_triage::error::Result;
use harness_triage::model::{Failure, Kind, Outcome, RankReport, TestId, TestResult};

/// The time that a test's children get to exit. PyTorch's shared-memory manager takes 2 s.
pub const EXIT_GRACE: Duration = Duration::from_secs(3);

/// What each test has recorded, as names and values.
pub type Properties = foldhash::HashMap<TestId, Vec<(String, String)>>;

/// The worker process in which an attempt ran.
#[derive(Clone, Copy)]
pub struct WorkerUse {
    pub id: u32,
    /// How many attempts it had made before.
    pub earlier_tests: u64,
    /// Whether it is there for the thread's next attempt.
    pub is_kept: bool,
    /// After a failure: whether its tests have left files, sockets or processes open.
    pub holds_resources: bool,
}

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub session: &'a Session<'a>,
    /// The test's index in the listing.
    pub test: usize,
    pub id: &'a TestId,
    pub settings: &'a Settings,
    /// The test's GPUs. `None` if the harness does not restrict them.
    pub gpus: Option<&'a [usize]>,
    /// The executor thread. Each worker process belongs to one thread.
    pub thread: usize,
    /// The test that this thread is likely to run next.
    pub then: Option<usize>,
    pub follows_failure: bool,
    pub log: &'a Path,
    /// Filled by the adapter.
    pub properties: &'a RefCell<Properties>,
    /// Set by an adapter that has workers.
    pub worker: &'a Cell<Option<WorkerUse>>,
    /// Of the first attempt that fails.
    pub ranks: &'a OnceCell<RankReport>,
    /// If tests share a GPU.
    pub admission: Option<&'a Admission<'a>>,
}

impl Attempt<'_> {
    pub fn new_log(&self) -> Log {
        let size = self.settings.log.keep.map_or(log::DEFAULT_SIZE, |size| size.as_u64());
        Log::of_size(self.log.to_owned(), size)
    }

    pub fn log_checks(&self) -> LogChecks {
        LogChecks::new(&self.settings.log)
    }

    pub fn start<W: Watcher>(&self, command: Command, watcher: W) -> Result<Process<W>> {
        self.start_on(self.session.library.as_ref(), command, watcher)
    }

    pub fn start_on<W: Watcher>(
        &self,
        library: Option<&Library>,
        command: Command,
        watcher: W,
    ) -> Result<Process<W>> {
        let mut process =
            self.session.start_test_on(library, command, self.gpus, self.new_log(), watcher)?;
        self.track(&process);
        if !self.settings.may_leave_processes {
            process.exit_grace = EXIT_GRACE;
        }
        Ok(process)
    }

    /// Counts the GPU memory of `process` and its descendants as this test's.
    pub fn track(&self, process: &Process<impl Watcher>) {
        if let Some((admission, supervisor)) = self.admission.zip(process.supervisor_pid()) {
            admission.track(supervisor);
        }
    }

    /// Runs a command that runs only this test.
    pub fn run(&self, command: Command) -> Result<(Process<LogChecks>, ExitOutcome)> {
        let mut process = self.start(command, self.log_checks())?;
        let exit = process.wait(self.settings.limit)?;
        Ok((process, exit))
    }

    /// The outcome of a test whose process ended before it gave a result.
    pub fn outcome_without_result(
        &self,
        exit: &ExitOutcome,
        process: &Process<impl Watcher>,
    ) -> Outcome {
        let (kind, message) = match exit {
            ExitOutcome::TimedOut => {
                let limit = humantime::format_duration(self.settings.limit);
                (Kind::Timeout, format!("timed out after {limit}"))
            }
            ExitOutcome::NotStarted(_) => (Kind::NotStarted, format!("the process {exit}")),
            _ => (Kind::Crash, format!("the process {exit} without a result")),
        };
        Outcome::Failed(Failure::new(
            kind,
            process.ranks.added_to(&message),
            process.failure_text(),
        ))
    }

    /// For a failure: keeps what the ranks were doing, and adds its cause to a crash's message.
    pub fn explain(&self, process: &mut Process<impl Watcher>, outcome: &mut Outcome) {
        let Outcome::Failed(failure) = outcome else { return };
        process.inspect_failure();
        if process.ranks == RankReport::default() {
            return;
        }
        let _ = self.ranks.set(process.ranks.clone());
        let add_cause = |part: &mut Failure| {
            if matches!(part.kind, Kind::Crash | Kind::Timeout) {
                part.message = process.ranks.added_to(&part.message).into();
            }
        };
        let failure = Arc::make_mut(failure);
        add_cause(failure);
        failure.further.iter_mut().for_each(add_cause);
    }

    /// The result of a single-test process, with leftover processes and log checks applied.
    pub fn conclude<W: Watcher + AsMut<LogChecks>>(
        &self,
        process: &mut Process<W>,
        mut outcome: Outcome,
    ) -> TestResult {
        self.explain(process, &mut outcome);
        let mut result =
            TestResult { outcome, seconds: process.seconds(), output_bytes: process.log.bytes };
        let must_clean_up = !result.outcome.is_failure() && !self.settings.may_leave_processes;
        if must_clean_up && let Some(leftover) = process.leftovers.first() {
            result.merge_from(left_behind(leftover));
        }
        process.watcher.as_mut().apply(result)
    }
}

/// A process that outlives its test may hold GPU memory that later tests need.
pub fn left_behind(leftover: &Leftover) -> TestResult {
    let message = format!("it left a process behind: {}", leftover.name);
    let advice = "The harness ended it. `may_leave_processes = true` allows this.";
    TestResult::new(Outcome::Failed(Failure::new(Kind::Error, message, advice)), 0.0)
}
