//! What `blame` keeps in the cache. A search's trials are a line each, so that it can go on later.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::evidence::Observation;
use super::target::Target;
use super::{Input, Options};
use crate::store::lock::{Access, Lock};
use harness_triage::error::{At, Result};
use harness_triage::model::TestId;

const FILE: &str = "trials.jsonl";
/// Marks a search that has ended, and so starts afresh the next time.
const FINISHED: &str = "finished";

/// The directory in the cache with all that `blame` keeps for one config.
pub struct StateDir {
    pub path: PathBuf,
    _lock: Lock,
}

impl StateDir {
    /// For the set-up steps that must not replace the user's results.
    pub fn cache(&self) -> PathBuf {
        self.path.join("cache")
    }

    pub fn lock(input: &Input) -> Result<Self> {
        let parent = input.config.cache.join("blame");
        let path = parent.join(input.config.path_hash());
        std::fs::create_dir_all(&path).at(&path)?;
        std::fs::write(parent.join(".gitignore"), "*\n").at(&parent)?;
        let lock = Lock::acquire(&path, Access::Exclusive, |_, waited| waited.as_secs() < 1);
        let busy =
            |why| error!(Usage, "another `blame` may be using this config: {why}").caused_by(why);
        Ok(Self { _lock: lock.map_err(busy)?, path })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub target: Target,
    pub revision: String,
    pub observation: Observation,
    /// The run directory, if there was a run.
    pub run: Option<String>,
    /// The suite's other tests that have the target's name.
    pub namesakes: Vec<TestId>,
    /// False if an earlier command made the trial.
    #[serde(skip)]
    pub is_fresh: bool,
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

    /// Forgets which revisions an earlier command could not test, since the cause may be gone.
    /// Returns whether there were any.
    pub fn forget_untestable(&mut self) -> bool {
        let is_old = |entry: &mut Entry| {
            !entry.is_fresh && matches!(entry.observation, Observation::Untestable(_))
        };
        self.entries.extract_if(.., is_old).count() > 0
    }

    pub fn finish(&self) -> Result<()> {
        std::fs::write(self.dir.join(FINISHED), "").at(&self.dir)
    }
}
