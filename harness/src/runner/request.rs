//! Completes a request from the config's stages and from earlier runs.

use std::path::PathBuf;

use crate::config::request::{Request, Selection, SourceOverride};
use crate::config::{Config, Hardware};
use crate::files::display_path;
use crate::store::recent::Recent;
use harness_triage::error::{At, Result};
use harness_triage::model::{Producer, Run, RunOptions, SuiteRun};
use harness_triage::secrets;

impl Request {
    /// Makes paths absolute, since a run may be resumed from another directory.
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
        if selection.record_calls == Some(false) && !selection.faults.is_empty() {
            bail!(
                Usage,
                "--inject counts the recorded calls, so it cannot have --record-calls=false"
            );
        }
        if selection.rerun_failed == Some(None) {
            let refuse = |why| error!(Usage, "--rerun-failed: {why}");
            selection.rerun_failed = Some(Some(Recent::Latest.find(Some(config)).map_err(refuse)?));
        }
        if let Some(Some(earlier)) = selection.rerun_failed.clone() {
            selection.inherit_options(&crate::input::load(&earlier)?).at(&earlier)?;
        }
        let Selection { rerun_failed, timings, prebuilt, libraries, baseline, .. } = &mut selection;
        for path in rerun_failed.iter_mut().flatten().chain(timings).chain(prebuilt) {
            *path = std::path::absolute(&*path).at(path)?;
        }
        for library in libraries.iter_mut().chain(baseline) {
            *library = library.canonicalize().at(library)?;
        }
        let facts = facts.iter().map(|(name, value)| (name.clone(), secrets::mask(value)));
        let config = std::path::absolute(&config.file).at(&config.file)?;
        Ok(Self { config, selection, facts: facts.collect(), ..Self::default() })
    }
}

impl Selection {
    pub fn run_options(&self) -> RunOptions {
        RunOptions {
            prebuilt: self.prebuilt.as_deref().map(display_path),
            virtual_gpus: self.virtual_gpus,
            libraries: self.libraries.iter().map(|file| display_path(file)).collect(),
            baseline: self.baseline.as_deref().map(display_path),
            source: self.source.as_ref().map(|source| secrets::mask(&source.to_string())),
            include_skipped: self.include_skipped,
            record_calls: self.record_calls,
            faults: self.faults.iter().map(ToString::to_string).collect(),
            ..RunOptions::default()
        }
    }

    /// Reuses the earlier library, source, GPUs and faults, since a pass on others would prove no fix.
    pub fn inherit_options(&mut self, earlier: &[Run]) -> Result<()> {
        let is_selected = |suite: &&SuiteRun| {
            self.suites.is_empty()
                || suite.name.as_ref().is_some_and(|name| self.suites.contains(name))
        };
        let mut libraries = indexmap::IndexSet::new();
        for suite in earlier.iter().flat_map(|run| &run.suites).filter(is_selected) {
            let Producer::Harness { options } = &suite.producer else { continue };
            let options = options.for_suite(&suite.facts);
            libraries.extend(options.libraries);
            self.include_skipped |= options.include_skipped;
            self.record_calls = self.record_calls.or(options.record_calls);
            if self.faults.is_empty() {
                self.faults =
                    options.faults.iter().map(|fault| fault.parse()).collect::<Result<_>>()?;
            }
            self.baseline = self.baseline.take().or(options.baseline.map(Into::into));
            self.virtual_gpus = self.virtual_gpus.or(options.virtual_gpus);
            if let (None, Some(source)) = (&self.source, options.source) {
                let refuse = |why| error!(Usage, "its --source {source}: {why}").caused_by(why);
                self.source = Some(source.parse::<SourceOverride>().map_err(refuse)?);
            }
        }
        if self.libraries.is_empty() {
            self.libraries.extend(libraries.into_iter().map(PathBuf::from));
        }
        Ok(())
    }

    /// Whether the user asked for fewer tests than a scope has.
    pub fn is_narrowed(&self) -> bool {
        !self.tests.is_empty() || !self.filters.is_empty() || self.rerun_failed.is_some()
    }
}
