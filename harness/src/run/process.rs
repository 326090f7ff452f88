//! Child processes. Each leads a process group, which is killed when it ends, and writes straight
//! to a log file, so that a leftover grandchild cannot hold a pipe open.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::error::{At, Error, Result};
use crate::model::{Outcome, TestResult};

/// Between asking a group to end and killing it.
const GRACE: Duration = Duration::from_secs(2);
const TAIL_BYTES: u64 = 64 << 10;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Children in groups of their own do not get the terminal's signals, so the harness must live
/// to end them.
pub fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())
            .map_err(|error| Error(format!("catching signals: {error}")))?;
    }
    Ok(())
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Exited(ExitStatus),
    TimedOut,
}

impl Ending {
    pub fn code(self) -> Option<i32> {
        match self {
            Self::Exited(status) => status.code(),
            Self::TimedOut => None,
        }
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Exited(status) = self else { return f.write_str("ran out of time") };
        match (status.code(), status.signal().and_then(signal_hook::low_level::signal_name)) {
            (Some(code), _) => write!(f, "exited with code {code}"),
            (None, Some(signal)) => write!(f, "was killed by {signal}"),
            (None, None) => write!(f, "ended with {status}"),
        }
    }
}

pub struct Process {
    child: Child,
    pub started: Instant,
    pub log: Log,
    /// The command line, for messages.
    pub description: String,
}

impl Process {
    /// Output is added to `log`; standard output goes to `capture` instead, if that is given.
    pub fn start(mut command: Command, log: &Path, capture: Option<&File>) -> Result<Self> {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let description = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let folder = log.parent().unwrap_or(log);
        std::fs::create_dir_all(folder).at(folder)?;
        let file = File::options().create(true).append(true).open(log).at(log)?;
        let start = file.metadata().at(log)?.len();
        command
            .stdin(Stdio::null())
            .stdout(capture.unwrap_or(&file).try_clone().at(log)?)
            .stderr(file)
            .process_group(0);
        let child = command.spawn().map_err(|error| {
            Error(format!("could not start {}: {error}", command.get_program().display()))
        })?;
        Ok(Self {
            child,
            started: Instant::now(),
            log: Log { path: log.to_owned(), start },
            description,
        })
    }

    /// Waits for the end, or until `is_overdue` says so. An interrupt is an error.
    pub fn watch(&mut self, mut is_overdue: impl FnMut() -> Result<bool>) -> Result<Ending> {
        loop {
            let status = self.child.try_wait().at(&self.log.path)?;
            if is_interrupted() {
                return Err(Error("interrupted".into()));
            } else if let Some(status) = status {
                return Ok(Ending::Exited(status));
            } else if is_overdue()? {
                self.end();
                return Ok(Ending::TimedOut);
            }
            std::thread::sleep(
                (self.started.elapsed() / 16)
                    .clamp(Duration::from_micros(200), Duration::from_millis(20)),
            );
        }
    }

    pub fn wait(&mut self, limit: Duration) -> Result<Ending> {
        let started = self.started;
        self.watch(|| Ok(started.elapsed() > limit))
    }

    /// Like [`wait`](Self::wait), but anything except exit code 0 is an error that shows the log.
    pub fn succeed(&mut self, limit: Duration) -> Result<()> {
        match self.wait(limit)? {
            ending if ending.code() == Some(0) => Ok(()),
            ending => Err(self.log.explain(&format!("`{}` {ending}", self.description))),
        }
    }

    /// For a process that was one test.
    pub fn result(&self, outcome: Outcome) -> TestResult {
        TestResult {
            outcome,
            seconds: self.started.elapsed().as_secs_f64(),
            output_bytes: self.log.bytes(),
        }
    }

    fn end(&mut self) {
        let group = Pid::from_child(&self.child);
        let asked = Instant::now();
        // Signals fail only when the group is gone already.
        let _ = kill_process_group(group, Signal::TERM);
        while matches!(self.child.try_wait(), Ok(None)) && asked.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = kill_process_group(group, Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

/// The part of a log file from some point on.
#[derive(Clone)]
pub struct Log {
    pub path: PathBuf,
    start: u64,
}

impl Log {
    /// Only what is written from now on.
    pub fn rest(&self) -> Self {
        Self {
            path: self.path.clone(),
            start: self.path.metadata().map_or(self.start, |file| file.len()),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.rest().start.saturating_sub(self.start)
    }

    pub fn tail(&self) -> String {
        let read = || {
            let mut file = File::open(&self.path)?;
            let start = self.start.max(file.metadata()?.len().saturating_sub(TAIL_BYTES));
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(start))?;
            file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
            std::io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        read().unwrap_or_else(|error| format!("the log could not be read: {error}"))
    }

    /// An error with the log's place and its last lines.
    pub fn explain(&self, what: &str) -> Error {
        let tail = self.tail();
        Error(format!(
            "{what}; the log is {}\n{}",
            crate::text::shown(&self.path),
            crate::text::last_lines(&tail, 20).join("\n")
        ))
    }
}

/// Reads the lines of a file that another process is still writing.
pub struct Follower {
    path: PathBuf,
    file: File,
    partial: Vec<u8>,
}

impl Follower {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: File::open(path).at(path)?, path: path.to_owned(), partial: Vec::new() })
    }

    pub fn new_lines(&mut self) -> Result<Vec<String>> {
        self.file.read_to_end(&mut self.partial).at(&self.path)?;
        let whole = self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let bytes: Vec<u8> = self.partial.drain(..whole).collect();
        Ok(String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect())
    }
}
