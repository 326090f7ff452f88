//! The files of a checkout that can affect a test's result.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use super::edits::{Edit, Edits, entries};
use super::{Head, names_a_file};
use crate::config::{Config, DEFAULT_LIST};
use crate::git;
use harness_triage::error::Result;
use harness_triage::text::digest;

#[derive(Clone)]
pub struct Checkout<'a> {
    config: &'a Config,
    pub top: PathBuf,
    pub commit: String,
}

impl<'a> Checkout<'a> {
    /// `None` if the config is in no checkout, or in one without a commit.
    pub fn find(config: &'a Config) -> Result<Option<Self>> {
        Ok(git::head(&config.root)?.map(|Head { top, commit }| Self { config, top, commit }))
    }

    pub fn of(config: &'a Config) -> Result<Self> {
        let why = "a stage's run is known by the files that it tested";
        let missing = || error!(Git, "git finds no commit in {}, and {why}", config.root.display());
        Self::find(config)?.ok_or_else(missing)
    }

    /// A filter for the files that can change a result. Lists cannot, since they only judge a run.
    /// An ignored file can, if one of `links` leads to it and is not ignored itself.
    fn affects_results(&self, links: &[PathBuf]) -> impl Fn(&Path) -> bool + use<'_> {
        let Config { known, suites, gate, .. } = self.config;
        let main = known.clone().or_else(|| std::path::absolute(DEFAULT_LIST).ok());
        let per_suite = suites.iter().filter_map(|suite| suite.known.clone());
        let lists: Vec<_> = per_suite.chain(main).collect();
        let ignored: Vec<_> = gate.ignore.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let is_ignored = move |name: &Path| {
            ignored.iter().any(|pattern| pattern.matches(&name.to_string_lossy()))
        };
        let links = links.iter().filter(|link| !gate.ignore.is_empty() && !is_ignored(link));
        let targets = links.flat_map(|link| self.top.join(link).canonicalize());
        // A link to the top directory, or above it, names the project and not a test's input.
        let targets: Vec<_> = targets.filter(|target| !self.top.starts_with(target)).collect();
        let config = self.config.absolute_file();
        move |name| {
            let path = self.top.join(name);
            let is_linked = || targets.iter().any(|target| path.starts_with(target));
            path == config || !lists.contains(&path) && (!is_ignored(name) || is_linked())
        }
    }

    /// The files that affect results and differ from the commit.
    pub fn edits(&self) -> Result<Edits> {
        let mut edits = Edits::find(&self.top, &self.commit)?;
        let Config { cache, steps, .. } = self.config;
        let artifacts = steps.iter().filter_map(|step| step.artifact.as_ref());
        let mut built: Vec<_> = artifacts.map(|path| self.config.resolve(path)).collect();
        built.extend(Some(cache.clone()).filter(|cache| !self.top.starts_with(cache)));
        let is_built =
            |name: &Path| built.iter().any(|output| self.top.join(name).starts_with(output));
        let is_relevant = self.affects_results(&edits.links);
        edits.files.retain(|name, edit| is_relevant(name) && (edit.is_tracked || !is_built(name)));
        Ok(edits)
    }

    pub fn edited_files(&self) -> Result<Vec<String>> {
        Ok(self.edits()?.files.keys().map(|name| name.display().to_string()).collect())
    }

    /// A hash of the current files that affect results, whether committed or not.
    pub fn content(&self) -> Result<String> {
        let Edits { files, links } = self.edits()?;
        let listing = git::bytes(git::command(&self.top), &["ls-tree", "-r", "-z", &self.commit])?;
        let mut tree = BTreeMap::new();
        for entry in entries(&listing) {
            let mut fields = entry.splitn(2, |byte| *byte == b'\t');
            if let (Some(state), Some(name)) = (fields.next(), fields.next()) {
                tree.insert(OsStr::from_bytes(name), String::from_utf8_lossy(state));
            }
        }
        for (name, Edit { state, .. }) in &files {
            // A submodule's files are not in the tree, so their deletion must leave a trace.
            if tree.remove(name.as_os_str()).is_none() || !state.is_empty() {
                tree.insert(name.as_os_str(), state.into());
            }
        }
        let affects_results = self.affects_results(&links);
        let relevant = tree.iter().filter(|(name, _)| affects_results(name.as_ref()));
        let lines = relevant.map(|(name, state)| format!("{state}\t{}", name.display()));
        // The config need not be tracked.
        Ok(digest(lines.chain([self.config.text.clone()])))
    }

    /// The merge base of `HEAD` and `base`.
    pub fn fork_point(&self, base: &str) -> Result<String> {
        let lacks = format!("this checkout lacks the history that it shares with {base}");
        let why = "which shows what the change adds to the list; fetch it, or give --against";
        git::output(&self.top, &["merge-base", "--end-of-options", base, "HEAD"])
            .map_err(|source| error!(Git, "{lacks}, {why}").caused_by(source))
    }

    /// False if `revision` is not a git revision, and true if git cannot compare the configs.
    pub fn has_other_config_than(&self, revision: &str) -> bool {
        let (file, tree) = (self.config.absolute_file(), format!("{revision}^{{tree}}"));
        let args =
            ["diff", "--name-only", "--end-of-options", revision, "--", &file.to_string_lossy()];
        !names_a_file(revision)
            && git::output(&self.top, &["rev-parse", "--verify", "--end-of-options", &tree]).is_ok()
            && !git::output(&self.top, &args).is_ok_and(|names| names.is_empty())
    }
}
