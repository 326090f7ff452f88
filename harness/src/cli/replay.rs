//! `replay` and `report`.

use std::path::PathBuf;

use clap::Args;

use super::inputs::{CoverageArgs, LabelArgs};
use super::output::Exit;
use super::triage::TriageArgs;
use crate::output::console::say;
use crate::store::history::coverage::{Coverage, HistoryClasses};
use harness_triage::error::Result;
use harness_triage::history::SuiteTests;
use harness_triage::model::{Gap, Run, Shard};
use harness_triage::shard;

#[derive(Args)]
pub struct Replay {
    /// XML files, run folders, folders, .gz and .zip files, or - for standard input
    #[arg(required = true, value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    /// Judge this shard alone, as its run did. Otherwise all its set must be there
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    allowance: CoverageArgs,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    triage: TriageArgs,
}

impl Replay {
    pub fn execute(self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        // A plain thread, so that an error in the list is reported without waiting for the reports.
        let runs = std::thread::spawn(move || self.labels.load(&self.paths));
        let lists = self.triage.lists()?;
        if self.triage.history.is_named() {
            self.triage.history.open(&self.triage.config)?;
        }
        let allowed = &self.allowance.allow_missing;
        // Read the history while the other thread parses the reports.
        let classes = self.triage.with_coverage(allowed, |own| own.history_classes().map(Some));
        let runs = runs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let mut runs: Vec<_> = runs.into_iter().flatten().collect();
        let mut loss = None;
        match self.shard {
            None => {
                shard::require_whole_sets(&mut runs);
                if let Some(classes) = &classes {
                    loss =
                        self.triage.with_coverage(allowed, |own| compare(own, classes, &mut runs));
                }
            }
            Some(shard) if runs.iter().all(|run| run.shard == Some(shard)) => {}
            Some(shard) => {
                bail!(Usage, "--shard {shard}: not all of this is that shard");
            }
        }
        self.triage.judge_with(runs, &lists, None, Vec::from_iter(loss))
    }
}

/// Compares shards and raw reports with the history. Unsharded runs were compared when they ran.
fn compare(coverage: &Coverage, classes: &HistoryClasses, runs: &mut [Run]) -> Result<Option<Gap>> {
    coverage.mark_skips(runs.iter_mut().filter(|run| run.shard.is_some()))?;
    if !classes.may_be_lost_in(runs) {
        return Ok(None);
    }
    let mut reports = SuiteTests::default();
    for run in runs.iter() {
        coverage.gather(run, &mut reports);
    }
    coverage.shortfall(&reports)
}

#[derive(Args)]
pub struct ReportCommand {
    /// The page
    #[arg(long, value_name = "FILE", default_value = "report.html", conflicts_with = "html")]
    out: PathBuf,
    #[command(flatten)]
    replay: Replay,
}

impl ReportCommand {
    pub fn execute(mut self) -> Result<Exit> {
        let page = self.replay.triage.reports.html.get_or_insert(self.out).clone();
        self.replay.execute().inspect(|_| say(&format!("Wrote {}", page.display())))
    }
}
