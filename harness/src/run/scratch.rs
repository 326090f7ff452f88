//! A folder for the Python files that the harness carries, and for what runners write to it.

use std::path::{Path, PathBuf};

use super::adapters::pytest::PLUGIN;
use crate::error::{At, Result};
use crate::process::evidence::SITECUSTOMIZE;

pub struct Scratch(PathBuf);

impl Scratch {
    /// It is in the run folder, which a launcher's ranks can see, if PYTHONPATH can name that.
    pub fn create(run_folder: &Path) -> Result<Self> {
        let mut folder = run_folder.join("scratch");
        if folder.as_os_str().as_encoded_bytes().contains(&b':') {
            folder = tempfile::tempdir().at(&std::env::temp_dir())?.keep();
        }
        // A killed run leaves its own.
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder).at(&folder)?;
        let scratch = Self(folder);
        for (name, text) in PLUGIN.into_iter().chain([("sitecustomize.py", SITECUSTOMIZE)]) {
            std::fs::write(scratch.0.join(name), text).at(&scratch.0.join(name))?;
        }
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// New and empty, so that no report in it can be an earlier one.
    pub fn new_folder(&self) -> Result<tempfile::TempDir> {
        tempfile::tempdir_in(&self.0).at(&self.0)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
