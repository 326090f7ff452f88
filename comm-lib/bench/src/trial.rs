//! Measures one library under one setting, in processes that may stall or fail.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::child;
use crate::measure::READY;
use crate::record::{Log, Outcome, Record, Side};
use crate::setup::{Setup, name};
use crate::sweep::Sweep;

/// Init may include compiling kernels.
pub const INIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Give up on an operation after this long without a point, and go on with the next
    #[arg(long, value_name = "SECONDS", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    patience: u32,
    /// Write each result here as it arrives, for `report`
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
}

pub struct Trial<'a> {
    pub options: &'a Options,
    pub side: Side,
    pub setting: String,
    pub ranks: usize,
}

impl Trial<'_> {
    pub fn sweep(&self, sweep: &Sweep, setup: Setup, log: &mut Log) -> Result<()> {
        if sweep.cases(self.ranks, setup.datatype).is_empty() {
            return Ok(());
        }
        let timeout = self.timeout();
        let title = setup.describe(self.ranks);
        let (start, mut rest) = (Instant::now(), sweep.clone());
        while !rest.cases(self.ranks, setup.datatype).is_empty() {
            let mut command = self.command("run")?;
            command.args(rest.arguments(self.ranks)).args(setup.arguments());
            let (mut ready, mut points) = (false, 0);
            let failure = child::watch(command.env(READY, "1"), INIT_TIMEOUT, |line| {
                if line == READY {
                    ready = true;
                    // The first call makes the connections.
                    return Ok(Some(2 * timeout));
                }
                let Ok(point) = serde_json::from_str(line) else { return Ok(None) };
                points += 1;
                log.add(self.record(Outcome::Point(point))).map(|()| Some(timeout))
            })?;
            let Some(failure) = failure else { break };
            let Some(case) =
                rest.cases(self.ranks, setup.datatype).get(points).copied().filter(|_| ready)
            else {
                let place = if ready { "end" } else { "start" };
                self.failed(format!("{title}: {failure} at the {place}"), log)?;
                break;
            };
            let (operation, mode) = (name(&case.operation), name(&case.mode));
            let place = format!("{operation}, {mode}, {} bytes", case.bytes);
            self.failed(format!("{title}: {failure} in {place}"), log)?;
            let later = rest.operations.into_iter().skip_while(|other| *other != case.operation);
            rest.operations = later.skip(1).collect();
        }
        eprintln!("{}: {title} took {:.1?}", self.label(), start.elapsed());
        Ok(())
    }

    /// Times init in a new process. An untimed run only warms the caches.
    pub fn init(&self, library: &Path, timed: bool, log: &mut Log) -> Result<()> {
        let mut command = self.command("init")?;
        command.arg("--library").arg(library).arg(format!("--ranks={}", self.ranks));
        let failure = child::watch(&mut command, INIT_TIMEOUT, |line| {
            let Ok(time) = serde_json::from_str(line) else { return Ok(None) };
            if timed {
                log.add(self.record(Outcome::Init(time)))?;
            }
            Ok(Some(Duration::from_secs(self.options.patience.into())))
        })?;
        failure.map_or(Ok(()), |how| self.failed(format!("{} ranks: init {how}", self.ranks), log))
    }

    pub fn product(&self, library: &Path, samples: u32, log: &mut Log) -> Result<()> {
        let mut command = self.command("product")?;
        command.arg("--library").arg(library);
        command.args([format!("--ranks={}", self.ranks), format!("--samples={samples}")]);
        let (start, title) = (Instant::now(), format!("{} ranks, product", self.ranks));
        let failure = child::watch(&mut command, INIT_TIMEOUT, |line| {
            let Ok(times) = serde_json::from_str(line) else { return Ok(None) };
            log.add(self.record(Outcome::Product(times))).map(|()| Some(self.timeout()))
        })?;
        eprintln!("{}: {title} took {:.1?}", self.label(), start.elapsed());
        failure.map_or(Ok(()), |how| self.failed(format!("{title}: {how}"), log))
    }

    fn timeout(&self) -> Duration {
        // Only the peer is expected to stall, and ours may compile a kernel on its first use.
        let factor = if self.side == Side::Ours { 4 } else { 1 };
        Duration::from_secs(self.options.patience.into()) * factor
    }

    fn command(&self, subcommand: &str) -> Result<Command> {
        let mut command = child::command(subcommand)?;
        // An inherited value would put results in another route's table.
        if self.side != Side::Protocol {
            for variable in crate::route::VARIABLES {
                command.env_remove(variable);
            }
        }
        command.envs(self.setting.split(' ').filter_map(|variable| variable.split_once('=')));
        Ok(command)
    }

    fn record(&self, outcome: Outcome) -> Record {
        Record { side: self.side, setting: self.setting.clone(), outcome }
    }

    fn label(&self) -> String {
        self.side.label(&self.setting)
    }

    fn failed(&self, failure: String, log: &mut Log) -> Result<()> {
        eprintln!("{}: {failure}", self.label());
        log.add(self.record(Outcome::Failure { failure }))
    }
}
