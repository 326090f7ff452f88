//! The temporary checkout in which `blame` builds and tests commits.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::journal::StateDir;
use super::{Input, virtualenv};
use crate::config::Config;
use crate::config::request::Selection;
use crate::git::checkout::Checkout;
use crate::git::edits::Edits;
use crate::{files, git};
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

pub const ADVICE: &str = "A worktree has no file that git ignores. Have a set-up step build \
    what the test needs, or name it with --copy.";

/// Has `sitecustomize.py` import from the worktree what an editable install has in the checkout.
const REDIRECT: &str = "HARNESS_WORKTREE";
const PREFIX: &str = ".harness-blame-";
const VIRTUAL_ENV: &str = "VIRTUAL_ENV";
const CARGO_TARGET: &str = "CARGO_TARGET_DIR";
/// With these, git in the worktree would act on the user's `HEAD` and index.
const GIT_VARIABLES: [&str; 3] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"];

pub struct Worktree<'a> {
    user_config: &'a Config,
    user_top: PathBuf,
    /// Whether the user's config has no uncommitted edits, so that each commit's own one applies.
    is_config_committed: bool,
    /// The user's files that go into each commit that lacks them, relative to the top.
    pub untracked: Vec<PathBuf>,
    /// The files that `--copy` names, which replace each commit's own.
    pub copied: Vec<PathBuf>,
    /// The tracked files that the user has edited.
    pub edited: Vec<PathBuf>,
    top: PathBuf,
    cache: PathBuf,
    config: Option<Config>,
    /// The files after set-up, before any test ran.
    files: RefCell<Option<HashSet<PathBuf>>>,
    dir: TempDir,
}

impl<'a> Worktree<'a> {
    pub fn create(
        input: &Input<'a>,
        checkout: &Checkout,
        state: &StateDir,
        selection: &Selection,
    ) -> Result<Self> {
        if let Some(name) = GIT_VARIABLES.iter().find(|name| std::env::var_os(name).is_some()) {
            bail!(
                Usage,
                "{name} is set, as in a git hook; unset it, since `blame` makes a worktree"
            );
        }
        let (config, user_top) = (input.config, checkout.top.canonicalize().at(&checkout.top)?);
        // Below the checkout, pytest and cargo would find its settings. But other nodes see no
        // temporary directory.
        let has_launcher = config.suites.iter().any(|suite| {
            !suite.launcher.is_empty() && selection.suites.iter().all(|name| name == suite.name())
        });
        let parent = if has_launcher { state.path.clone() } else { std::env::temp_dir() };
        let parent = parent.canonicalize().at(&parent)?;
        let dir = tempfile::Builder::new().prefix(PREFIX).tempdir_in(&parent).at(&parent)?;
        // A killed search has left its worktree. The lock on `state` shows that none is running.
        let link = state.path.join("worktree");
        let is_ours = |old: &PathBuf| {
            old.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
        };
        let _ = link.read_link().ok().filter(is_ours).map(std::fs::remove_dir_all);
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(dir.path(), &link).at(&link)?;
        let Edits { files, .. } = checkout.edits()?;
        let names = |is_tracked| {
            let own = files.iter().filter(move |(_, edit)| edit.is_tracked == is_tracked);
            own.map(|(name, _)| name.clone())
        };
        let mut copied: Vec<PathBuf> = Vec::new();
        for path in &input.options.copy {
            path.symlink_metadata().at(path)?;
            let path = std::path::absolute(path).at(path)?;
            let parent = path.parent().unwrap_or(&path).canonicalize().at(&path)?;
            let inside = parent
                .strip_prefix(&user_top)
                .map_err(|_| "--copy: this is outside the checkout")
                .at(&path)?;
            let all =
                WalkDir::new(user_top.join(inside).join(path.file_name().unwrap_or_default()));
            let all = all.into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
            copied.extend(
                all.filter_map(|entry| Some(entry.path().strip_prefix(&user_top).ok()?.into())),
            );
        }
        Ok(Self {
            user_config: config,
            is_config_committed: !names(true)
                .any(|name| user_top.join(name) == config.absolute_file()),
            untracked: names(false).filter(|name| !copied.contains(name)).collect(),
            copied,
            edited: names(true).collect(),
            top: dir.path().join(user_top.file_name().unwrap_or("checkout".as_ref())),
            user_top,
            cache: state.cache(),
            config: None,
            files: RefCell::default(),
            dir,
        })
    }

    /// Also removes the files that tests have made, which could decide a later trial. `is_usable`
    /// says whether a commit's own config has the suite.
    pub fn check_out(&mut self, commit: &str, is_usable: impl Fn(&Config) -> bool) -> Result<()> {
        self.config = None;
        if let Some(kept) = self.files.take() {
            for path in self.all_files().filter(|path| !kept.contains(path)).collect::<Vec<_>>() {
                let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
            }
        }
        git::worktree::check_out(&self.user_top, &self.top, commit)?;
        let is_missing = |name: &&PathBuf| self.top.join(name).symlink_metadata().is_err();
        for name in self.untracked.iter().filter(is_missing).chain(&self.copied) {
            copy(&self.user_top.join(name), &self.top.join(name)).at(name)?;
        }
        for (base, overlay) in self.virtualenvs().iter().filter(|(_, overlay)| !overlay.exists()) {
            virtualenv::make_overlay(base, overlay)?;
        }
        self.config = Some(self.load_config(is_usable)?);
        Ok(())
    }

