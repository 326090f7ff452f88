//! What a checkout holds, as far as it can change a test's result.

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use crate::config::{Config, DEFAULT_LIST};
use crate::error::{Error, Result};
use crate::run::git;
use crate::text::{digest, shown};

pub struct Checkout<'a> {
    config: &'a Config,
    top: PathBuf,
    pub commit: String,
}

impl<'a> Checkout<'a> {
    pub fn of(config: &'a Config) -> Result<Self> {
        let ask = |what| git(&config.root, &["rev-parse", what]);
        match ask("--show-toplevel").zip(ask("HEAD")) {
            Some((top, commit)) => Ok(Self { config, top: top.into(), commit }),
            None => Err(Error(format!(
                "git finds no commit in {}, and a stage's run is known by the files that it tested",
                config.root.display()
            ))),
        }
    }

    fn git(&self, words: &[&str]) -> Result<String> {
        git(&self.top, words).ok_or_else(|| {
            Error(format!("`git {}` fails in {}", words.join(" "), shown(&self.top)))
        })
    }

    fn config_file(&self) -> PathBuf {
        self.config.root.join(self.config.file.file_name().unwrap_or_default())
    }

    /// A hash of the tracked files as they are now. It leaves out the lists, by which a run is
    /// only judged, and what the config says to ignore.
    pub fn content(&self) -> Result<String> {
        let Config { known, suites, gate, .. } = self.config;
        let main = known.clone().or_else(|| std::path::absolute(DEFAULT_LIST).ok());
        let own = suites.iter().filter_map(|suite| suite.known.clone());
        let lists: Vec<_> = own.chain(main).collect();
        let ignored: Vec<_> = gate.ignore.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let config = self.config_file();
        let counts = |name: &str| {
            let path = self.top.join(name);
            path == config
                || !lists.contains(&path) && !ignored.iter().any(|pattern| pattern.matches(name))
        };
        let tree = self.git(&["ls-tree", "-r", "-z", "HEAD"])?;
        let committed = tree
            .split_terminator('\0')
            .filter(|entry| entry.split_once('\t').is_none_or(|(_, name)| counts(name)));
        let edited = self.git(&["diff", "--no-renames", "--name-only", "-z", "HEAD", "--"])?;
        let edits = edited.split_terminator('\0').filter(|name| counts(name)).map(|name| {
            let bytes = std::fs::read(self.top.join(name));
            format!("{name} {}", bytes.map(|bytes| digest([bytes])).unwrap_or_default())
        });
        // The config need not be tracked.
        let parts = committed.map(str::to_owned).chain(edits).chain([self.config.text.clone()]);
        Ok(digest(parts))
    }

    /// The commit at which this one left `base`'s history.
    pub fn fork_point(&self, base: &str) -> Result<String> {
        self.git(&["merge-base", "--end-of-options", base, "HEAD"]).map_err(|_| {
            Error(format!(
                "this checkout lacks the history that it shares with {base}, which shows what \
                 the change adds to the list; fetch it, or give --against"
            ))
        })
    }

    /// False too if `revision` is none.
    pub fn has_other_config_than(&self, revision: &str) -> bool {
        let file = self.config_file();
        let words = ["diff", "--name-only", "--end-of-options", revision, "--"];
        !Path::new(revision).exists()
            && self
                .git(&[&words[..], &[&file.to_string_lossy()]].concat())
                .is_ok_and(|names| !names.is_empty())
    }
}
