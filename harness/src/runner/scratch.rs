//! A directory for the harness's embedded files, and for what runners write back.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use super::adapters::pytest::PLUGIN;
use crate::hang::stacks::python::SITECUSTOMIZE;
use crate::preload;
use crate::sync::Locked;
use harness_triage::error::{At, Result};

const STARTUP_MODULES: [(&str, &str); 2] = [
    ("sitecustomize.py", SITECUSTOMIZE),
    ("harness_worktree.py", include_str!("harness_worktree.py")),
];

pub struct Scratch {
    dir: PathBuf,
    preload: OnceLock<Result<PathBuf>>,
    /// Directories of symlinks to files whose paths `LD_PRELOAD` cannot hold.
    links: Mutex<Vec<tempfile::TempDir>>,
}

impl Scratch {
    /// Uses the run directory, which a launcher's ranks can see, unless PYTHONPATH cannot hold it.
    pub fn create(run_dir: &Path) -> Result<Self> {
        let mut dir = run_dir.join("scratch");
        if dir.as_os_str().as_encoded_bytes().contains(&b':') {
            dir = tempfile::tempdir().at(&std::env::temp_dir())?.keep();
        }
        // A killed run leaves its scratch directory behind.
        let _ = std::fs::remove_dir_all(&dir);
        std::fs::create_dir_all(&dir).at(&dir)?;
        let scratch = Self { dir, preload: OnceLock::new(), links: Mutex::default() };
        for (name, text) in PLUGIN.into_iter().chain(STARTUP_MODULES) {
            std::fs::write(scratch.dir.join(name), text).at(&scratch.dir.join(name))?;
        }
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// The preload library, as `LD_PRELOAD` can name it.
    pub fn preload(&self) -> Result<PathBuf> {
        let write = || {
            let file = self.dir.join("libharness-preload.so");
            std::fs::write(&file, preload::image()?).at(&file)?;
            self.name_for_loader(&file)
        };
        self.preload.get_or_init(write).clone()
    }

    /// A path for `LD_PRELOAD`: `file` if possible, since a library finds its neighbours by path.
    pub fn name_for_loader(&self, file: &Path) -> Result<PathBuf> {
        if preload::can_name(file) {
            return Ok(file.to_owned());
        }
        let dir = tempfile::tempdir().at(&std::env::temp_dir())?;
        let link = dir.path().join("library.so");
        std::os::unix::fs::symlink(file, &link).at(&link)?;
        self.links.locked().push(dir);
        let why = "LD_PRELOAD cannot hold a space, `:` or `$`, which this path and TMPDIR have";
        preload::can_name(&link)
            .then_some(link)
            .ok_or_else(|| error!(InvalidData, "{why}"))
            .at(file)
    }

    /// A new, empty directory, so that no report in it can be stale.
    pub fn new_dir(&self) -> Result<tempfile::TempDir> {
        tempfile::tempdir_in(&self.dir).at(&self.dir)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.dir);
    }
}
