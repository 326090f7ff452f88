//! What a run is asked to do. The record keeps it, so that `--resume` does the same.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use clap::Args;
use serde::{Deserialize, Serialize};

use super::source::Origin;
use crate::config::{Config, Hardware};
use crate::error::{At, Error, Result};
use crate::model::{Facts, Run, SuiteRun};
use crate::secrets;
use crate::shard::Shard;
use crate::text::{digest, shown};
use crate::triage::Rot;

/// With these a run would test less, or something else, than the stage says.
const NOT_FOR_A_STAGE: [&str; 10] = [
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
];

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Which tests")]
pub struct Selection {
    /// Take this stage of the merge gate, whole
    #[arg(long, value_name = "NAME", conflicts_with_all = NOT_FOR_A_STAGE)]
    pub stage: Option<String>,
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
    /// Show one GPU to the tests as N, which they share
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub virtual_gpus: Option<u8>,
    /// Test this libnccl or librccl. With several, each suite runs on each
    #[arg(long = "library", value_name = "PATH")]
    pub libraries: Vec<PathBuf>,
    /// Compare `perf` suites with this library, in place of their own baseline
    #[arg(long, value_name = "PATH")]
    pub baseline: Option<PathBuf>,
    /// Take a suite's tests from this folder or git ref, in place of its `source`
    #[arg(long, value_name = "DIR|[URL#]REF")]
    pub source: Option<Origin>,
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

/// How the run is judged and kept.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub known: Option<PathBuf>,
    pub deny: Vec<Rot>,
    pub as_of: Option<NaiveDate>,
    pub history: Option<PathBuf>,
    pub no_history: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub config: PathBuf,
    pub selection: Selection,
    pub tries: Tries,
    pub jobs: Option<NonZeroU16>,
    pub facts: Facts,
    pub terms: Terms,
    /// A hash of what was not committed, before set-up.
    pub edits: Option<String>,
}

impl Request {
    /// Its paths are absolute, since a run may be resumed from another folder.
    pub fn new(
        config: &Config,
        mut selection: Selection,
        facts: &[(String, String)],
    ) -> Result<Self> {
        if let Some(name) = &selection.stage {
            let stage = config.stage(name)?;
            (selection.scope, selection.suites) = (Some(stage.scope.clone()), stage.suites.clone());
            selection.virtual_gpus = stage.virtual_gpus.map(Into::into);
            selection.require.extend(stage.needs_gpu().then_some(Hardware::Gpu));
        }
        if selection.rerun_failed == Some(None) {
            let last = std::fs::read_to_string(latest_run_file(config));
            let none = |_| Error("--rerun-failed: there is no earlier run; name one".into());
            selection.rerun_failed = Some(Some(last.map_err(none)?.into()));
        }
        if let Some(Some(earlier)) = selection.rerun_failed.clone() {
            selection.inherit_surroundings(&crate::report::load(&earlier)?).at(&earlier)?;
        }
        let Selection { rerun_failed, timings, prebuilt, libraries, baseline, .. } = &mut selection;
        for path in rerun_failed.iter_mut().flatten().chain(timings).chain(prebuilt) {
            *path = std::path::absolute(&*path).at(path)?;
        }
        for library in libraries.iter_mut().chain(baseline) {
            *library = library.canonicalize().at(library)?;
        }
        let facts = facts.iter().map(|(name, value)| (name.clone(), secrets::hide(value)));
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
    /// The options that give a test the same surroundings again.
    pub fn surroundings(&self) -> Vec<(&'static str, String)> {
        let prebuilt = self.prebuilt.iter().map(|folder| ("--prebuilt", shown(folder)));
        let gpus = self.virtual_gpus.map(|count| ("--virtual-gpus", count.to_string()));
        let libraries = self.libraries.iter().map(|file| ("--library", shown(file)));
        let baseline = self.baseline.iter().map(|file| ("--baseline", shown(file)));
        let source =
            self.source.iter().map(|origin| ("--source", secrets::hide(&origin.to_string())));
        prebuilt.chain(gpus).chain(libraries).chain(baseline).chain(source).collect()
    }

    /// A failure that passes on another library, source or GPU has not been mended.
    fn inherit_surroundings(&mut self, earlier: &[Run]) -> std::result::Result<(), String> {
        let is_selected = |suite: &&SuiteRun| {
            self.suites.is_empty()
                || suite.name.as_ref().is_some_and(|name| self.suites.contains(name))
        };
        let suites = earlier.iter().flat_map(|run| &run.suites).filter(is_selected);
        let options: indexmap::IndexSet<_> = suites.flat_map(SuiteRun::own_options).collect();
        let inherits_libraries = self.libraries.is_empty();
        for (name, value) in options {
            match name {
                "--library" if inherits_libraries => self.libraries.push(value.into()),
                "--baseline" => drop(self.baseline.get_or_insert(value.into())),
                "--virtual-gpus" => self.virtual_gpus = self.virtual_gpus.or(value.parse().ok()),
                "--source" if self.source.is_none() => {
                    self.source =
                        Some(value.parse().map_err(|why| format!("its --source {value}: {why}"))?);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether the user asked for fewer tests than a scope has.
    pub fn is_narrowed(&self) -> bool {
        !self.tests.is_empty() || !self.filters.is_empty() || self.rerun_failed.is_some()
    }
}

/// It holds the path of the latest run folder. Configs may share a cache.
fn latest_run_file(config: &Config) -> PathBuf {
    let file = config.root.join(config.file.file_name().unwrap_or_default());
    config.cache.join(format!("latest-{}", digest([file.as_os_str().as_encoded_bytes()])))
}

/// Only `--rerun-failed` without a run needs it, so a failure stops nothing.
pub fn remember_as_latest(config: &Config, folder: &Path) {
    let file = latest_run_file(config);
    let _ = std::fs::create_dir_all(&config.cache)
        .and_then(|()| std::fs::write(file, folder.as_os_str().as_encoded_bytes()));
}
