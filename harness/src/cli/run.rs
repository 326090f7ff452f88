//! `run` and `list`.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use clap::Args;

use super::options::{ConfigArgs, FactArgs, ListArgs, Output};
use super::triage::TriageArgs;
use super::{Exit, report_error};
use crate::config::Hardware;
use crate::config::fault::Fault;
use crate::config::request::{Order, Request, RetryPolicy, Selection, SourceOverride};
use crate::runner::{self, Prepared, RunError};
use crate::store::record;
use harness_triage::duration::Time;
use harness_triage::error::{At, Result};
use harness_triage::evaluate::Expectations;
use harness_triage::model::{Run, Shard};

value_enum!(Hardware: Gpu "gpu");

/// Options with which a run would not test exactly what its stage defines.
const NOT_FOR_A_STAGE: [&str; 11] = [
    "scope",
    "suites",
    "variants",
    "tests",
    "filters",
    "rerun_failed",
    "virtual_gpus",
    "libraries",
    "baseline",
    "source",
    "faults",
];

args_for! {
    #[command(next_help_heading = "Which tests")]
    SelectionArgs => Selection {
        /// Select all tests of this merge gate stage
        #[arg(long, value_name = "NAME", conflicts_with_all = NOT_FOR_A_STAGE)]
        stage: Option<String>,
        /// Select the suites of this scope [default: smoke]
        #[arg(long, value_name = "NAME")]
        scope: Option<String>,
        /// Only this suite of the scope
        #[arg(long = "suite", value_name = "NAME")]
        suites: Vec<String>,
        /// Only the matrix variants with these values
        #[arg(long = "variant", value_name = "NAME=VALUE,...")]
        variants: Vec<String>,
        /// Only the tests with this name, `Class.name` or node id, with or without parameters
        #[arg(long = "test", value_name = "KEY", allow_hyphen_values = true)]
        tests: Vec<String>,
        /// Only the tests whose name contains this text, or matches this pattern
        #[arg(long = "filter", short = 'k', value_name = "PATTERN", allow_hyphen_values = true)]
        filters: Vec<String>,
        /// Only what failed unexpectedly or did not run in that run [default: the latest]
        #[arg(long, value_name = "RUN")]
        rerun_failed: Option<Option<PathBuf>>,
        /// Also start the tests that entries with `skip` keep from starting
        #[arg(long)]
        include_skipped: bool,
        /// Only shard I of N, counting from 1
        #[arg(long, value_name = "I/N")]
        shard: Option<Shard>,
        /// Balance shards by the test times in this run directory, XML or JSON
        #[arg(long, value_name = "FILE")]
        timings: Option<PathBuf>,
        /// Use the binaries that `harness pack` wrote, and do not build them
        #[arg(long, value_name = "DIR")]
        prebuilt: Option<PathBuf>,
        /// Require this hardware, even for optional suites
        #[arg(long, value_name = "HARDWARE")]
        require: Vec<Hardware>,
        /// Show one GPU to the tests as N, which they share
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
        virtual_gpus: Option<u8>,
        /// Test this libnccl or librccl. With several, each suite runs on each
        #[arg(long = "library", value_name = "PATH")]
        libraries: Vec<PathBuf>,
        /// Compare `perf` suites with this library, in place of their own baseline
        #[arg(long, value_name = "PATH")]
        baseline: Option<PathBuf>,
        /// Take a suite's tests from this directory or git ref, in place of its `source`
        #[arg(long, value_name = "DIR|[URL#]REF")]
        source: Option<SourceOverride>,
        /// Record the calls to NCCL or RCCL, to explain a hang [default: in suites with a library]
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        record_calls: Option<bool>,
        /// Make a rank fail at a collective, in each test. KIND is error, kill, hang or delay
        #[arg(long = "inject", value_name = "KIND:rank=R,call=N")]
        faults: Vec<Fault>,
    }
}

args_for! {
    #[command(next_help_heading = "How they run")]
    RetryArgs => RetryPolicy {
        /// Run each test N times. It fails if any attempt fails
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        repeat: Option<u32>,
        /// Run an unexpected failure again, up to N times. If it then passes, it is flaky
        #[arg(long, value_name = "N", conflicts_with = "repeat")]
        retries: Option<u16>,
        /// Stop starting tests after an unexpected failure
        #[arg(long)]
        fail_fast: bool,
    }
}

args_for! {
    OrderArgs => Order {
        /// Run the tests in a random order, to find those that depend on it [default: a new seed]
        #[arg(long, value_name = "SEED")]
        shuffle: Option<Option<u32>>,
        /// Run the tests one at a time, in the order of the --test options
        #[arg(long, requires = "tests", conflicts_with_all = ["shuffle", "jobs"])]
        in_order: bool,
        /// Repeat the first --test until it fails, for as long as the others run beside it
        #[arg(long, requires = "tests", conflicts_with_all = ["shuffle", "jobs", "in_order", "retries"])]
        side_by_side: bool,
    }
}

