//! Remembers each config's last two runs, for commands that are given none.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::files::display_path;
use harness_triage::error::Result;

#[derive(Clone, Copy)]
pub enum Recent {
    Latest,
    Previous,
}

impl std::fmt::Display for Recent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Latest => "the latest run",
            Self::Previous => "the run before the latest",
        })
    }
}

impl Recent {
    /// The file that holds the path of the run's directory.
    fn file(self, config: &Config) -> PathBuf {
        let name = match self {
            Self::Latest => "latest",
            Self::Previous => "previous",
        };
        config.cache.join(format!("{name}-{}", config.path_hash()))
    }

    pub fn find(self, config: Option<&Config>) -> Result<PathBuf> {
        let stored = config.and_then(|config| std::fs::read(self.file(config)).ok());
        match stored.map(|path| PathBuf::from(OsString::from_vec(path))) {
            Some(dir) if dir.is_dir() => Ok(dir),
            Some(dir) => bail!(Usage, "{self}, {}, is gone; name a run", display_path(&dir)),
            None => bail!(Usage, "there is no earlier run to use as {self}; name one"),
        }
    }
}

/// A run does not need this, so a failure is ignored.
pub fn remember(config: &Config, dir: &Path) {
    let (latest, path) = (Recent::Latest.file(config), dir.as_os_str().as_encoded_bytes());
    let previous = Recent::Previous.file(config);
    // A directory that is used again no longer holds the run before.
    let _ = match std::fs::read(&latest).is_ok_and(|stored| stored == path) {
        true => std::fs::remove_file(previous),
        false => std::fs::rename(&latest, previous),
    };
    let _ = std::fs::create_dir_all(&config.cache).and_then(|()| std::fs::write(latest, path));
}
