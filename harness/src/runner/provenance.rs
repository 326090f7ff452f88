//! The commit and edits that a run tests. Shards, resumes, stages and packs must agree on them.

use std::path::{Path, PathBuf};

use super::event_sink::EventSink;
use super::pack::Pack;
use super::plan::RunPlan;
use crate::config::request::Request;
use crate::config::{Config, DEFAULT_LIST};
use crate::files::display_path;
use crate::git::checkout::Checkout;
use crate::git::edits::Edits;
use crate::store::record::Event;
use harness_triage::error::{Error, Result};
use harness_triage::model::{Run, StageRun};
use harness_triage::shard::split_fingerprint;
use harness_triage::text::digest;

const MAX_NAMED_FILES: usize = 10;

#[derive(Clone)]
pub struct Provenance<'a> {
    config: &'a Config,
    request: &'a Request,
    checkout: Option<Checkout<'a>>,
    /// Why there is no `checkout`, although the config is in one.
    git_error: Option<Error>,
    /// The edits before set-up.
    pub first_edits: Edits,
    pub stage: Option<StageRun>,
    /// What cannot be proved, in a run that needs no proof.
    warnings: Vec<String>,
}

impl<'a> Provenance<'a> {
    pub fn new(config: &'a Config, request: &'a Request, pack: Option<&Pack>) -> Result<Self> {
        let selection = &request.selection;
        let mut this = Self {
            config,
            request,
            checkout: None,
            git_error: None,
            first_edits: Edits::default(),
            stage: None,
            warnings: Vec::new(),
        };
        if let Err(error) = this.inspect_checkout() {
            this.warnings.push(format!("the run's commit is unknown, since {error}"));
            (this.checkout, this.git_error) = (None, Some(error));
        }
        if selection.shard.is_some() || pack.is_some() {
            this.require_git(if pack.is_some() { "--prebuilt" } else { "--shard" })?;
        }
        if let Some(name) = &selection.stage {
            let checkout = Checkout::of(config)?;
            let content = checkout.content()?;
            this.stage = Some(StageRun { name: name.clone(), content, commit: checkout.commit });
        }
        match pack.map(|pack| pack.check_content(this.checkout.as_ref())).transpose()?.flatten() {
            Some(warning) if this.stage.is_some() => {
                bail!(ContentMismatch, "{warning}, so it cannot prove a stage; pack again");
            }
            warning => this.warnings.extend(warning),
        }
        Ok(this)
    }

    fn inspect_checkout(&mut self) -> Result<()> {
        self.checkout = Checkout::find(self.config)?;
        self.first_edits = self.edits()?;
        Ok(())
    }

    fn require_git(&self, option: &str) -> Result<()> {
        let Some(why) = self.git_error.clone() else { return Ok(()) };
        Err(error!(Git, "{option} must know the commit and its edits, and {why}").caused_by(why))
    }

    pub fn commit(&self) -> Option<&str> {
        Some(&self.checkout.as_ref()?.commit)
    }

    /// The current edits, without those of the lists that judge this run.
    pub fn edits(&self) -> Result<Edits> {
        let Some(checkout) = &self.checkout else { return Ok(Edits::default()) };
        let per_suite = self.config.suites.iter().filter_map(|suite| suite.known.as_ref());
        let lists = per_suite.chain(&self.config.known).chain(&self.request.triage_options.known);
        let lists: Vec<PathBuf> = lists.flat_map(std::fs::canonicalize).collect();
        // The default list is in the current directory, which may differ for a resume.
        let is_default = |name: &Path| self.config.known.is_none() && name.ends_with(DEFAULT_LIST);
        let mut edits = checkout.edits()?;
        let is_list = |name: &Path| is_default(name) || lists.contains(&checkout.top.join(name));
        edits.files.retain(|name, _| !is_list(name));
        Ok(edits)
    }

    /// Equal between runs whose steps without `cache_on` build the same result. `None` if unknown.
    pub fn build_key(&self) -> Option<String> {
        let is_shard = self.request.selection.shard.is_some();
        // Shards' CI jobs differ in many variables, so only compiler settings count for them.
        let is_for_compiler = |name: &str| {
            ["CC", "CXX"].contains(&name) || name.ends_with("FLAGS") || name.starts_with("CMAKE_")
        };
        let affects_build = |name: &str| match is_shard {
            true => is_for_compiler(name),
            false => !name.ends_with("_VISIBLE_DEVICES"),
        };
        let mut variables = Vec::from_iter(std::env::vars_os());
        variables.retain(|(name, _)| affects_build(&name.to_string_lossy()));
        variables.sort();
        let content = (self.commit(), self.first_edits.hash());
        (is_shard || self.checkout.is_some())
            .then(|| digest([format!("{content:?} {variables:?}")]))
    }

    /// Fails unless the edits are those that `earlier` had before or after its set-up.
    pub fn check_resume(&self, earlier: &Run) -> Result<()> {
        self.require_git("--resume")?;
        let now = self.first_edits.hash();
        let fingerprints = earlier.suites.iter().filter_map(|suite| suite.fingerprint.as_ref());
        let mut tested = fingerprints.filter_map(|fingerprint| split_fingerprint(fingerprint).1);
        if now != self.request.edits && !tested.any(|tested| Some(tested) == now.as_deref()) {
            bail!(ContentMismatch, "{EDITED_SINCE}");
        }
        Ok(())
    }

    /// Records the warnings under `suite`, and the files that changed during the run.
    pub fn report(&self, sink: &EventSink, suite: &str, plan: &RunPlan) {
        let tested = &plan.edits;
        self.warnings.iter().for_each(|text| sink.warn(suite, text.clone()));
        let by_setup = self.first_edits.changed_in(tested);
        if self.stage.is_some() && !by_setup.is_empty() {
            let files = abbreviate(by_setup).join(", ");
            sink.warn(suite, format!("this stage's set-up changed {files}"));
        }
        let dir = plan.source_dirs.iter().find(|dir| dir.has_changed());
        let in_source = dir.map(|changed| format!("{}/", display_path(&changed.dir)));
        match self.edits().map(|now| [tested.changed_in(&now), Vec::from_iter(in_source)].concat())
        {
            Ok(files) if files.is_empty() => {}
            Ok(files) => sink.write(Event::Edited { files: abbreviate(files) }),
            Err(error) => sink.transient_problem(None, error),
        }
    }
}

pub const EDITED_SINCE: &str = "tracked files have been edited since, or untracked source files";

fn abbreviate(mut files: Vec<String>) -> Vec<String> {
    let more = files.drain(MAX_NAMED_FILES.min(files.len())..).count();
    files.extend((more > 0).then(|| format!("and {more} more")));
    files
}
