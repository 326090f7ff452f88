//! Writes the run directory of merged shards.

use std::path::{Path, PathBuf};

use crate::store::{junit, record};
use harness_triage::error::{At, Result};
use harness_triage::known::List;
use harness_triage::model::Run;

/// Refuses a merge if an entry depends on a fact that was dropped because the shards differ in it.
pub fn check_dropped_facts(list: &List, dropped: &[String]) -> Result<()> {
    for rule in &list.rules {
        if let Some(fact) = rule.entry.when.keys().find(|fact| dropped.contains(fact)) {
            let (key, advice) = (&rule.key, "`replay` judges each with its own facts");
            bail!(
                Usage,
                "the shards differ in {fact}, on which the entry for {key:?} depends; {advice}"
            );
        }
    }
    Ok(())
}

/// A shard's index and run directory. `None` for a shard in an archive.
pub fn shard_dir(run: &Run) -> Option<(usize, PathBuf)> {
    let source = Path::new(&run.source);
    Some((run.shard?.index, source.parent().filter(|_| source.is_file())?.to_owned()))
}

/// Writes the merged run and its shards' logs to `dir`, and reads the run back.
pub fn write(merged: &Run, shard_dirs: &[(usize, PathBuf)], dir: &Path) -> Result<Run> {
    for (index, from) in shard_dirs {
        let to = dir.join("shards").join(index.to_string());
        copy_logs(&from.join("logs"), &to.join("logs"))?;
        copy_logs(&from.join("setup"), &to.join("setup"))?;
    }
    record::write_run(merged, dir)?;
    let run = record::read_dir(dir)?;
    junit::write_junit(&run, &dir.join(junit::JUNIT)).map(|()| run)
}

/// Copies regular files only: a symlink in an untrusted shard could name any file on this node.
fn copy_logs(from: &Path, to: &Path) -> Result<()> {
    let entries = walkdir::WalkDir::new(from).follow_root_links(false).into_iter().flatten();
    for file in entries.filter(|entry| entry.file_type().is_file()) {
        let copy = to.join(file.path().strip_prefix(from).expect("found below it"));
        std::fs::create_dir_all(copy.parent().unwrap_or(to)).at(to)?;
        // An earlier release masked nothing in its logs.
        let log = std::fs::read(file.path()).at(file.path())?;
        std::fs::write(&copy, harness_triage::secrets::mask_part(&log, 0..log.len())).at(&copy)?;
    }
    Ok(())
}
