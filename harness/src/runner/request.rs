//! Completes a request from the config's stages and from earlier runs.

use std::path::{Path, PathBuf};

use crate::config::request::{Request, Selection};
use crate::config::{Config, Hardware};
use crate::files::shown;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Run, SuiteRun};
use harness_triage::secrets;
use harness_triage::text::digest;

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
            selection.inherit_surroundings(&crate::input::load(&earlier)?).at(&earlier)?;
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
