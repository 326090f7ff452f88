//! `perf`: a `run` of the config's `perf` suites, or of one that the command line describes.

use std::path::PathBuf;

use clap::Args;

use super::Exit;
use super::options::{ConfigArgs, FactArgs};
use super::run::{RunCommand, SelectionArgs};
use super::triage::TriageArgs;
use crate::commands::perf;
use crate::config::{Tolerance, parse_rounds};
use harness_triage::duration::Time;
use harness_triage::error::{At, Result};

args_for! {
    BenchmarkArgs => perf::Options {
        /// Run only this perf suite. With a benchmark after --, the name to give it [default: perf]
        #[arg(long, value_name = "NAME")]
        suite: Option<String>,
        /// The slowdown allowed at each benchmark point [default: 5%]
        #[arg(long, value_name = "PERCENT")]
        tolerance: Option<Tolerance>,
        /// The maximum number of measurements of each library [default: 40]
        #[arg(long, value_name = "N", value_parser = parse_rounds)]
        rounds: Option<usize>,
        /// The time limit for each launch of the benchmark [default: 10m]
        #[arg(long, value_name = "TIME")]
        timeout: Option<Time>,
    }
}

#[derive(Args)]
pub struct PerfCommand {
    /// The library to compare with [default: the suite's]
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// The libraries to judge, the oldest first [default: the suite's]
    #[arg(long = "candidate", value_name = "PATH", num_args = 1..)]
    candidates: Vec<PathBuf>,
    #[command(flatten)]
    options: BenchmarkArgs,
    /// Show one GPU to the benchmark as N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    virtual_gpus: Option<u8>,
    /// The run directory, which must be new or empty [default: a new one in the cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    added: FactArgs,
    /// `comm-bench run …`, or a program of nccl-tests [default: the config's perf suites]
    #[arg(last = true, value_name = "BENCHMARK", requires_all = ["baseline", "candidates"])]
    benchmark: Vec<String>,
    #[command(flatten, next_help_heading = "Judging")]
    triage: TriageArgs,
}

impl PerfCommand {
    pub fn execute(mut self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let mut selection = SelectionArgs::default();
        if self.benchmark.is_empty() {
            self.check_without_benchmark()?;
            let (config, wanted) = (self.triage.config.load()?, self.options.suite.as_deref());
            let (scope, suites) = perf::select_suites(config, wanted)?;
            (selection.scope, selection.suites) = (Some(scope), suites);
        } else {
            let (project, library) = (self.triage.config.load_if_any()?, &self.candidates[0]);
            let config =
                perf::write_config(&self.options.into(), &self.benchmark, library, project)?;
            self.triage.config = ConfigArgs::of(config);
        }
        (selection.baseline, selection.libraries) = (self.baseline, self.candidates);
        selection.virtual_gpus = self.virtual_gpus;
        RunCommand::of(selection, self.out, self.added, self.triage).execute()
    }

    fn check_without_benchmark(&self) -> Result<()> {
        if let Some(path) = self.candidates.iter().skip(1).find(|path| !path.exists()) {
            return Err("there is no such library; a benchmark goes after --").at(path);
        }
        let settings = [
            ("tolerance", self.options.tolerance.is_some(), "[suite.perf]"),
            ("rounds", self.options.rounds.is_some(), "[suite.perf]"),
            ("timeout", self.options.timeout.is_some(), "[[suite]]"),
        ];
        if let Some((name, _, table)) = settings.into_iter().find(|(_, is_given, _)| *is_given) {
            let advice = format!("a suite has `{name}` in its {table}");
            bail!(Usage, "--{name} is for a benchmark after --; {advice}");
        }
        Ok(())
    }
}
