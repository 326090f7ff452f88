//! `replay` and `report`.

use std::path::PathBuf;

use clap::Args;

use super::inputs::{Allowance, Labels};
use super::output::Exit;
use super::triage::Judging;
use crate::output::console::say;
use crate::store::history::coverage::{Coverage, KnownClasses};
use harness_triage::error::Result;
use harness_triage::history::Roster;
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
    allowance: Allowance,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    judging: Judging,
}

impl Replay {
    pub fn execute(self) -> Result<Exit> {
        self.judging.reports.prepare()?;
        // Nobody waits for it if the list is broken.
        let runs = std::thread::spawn(move || self.labels.load(&self.paths));
        let lists = self.judging.lists()?;
        if self.judging.history.is_named() {
            self.judging.history.open(&self.judging.config)?;
        }
        let allowed = &self.allowance.allow_missing;
        // The history is read while the reports are.
        let classes = self.judging.with_coverage(allowed, |own| own.known_classes().map(Some));
        let runs = runs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let mut runs: Vec<_> = runs.into_iter().flatten().collect();
        let mut loss = None;
        match self.shard {
            None => {
                shard::require_whole_sets(&mut runs);
                if let Some(classes) = &classes {
                    loss =
                        self.judging.with_coverage(allowed, |own| compare(own, classes, &mut runs));
                }
            }
            Some(shard) if runs.iter().all(|run| run.shard == Some(shard)) => {}
            Some(shard) => {
                bail!(Usage, "--shard {shard}: not all of this is that shard");
            }
        }
        self.judging.judge_with(runs, &lists, None, Vec::from_iter(loss))
    }
}

/// A whole run of the harness was compared when it ran. Shards and raw reports have not been.
fn compare(coverage: &Coverage, classes: &KnownClasses, runs: &mut [Run]) -> Result<Option<Gap>> {
    coverage.mark_skips(runs.iter_mut().filter(|run| run.shard.is_some()))?;
    if !classes.may_be_lost_in(runs) {
        return Ok(None);
    }
    let mut reports = Roster::default();
    for run in runs.iter() {
        coverage.gather(run, &mut reports);
    }
    coverage.lack(&reports)
}

#[derive(Args)]
pub struct Report {
    /// The page
    #[arg(long, value_name = "FILE", default_value = "report.html", conflicts_with = "html")]
    out: PathBuf,
    #[command(flatten)]
    replay: Replay,
}

impl Report {
    pub fn execute(mut self) -> Result<Exit> {
        let page = self.replay.judging.reports.html.get_or_insert(self.out).clone();
        self.replay.execute().inspect(|_| say(&format!("Wrote {}", page.display())))
    }
}
