//! `replay`, `report` and `merge`, which judge existing runs.

use std::path::PathBuf;

use clap::Args;

use super::options::{CoverageArgs, LabelArgs};
use super::triage::TriageArgs;
use super::{Exit, report_error};
use crate::commands::merge;
use crate::config::Config;
use crate::files::display_path;
use crate::output::console::{eprint_line, warn};
use crate::store::recent;
use crate::{input, runner};
use harness_triage::error::Result;
use harness_triage::model::{GapKind, Shard};
use harness_triage::shard;

#[derive(Args)]
pub struct Replay {
    /// XML files, run directories, directories, .gz and .zip files, or - for standard input
    /// [default: the latest run]
    #[arg(value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    /// Judge only this shard, as its run did. By default all shards must be present
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    coverage: CoverageArgs,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    triage: TriageArgs,
}

impl Replay {
    pub fn execute(self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let paths = self.triage.config.or_latest_run(self.paths)?;
        // A plain thread, so that an error in the list is reported without waiting for the reports.
        let runs = std::thread::spawn(move || self.labels.load(&paths));
        let references = self.triage.references()?;
        if self.triage.history.is_named() {
            self.triage.history.open(&self.triage.config)?;
        }
        let allowed = &self.coverage.allow_missing;
        // Read the history while the other thread parses the reports.
        let classes = self.triage.with_coverage(allowed, |past| past.history_classes().map(Some));
        let runs = runs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let mut runs: Vec<_> = runs.into_iter().flatten().collect();
        let mut gap = None;
        if let Some(shard) = self.shard {
            if runs.iter().any(|run| run.shard != Some(shard)) {
                bail!(Usage, "--shard {shard}: the input has results that are not from that shard");
            }
        } else {
            shard::require_whole_sets(&mut runs);
            if let Some(classes) = &classes {
                gap = self.triage.with_coverage(allowed, |past| past.compare(classes, &mut runs));
            }
        }
        self.triage.judge(runs, &references, None, Vec::from_iter(gap))
    }
}

#[derive(Args)]
pub struct ReportCommand {
    /// The HTML file to write
    #[arg(long, value_name = "FILE", default_value = "report.html", conflicts_with = "html")]
    out: PathBuf,
    #[command(flatten)]
    replay: Replay,
}

impl ReportCommand {
    pub fn execute(mut self) -> Result<Exit> {
        let page = self.replay.triage.reports.html.get_or_insert(self.out).clone();
        self.replay.execute().inspect(|_| eprint_line(&format!("Wrote {}", page.display())))
    }
}

#[derive(Args)]
pub struct Merge {
    /// The shards' run directories or XML, or directories and archives that contain them
    #[arg(required = true, value_name = "SHARD")]
    paths: Vec<PathBuf>,
    /// The directory of the whole run, which must be new or empty [default: a new one in the cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    triage: TriageArgs,
}

impl Merge {
    pub fn execute(self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let references = self.triage.references()?;
        let mut shards = Vec::new();
        for path in &self.paths {
            shards.extend(input::load(path)?);
        }
        let count = shard::validate_set(&mut shards)?;
        if let Some(missing) = shard::missing(shards.iter(), count) {
            // The shards that did arrive may show a failure, which outranks a missing shard.
            let Some(last) = shards.last_mut() else { bail!(Usage, "{missing}") };
            let gap = GapKind::MissingShard.gap(format!("{missing}, so nothing is merged"));
            last.problems.push(gap);
            return self.triage.judge(shards, &references, None, Vec::new());
        }
        let shard_dirs: Vec<_> = shards.iter().filter_map(merge::shard_dir).collect();
        let (mut merged, dropped) = shard::join(shards);
        self.triage.mark_skips(std::slice::from_mut(&mut merged));
        let dropped = Vec::from_iter(dropped);
        merge::check_dropped_facts(&references.list, &dropped)?;
        if !dropped.is_empty() {
            warn("the run lacks the facts in which its shards differ", dropped.join(", "));
        }
        let config = self.triage.config.load_if_any()?;
        let dir = runner::new_dir(self.out.as_deref(), &Config::cache(config).join("runs"))?;
        config.inspect(|config| recent::remember(config, &dir));
        let written = merge::write(&merged, &shard_dirs, &dir);
        match written.inspect(|_| eprint_line(&format!("The run is in {}", display_path(&dir)))) {
            Ok(run) => self.triage.store_and_judge(run, &references),
            Err(error) => Ok(report_error(&error, Exit::Incomplete)),
        }
    }
}