    /// Gives the commit that is checked out the user's edits.
    pub fn apply_edits(&self) -> Result<()> {
        let apply = |name: &PathBuf| copy(&self.user_top.join(name), &self.top.join(name)).at(name);
        self.edited.iter().try_for_each(apply)
    }

    fn moved(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.user_top).map_or(path.to_owned(), |rest| self.top.join(rest))
    }

    /// A commit may break a test through the config, so its own is used if it can be.
    fn load_config(&self, is_usable: impl Fn(&Config) -> bool) -> Result<Config> {
        let (user, file) = (self.user_config, self.moved(&self.user_config.absolute_file()));
        let root = self.moved(&user.root);
        std::fs::create_dir_all(&root).at(&root)?;
        let own = files::read(&file).and_then(|text| Config::from_text(text, &file)).ok();
        let own = own.filter(|own| self.is_config_committed && is_usable(own));
        let mut config = own.map_or_else(|| Config::from_text(user.text.clone(), &file), Ok)?;
        config.borrow_from(user, &self.user_top, &self.cache);
        // These may be next to the checkout, where the worktree has nothing.
        let paths = config.suites.iter_mut().flat_map(|suite| {
            suite.library.iter_mut().chain(suite.source.as_mut().map(|source| &mut source.git))
        });
        for path in paths {
            let real = user.resolve(path.trim_start_matches("{root}/").as_ref()).canonicalize();
            if let Some(real) = real.ok().filter(|real| !real.starts_with(&self.user_top)) {
                *path = real.display().to_string();
            }
        }
        Ok(config)
    }

    /// Each of the user's virtualenvs, with the path of its overlay.
    fn virtualenvs(&self) -> BTreeMap<PathBuf, PathBuf> {
        let config = self.user_config;
        let dirs = config.suites.iter().map(|suite| config.resolve(&suite.dir));
        let dirs = dirs.chain([self.user_top.clone(), config.root.clone()]);
        let inside = dirs.flat_map(std::fs::read_dir).flatten().flatten().map(|entry| entry.path());
        let all = inside.chain(std::env::var_os(VIRTUAL_ENV).map(PathBuf::from));
        let overlay = |(number, base): (usize, PathBuf)| match self.moved(&base) {
            moved if moved == base => (base, self.dir.path().join(format!("virtualenv-{number}"))),
            moved => (base, moved),
        };
        all.filter(|dir| virtualenv::is_virtualenv(dir)).enumerate().map(overlay).collect()
    }

    /// The config of the commit that is checked out.
    pub fn config(&self) -> Option<&Config> {
        self.config.as_ref()
    }

    pub fn variables(&self) -> BTreeMap<String, OsString> {
        let caches = ["setup", "sources", "blame"].map(|name| self.user_config.cache.join(name));
        let paths = [&self.user_top, &self.top].into_iter().chain(&caches);
        let paths: Vec<_> = paths.map(|path| path.as_os_str()).collect();
        let mut variables = BTreeMap::from([(REDIRECT.into(), paths.join("\n".as_ref()))]);
        let overlays = self.virtualenvs();
        let in_overlay = |path: PathBuf| {
            let moved = overlays
                .iter()
                .find_map(|(base, own)| Some(own.join(path.strip_prefix(base).ok()?)));
            moved.map_or(path, |moved| moved.components().collect())
        };
        for (name, paths) in
            ["PATH", VIRTUAL_ENV].iter().filter_map(|name| Some((name, std::env::var_os(name)?)))
        {
            let moved = std::env::join_paths(std::env::split_paths(&paths).map(in_overlay));
            variables.extend(moved.map(|moved| (name.to_string(), moved)));
        }
        // cargo would take an old commit's build there for the checkout's.
        if std::env::var_os(CARGO_TARGET).is_some() {
            variables.insert(CARGO_TARGET.into(), self.top.join("target").into());
        }
        variables
    }

    /// Changes if one of the copied files does.
    pub fn fingerprint(&self) -> String {
        let state = |name: &PathBuf| {
            let metadata = self.user_top.join(name).metadata().ok();
            format!("{name:?} {:?}", metadata.map(|own| (own.len(), own.modified().ok())))
        };
        digest(self.untracked.iter().chain(&self.copied).map(state))
    }

    /// Notes which files exist before a commit's first test.
    pub fn note_files(&self) {
        self.files.borrow_mut().get_or_insert_with(|| self.all_files().collect());
    }

    fn all_files(&self) -> impl Iterator<Item = PathBuf> {
        let walk =
            |dir| WalkDir::new(dir).into_iter().filter_entry(|entry| entry.file_name() != ".git");
        let dirs = [self.dir.path().to_owned(), self.cache.join("setup")];
        dirs.into_iter().flat_map(walk).flatten().map(walkdir::DirEntry::into_path)
    }
}

/// Makes `to` what `from` is: a file, a symbolic link, or nothing.
fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    let _ = std::fs::remove_file(to);
    std::fs::create_dir_all(to.parent().unwrap_or(to))?;
    match from.read_link() {
        Ok(target) => std::os::unix::fs::symlink(target, to),
        Err(_) if from.is_file() => std::fs::copy(from, to).map(drop),
        Err(_) => Ok(()),
    }
}
