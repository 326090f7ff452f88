//! What a run is asked to do. The record keeps it, so that `--resume` does the same.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Hardware};
use crate::error::{At, Error, Result};
use crate::model::{Facts, Run};
use crate::shard::Shard;

/// In the cache. It holds the path of the latest run folder.
const LAST_RUN: &str = "last-run";

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Which tests")]
pub struct Selection {
    /// Take the suites of this scope [default: smoke]
    #[arg(long, value_name = "NAME")]
    pub scope: Option<String>,
    /// Of the scope's suites, only this one
    #[arg(long = "suite", value_name = "NAME")]
    pub suites: Vec<String>,
    /// Of a matrix, only the variants with these values
    #[arg(long = "variant", value_name = "NAME=VALUE,...")]
    pub variants: Vec<String>,
    /// Only the tests with this name, or `Class.name`
    #[arg(long = "test", value_name = "KEY", allow_hyphen_values = true)]
    pub tests: Vec<String>,
    /// Only the tests whose name holds this text, or matches this pattern
    #[arg(long = "filter", short = 'k', value_name = "PATTERN", allow_hyphen_values = true)]
    pub filters: Vec<String>,
    /// Only what failed unexpectedly or did not run in that run [default: the latest]
    #[arg(long, value_name = "RUN")]
    pub rerun_failed: Option<Option<PathBuf>>,
    /// Only the Ith of N parts, from 1
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
    /// An earlier run's folder, XML or JSON, by whose times shards are balanced
    #[arg(long, value_name = "FILE")]
    pub timings: Option<PathBuf>,
    /// Use the binaries that `harness pack` wrote, and do not build them
    #[arg(long, value_name = "DIR")]
    pub prebuilt: Option<PathBuf>,
    /// Leave out no optional suite for lack of this hardware
    #[arg(long, value_name = "HARDWARE")]
    pub require: Vec<Hardware>,
}

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "How they run")]
pub struct Tries {
    /// Run each test N times. Any failure stands
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub repeat: Option<u32>,
    /// Run an unexpected failure again, up to N times. If it then passes, it is flaky
    #[arg(long, value_name = "N", conflicts_with = "repeat")]
    pub retries: Option<u16>,
    /// Start no test after an unexpected failure
    #[arg(long)]
    pub fail_fast: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub config: PathBuf,
    pub selection: Selection,
    pub tries: Tries,
    pub jobs: Option<NonZeroU16>,
    pub facts: Facts,
}

impl Request {
    /// Its paths are absolute, since a run may be resumed from another folder.
    pub fn new(
        config: &Config,
        mut selection: Selection,
        facts: &[(String, String)],
    ) -> Result<Self> {
        if selection.rerun_failed == Some(None) {
            let last = std::fs::read_to_string(config.cache.join(LAST_RUN));
            let none = |_| Error("--rerun-failed: there is no earlier run; name one".into());
            selection.rerun_failed = Some(Some(last.map_err(none)?.into()));
        }
        let Selection { rerun_failed, timings, prebuilt, .. } = &mut selection;
        for path in rerun_failed.iter_mut().flatten().chain(timings).chain(prebuilt) {
            *path = std::path::absolute(&*path).at(path)?;
        }
        let facts = facts.iter().map(|(name, value)| (name.clone(), crate::secrets::hide(value)));
        Ok(Self {
            config: std::path::absolute(&config.file).at(&config.file)?,
            selection,
            facts: facts.collect(),
            ..Self::default()
        })
    }

    pub fn of(run: &Run) -> Result<Self> {
        let source = Path::new(&run.source);
        let cannot = "this run cannot be resumed: it is merged, or an earlier harness wrote it";
        serde_json::from_value(run.request.clone().ok_or(cannot).at(source)?).at(source)
    }
}

impl Selection {
    /// Whether the user asked for fewer tests than a scope has.
    pub fn is_narrowed(&self) -> bool {
        !self.tests.is_empty() || !self.filters.is_empty() || self.rerun_failed.is_some()
    }
}

/// Only `--rerun-failed` without a run needs it, so a failure stops nothing.
pub fn remember_as_latest(config: &Config, folder: &Path) {
    let file = config.cache.join(LAST_RUN);
    let _ = std::fs::create_dir_all(&config.cache)
        .and_then(|()| std::fs::write(file, folder.as_os_str().as_encoded_bytes()));
}
