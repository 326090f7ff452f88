//! `blame`.

use std::path::PathBuf;

use clap::Args;

use super::Exit;
use super::options::{ConfigArgs, HistoryArgs, ListArgs, Output};
use crate::commands::blame::{self, Answer, Input, OrderAnswer};
use crate::config::Hardware;
use crate::config::request::Selection;
use crate::output::console::{eprint_line, warn};
use crate::supervisor::cancel;
use harness_triage::blame::DEFAULT_BUDGET;
use harness_triage::duration::Time;
use harness_triage::error::{ErrorKind, Result};
use harness_triage::evaluate::Expectations;

args_for! {
    SearchArgs => blame::Options {
        /// A test's name, `Class.name` or node id
        #[arg(value_name = "TEST")]
        test: String,
        /// A revision on which the test passed [default: the last one in the history]
        #[arg(long, value_name = "REV", help_heading = "Which commit")]
        good: Option<String>,
        /// A revision on which it fails [default: HEAD, or the source's]
        #[arg(long, value_name = "REV", help_heading = "Which commit")]
        bad: Option<String>,
        /// Search the commits of the suite's `source`, or of this clone of it
        #[arg(long, value_name = "DIR|URL", help_heading = "Which commit")]
        source: Option<Option<String>>,
        /// Search these libnccl or librccl files, the oldest first. A single one is used throughout
        #[arg(long = "library", value_name = "PATH", num_args = 1.., help_heading = "Which commit")]
        libraries: Vec<PathBuf>,
        /// Count every failure of the test, whatever its signature
        #[arg(long, help_heading = "Which commit")]
        any_failure: bool,
        /// Stop when the answer is this likely
        #[arg(long, value_name = "PERCENT", default_value = "95%", value_parser = parse_confidence)]
        #[arg(help_heading = "Which commit")]
        confidence: f64,
        /// Keep the runs of the same search, even if it has finished. A stopped one always does
        #[arg(long, help_heading = "Which commit")]
        resume: bool,
        /// Drop the runs of a stopped search
        #[arg(long, conflicts_with = "resume", help_heading = "Which commit")]
        restart: bool,
        /// Find the tests after or beside which it fails, and not a commit
        #[arg(long, conflicts_with_all = ["good", "bad", "source", "any_failure", "confidence", "resume", "restart"])]
        order: bool,
        /// The run in which the test failed [default: the latest such run]
        #[arg(long, value_name = "RUN")]
        from: Option<PathBuf>,
        /// Give each commit your copy of this file or directory, such as an ignored file or a new test
        #[arg(long, value_name = "PATH")]
        copy: Vec<PathBuf>,
        /// Stop after this many runs
        #[arg(long, value_name = "RUNS", default_value_t = DEFAULT_BUDGET)]
        #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
        budget: usize,
    }
}

/// Takes `95%`, `95` and `0.95`.
fn parse_confidence(text: &str) -> Result<f64> {
    let number = text.trim_end_matches('%').trim().parse::<f64>().ok();
    let share = number
        .map(|number| if number >= 1.0 || text.ends_with('%') { number / 100.0 } else { number });
    let share = share.filter(|share| (0.5..=0.9999).contains(share));
    share.ok_or_else(|| error!(Usage, "expected a percentage from 50% to 99.99%"))
}

#[derive(Args)]
pub struct BlameCommand {
    #[command(flatten)]
    search: SearchArgs,
    /// Stop after this long, such as 50m
    #[arg(long, value_name = "TIME")]
    deadline: Option<Time>,
    /// Print no progress, only the answer
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    history: HistoryArgs,
    #[command(flatten)]
    output: Output,
    #[command(
        flatten,
        next_help_heading = "How the test runs [default: as in the run in which it failed]"
    )]
    selection: TestArgs,
}

#[derive(Args)]
struct TestArgs {
    /// The scope that has the test [default: all]
    #[arg(long, value_name = "NAME")]
    scope: Option<String>,
    /// The suite that has the test
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// The matrix variant
    #[arg(long, value_name = "NAME=VALUE,...")]
    variant: Option<String>,
    /// Show one GPU to the test as N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    virtual_gpus: Option<u8>,
    /// Use the binaries that `harness pack` wrote
    #[arg(long, value_name = "DIR")]
    prebuilt: Option<PathBuf>,
    /// Start the test even if the list skips it
    #[arg(long)]
    include_skipped: bool,
}

impl BlameCommand {
    pub fn execute(self) -> Result<Exit> {
        let (config, list) = (self.config.load()?, self.config.lists(&self.list)?.load()?);
        let unusable = |error: &_| warn("the history is not used", error);
        let history = self.history.open(&self.config).inspect_err(unusable).unwrap_or_default();
        let (options, given): (blame::Options, _) = (self.search.into(), self.selection);
        let selection = Selection {
            scope: given.scope,
            suites: Vec::from_iter(given.suite),
            variants: Vec::from_iter(given.variant),
            virtual_gpus: given.virtual_gpus,
            prebuilt: given.prebuilt,
            include_skipped: given.include_skipped,
            libraries: Vec::from_iter(options.libraries.last().cloned()),
            // A suite that is left out would look like a test that does not exist.
            require: vec![Hardware::Gpu],
            ..Selection::default()
        };
        // The worktree must be removed on a signal too.
        cancel::catch_signals()?;
        self.deadline.into_iter().for_each(|Time(deadline)| cancel::after(deadline));
        let input = Input {
            options: &options,
            selection,
            config,
            expectations: &Expectations::new(&list, chrono::Utc::now().date_naive()),
            history: history.as_ref(),
            progress: &|line| _ = (!self.quiet).then(|| eprint_line(line)),
        };
        let is_answered = match options.order {
            true => blame::find_order(&input).and_then(|found| {
                use OrderAnswer::{Concurrent, FailsAlone, Flaky, Polluted};
                self.output
                    .show(&found)
                    .map(|()| matches!(found.answer, Polluted | Concurrent | FailsAlone | Flaky))
            }),
            false => blame::find_culprit(&input).and_then(|found| {
                self.output
                    .show(&found)
                    .map(|()| matches!(found.answer, Answer::Culprit | Answer::NoCommit))
            }),
        };
        match is_answered {
            Ok(true) => Ok(Exit::Passed),
            Ok(false) => Ok(Exit::Incomplete),
            Err(error) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Setup) => {
                Ok(super::report_error(&error, Exit::Incomplete))
            }
            Err(error) => Err(error),
        }
    }
}
