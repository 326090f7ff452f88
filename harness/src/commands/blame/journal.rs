//! The trials of a search for a commit, a line each, so that a stopped search can go on.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Options;
use super::evidence::Observation;
use super::target::Target;
use harness_triage::error::{At, Result};

const FILE: &str = "trials.jsonl";
/// Marks a search that has ended, and so starts afresh the next time.
const FINISHED: &str = "finished";

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub target: Target,
    pub revision: String,
    pub observation: Observation,
    /// The run directory, if there was a run.
    pub run: Option<String>,
}

pub struct Journal {
    dir: PathBuf,
    pub entries: Vec<Entry>,
}

impl Journal {
    /// `dir` is named after everything that can change a trial's outcome, except its revision.
    pub fn open(dir: PathBuf, Options { resume, restart, .. }: &Options) -> Result<Self> {
        if dir.exists() && (*restart || dir.join(FINISHED).exists() && !resume) {
            std::fs::remove_dir_all(&dir).at(&dir)?;
        }
        std::fs::create_dir_all(&dir).at(&dir)?;
        let _ = std::fs::remove_file(dir.join(FINISHED));
        // A line that a kill cut short costs one trial.
        let text = std::fs::read_to_string(dir.join(FILE)).unwrap_or_default();
        Ok(Self { dir, entries: text.lines().flat_map(serde_json::from_str).collect() })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        let (path, line) = (self.dir.join(FILE), format!("\n{}", serde_json::json!(entry)));
        self.entries.push(entry);
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|mut file| file.write_all(line.as_bytes())).at(&path)
    }

    pub fn finish(&self) -> Result<()> {
        std::fs::write(self.dir.join(FINISHED), "").at(&self.dir)
    }
}
