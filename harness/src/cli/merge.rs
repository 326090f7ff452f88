//! `merge`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::output::{Exit, complain};
use super::triage::TriageArgs;
use crate::config::Config;
use crate::files::display_path;
use crate::output::console::{say, warn};
use crate::store::{junit, record};
use crate::{input, runner};
use harness_triage::error::{At, Result};
use harness_triage::model::{GapKind, Run};
use harness_triage::shard;

#[derive(Args)]
pub struct Merge {
    /// The shards' run folders or XML, or folders and archives that hold them
    #[arg(required = true, value_name = "SHARD")]
    paths: Vec<PathBuf>,
    /// The folder of the whole run, which must be new or empty [default: a new one in the cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    triage: TriageArgs,
}

impl Merge {
    pub fn execute(self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let lists = self.triage.lists()?;
        let mut shards = Vec::new();
        for path in &self.paths {
            shards.extend(input::load(path)?);
        }
        let count = shard::check_fit(&mut shards)?;
        if let Some(missing) = shard::missing(shards.iter(), count) {
            // The shards that did arrive may show a failure, which outranks a missing shard.
            let Some(last) = shards.last_mut() else { bail!(Usage, "{missing}") };
            last.problems
                .push(GapKind::MissingShard.gap(format!("{missing}, so nothing is merged")));
            return self.triage.judge(shards, &lists);
        }
        let logs: Vec<_> = shards.iter().filter_map(own_dir).collect();
        let (mut whole, dropped) = shard::join(shards);
        self.triage.mark_skips(std::slice::from_mut(&mut whole));
        let is_dropped = |fact: &&String| dropped.contains(*fact);
        if let Some((rule, fact)) = lists
            .current
            .rules
            .iter()
            .find_map(|rule| Some((rule, rule.entry.when.keys().find(is_dropped)?)))
        {
            bail!(
                Usage,
                "the shards differ in {fact}, on which the entry for {:?} depends; `replay` judges each with its own facts",
                rule.key
            );
        } else if !dropped.is_empty() {
            warn(
                "the run lacks the facts in which its shards differ",
                Vec::from_iter(dropped).join(", "),
            );
        }
        let config = self.triage.config.load_if_any()?;
        let dir = runner::new_dir(self.out.as_deref(), &Config::cache(config).join("runs"))?;
        config.inspect(|config| runner::remember_as_latest(config, &dir));
        match write(&whole, &logs, &dir) {
            Ok(run) => self.triage.keep_and_judge(run, &lists),
            Err(error) => Ok(complain(&error, Exit::Incomplete)),
        }
    }
}

/// A shard's index and run directory. `None` for a shard in an archive.
fn own_dir(run: &Run) -> Option<(usize, PathBuf)> {
    let source = Path::new(&run.source);
    Some((run.shard?.index, source.parent().filter(|_| source.is_file())?.to_owned()))
}

fn write(whole: &Run, shards: &[(usize, PathBuf)], dir: &Path) -> Result<Run> {
    for (index, own) in shards {
        let place = dir.join("shards").join(index.to_string());
        ["logs", "setup"]
            .iter()
            .try_for_each(|name| copy_logs(&own.join(name), &place.join(name)))?;
    }
    record::write_whole(whole, dir)?;
    let run = record::read_dir(dir)?;
    junit::write_junit(&run, &dir.join(junit::JUNIT))?;
    say(&format!("The run is in {}", display_path(dir)));
    Ok(run)
}

/// Copies regular files only: a symlink in an untrusted shard could name any file on this node.
fn copy_logs(from: &Path, to: &Path) -> Result<()> {
    let entries = walkdir::WalkDir::new(from).follow_root_links(false).into_iter().flatten();
    for file in entries.filter(|entry| entry.file_type().is_file()) {
        let copy = to.join(file.path().strip_prefix(from).expect("found below it"));
        std::fs::create_dir_all(copy.parent().unwrap_or(to)).at(to)?;
        // An earlier release masked nothing in its logs.
        let log = std::fs::read(file.path()).at(file.path())?;
        std::fs::write(&copy, harness_triage::secrets::hide_part(&log, 0..log.len())).at(&copy)?;
    }
    Ok(())
}