#[derive(Args)]
pub struct RunCommand {
    /// The run directory, which must be new or empty [default: a new one in the config's cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Finish this run, with the options that it was started with [default: the latest]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["SelectionArgs", "RetryArgs", "OrderArgs", "out", "facts"])]
    resume: Option<Option<PathBuf>>,
    #[command(flatten)]
    added: FactArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    retry_policy: RetryArgs,
    #[command(flatten)]
    order: OrderArgs,
    /// The CPU slots that tests share [default: the config's, then the number of cores]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroU16>,
    /// Stop the whole run after this long, such as 50m [default: the config's]
    #[arg(long, value_name = "TIME")]
    deadline: Option<Time>,
    /// Print no progress, only the verdict
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Judging")]
    triage: TriageArgs,
}

fn exit_for(error: RunError) -> Result<Exit> {
    match error {
        RunError::Refused(error) => Err(error),
        RunError::Broken(error) => Ok(report_error(&error, Exit::Incomplete)),
    }
}

impl RunCommand {
    pub fn of(
        selection: SelectionArgs,
        out: Option<PathBuf>,
        added: FactArgs,
        triage: TriageArgs,
    ) -> Self {
        let retry_policy = RetryArgs::default();
        Self {
            out,
            resume: None,
            added,
            selection,
            retry_policy,
            order: OrderArgs::default(),
            jobs: None,
            deadline: None,
            quiet: false,
            triage,
        }
    }

    pub fn execute(mut self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let resumed =
            self.resume.map(|dir| dir.map_or_else(|| self.triage.config.latest_run(), Ok));
        let resumed = resumed.map(|dir| open_to_resume(&dir?)).transpose()?;
        let stored = resumed.as_ref().map(|(dir, ..)| record::read_request(dir)).transpose()?;
        stored.iter().for_each(|request| self.triage.default_to(request));
        let (config, references) = (self.triage.config.load()?, self.triage.references()?);
        let mut request = match stored {
            Some(request) => request,
            None => Request {
                retry_policy: self.retry_policy.into(),
                order: self.order.into(),
                triage_options: self.triage.options(&references),
                ..Request::new(config, self.selection.into(), &self.added.facts)?
            },
        };
        if let Some(seed @ None) = &mut request.order.shuffle {
            *seed = Some(fastrand::u32(..));
        }
        (request.jobs, request.is_quiet) = (self.jobs.or(request.jobs), self.quiet);
        let expectations = Expectations::new(&references.list, self.triage.as_of.day());
        let prepared = Prepared::new(config, &request, &expectations)?;
        let deadline = self.deadline.or(config.deadline).map(|Time(deadline)| deadline);
        let history = self.triage.history.open(&self.triage.config).unwrap_or_default();
        let (ran, dir) = match resumed {
            Some((dir, record, earlier)) => {
                (prepared.resume((&dir, record, &earlier), deadline, history.as_ref()), dir)
            }
            None => {
                let dir = runner::new_dir(self.out.as_deref(), &config.cache.join("runs"))?;
                (prepared.start(&dir, deadline, history.as_ref()), dir)
            }
        };
        match ran {
            Ok(mut run) => {
                // A shard cannot be compared alone.
                if run.shard.is_none() {
                    let gaps = self.triage.mark_skips(std::slice::from_mut(&mut run));
                    // With the gaps in its record, a replay needs no history.
                    let unrecorded = record::append_gaps(&run, &dir, gaps).err();
                    run.problems.extend(unrecorded.map(Into::into));
                }
                self.triage.store_and_judge(run, &references)
            }
            Err(error) => exit_for(error),
        }
    }
}

/// Locks the record of the run in `dir`, and then reads it.
fn open_to_resume(dir: &Path) -> Result<(PathBuf, record::Writer, Run)> {
    let dir = dir.canonicalize().at(dir)?;
    if !dir.join(record::FILE).exists() {
        bail!(Usage, "{} holds no run to resume", crate::files::display_path(&dir));
    }
    let (record, earlier) = (record::Writer::reopen(&dir)?, record::read_dir(&dir)?);
    Ok((dir, record, earlier))
}

#[derive(Args)]
pub struct ListCommand {
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    added: FactArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: SelectionArgs,
}

impl ListCommand {
    pub fn execute(self) -> Result<Exit> {
        let config = self.config.load()?;
        let list = self.config.lists(&self.list)?.load()?;
        let request = Request::new(config, self.selection.into(), &self.added.facts)?;
        let expectations = Expectations::new(&list, chrono::Utc::now().date_naive());
        match Prepared::new(config, &request, &expectations)?.list() {
            Ok(tests) if tests.gaps.is_empty() => self.output.show(&tests).map(|()| Exit::Passed),
            Ok(tests) => self.output.show(&tests).map(|()| Exit::Incomplete),
            Err(error) => exit_for(error),
        }
    }
}
