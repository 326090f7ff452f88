//! What an adapter has to work with while it runs one suite.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::environment::Environment;
use super::pack::Pack;
use super::process::{Ending, Log, Process};
use super::progress::Progress;
use crate::config::Suite;
use crate::error::{At, Result};
use crate::model::{Failure, Kind, Outcome, TestId, TestResult};
use crate::record::{self, Event};

/// The least time allowed for what is not a test: listing, collecting, shutting down.
const OVERHEAD: Duration = Duration::from_secs(300);

pub struct Session<'a> {
    pub suite: &'a Suite,
    pub environment: Environment,
    /// A folder for this suite alone.
    pub logs: PathBuf,
    pub pack: Option<&'a Pack>,
    /// The key that `--test` gave.
    pub only: Option<&'a str>,
    pub record: &'a mut record::Writer,
    pub progress: &'a Progress,
}

pub fn standard_output(command: Command, log: &Path, limit: Duration) -> Result<String> {
    let mut capture = tempfile::tempfile().at(&std::env::temp_dir())?;
    Process::start(command, log, Some(&capture))?.succeed(limit)?;
    let mut bytes = Vec::new();
    capture.rewind().and_then(|()| capture.read_to_end(&mut bytes)).at(log)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Session<'_> {
    pub fn timeout(&self) -> Duration {
        self.suite.timeout.0
    }

    pub fn overhead(&self) -> Duration {
        self.timeout().max(OVERHEAD)
    }

    /// The suite's runner with the suite's arguments.
    pub fn runner(&self) -> Result<Command> {
        self.environment.command(&[self.suite.runner_command(), self.suite.args.clone()].concat())
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    /// The number keeps names apart that differ only in what a file name cannot hold.
    pub fn test_log(&self, number: usize, id: &TestId) -> PathBuf {
        let safe =
            id.name.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        self.log(&format!("{:04}-{}", number + 1, safe.collect::<String>()))
    }

    pub fn output_of(&self, command: Command, log_name: &str) -> Result<String> {
        standard_output(command, &self.log(log_name), self.overhead())
    }

    pub fn wants(&self, id: &TestId) -> bool {
        self.only.is_none_or(|key| crate::known::key::spells(key, id))
    }

    /// Any of `selected` that is wanted and gets no result counts as not run.
    pub fn list(&mut self, selected: Vec<TestId>, mut unselected: Vec<TestId>, complete: bool) {
        let (selected, unwanted): (Vec<_>, _) = selected.into_iter().partition(|id| self.wants(id));
        unselected.extend(unwanted);
        self.progress.start_tests(self.suite.name(), selected.len());
        self.record.write(&Event::Listing {
            suite: self.suite.name().into(),
            selected,
            unselected,
            complete,
        });
    }

    pub fn finish(&mut self, id: TestId, result: TestResult) {
        self.progress.finished(self.suite.name(), &id, &result.outcome, result.seconds);
        self.finish_quietly(id, result);
    }

    pub fn finish_quietly(&mut self, id: TestId, result: TestResult) {
        let TestResult { outcome, seconds, output_bytes } = result;
        self.record.write(&Event::Result {
            suite: self.suite.name().into(),
            id,
            outcome,
            seconds,
            output_bytes,
        });
    }

    /// The outcome of a test whose process ended before it gave a result.
    pub fn cut_off(&self, ending: Ending, log: &Log) -> Outcome {
        let (kind, message) = match ending {
            Ending::TimedOut => (
                Kind::Timeout,
                format!("timed out after {}", humantime::format_duration(self.timeout())),
            ),
            Ending::Exited(_) => (Kind::Crash, format!("the process {ending} without a result")),
        };
        Outcome::Failed(Failure::new(kind, message, log.tail()))
    }
}
