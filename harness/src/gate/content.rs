//! What a checkout holds, as far as it can change a test's result.

use std::path::PathBuf;

use wildmatch::WildMatch;

use crate::config::{Config, DEFAULT_LIST};
use crate::error::{Error, Result};
use crate::known::names_a_file;
use crate::run::git;
use crate::text::{digest, shown};

/// A submodule's edits count whatever its settings say, but not what is built in it.
const SUBMODULES: &str = "--ignore-submodules=untracked";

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

    /// Whether a file can change a result. The lists cannot, since a run is only judged by them.
    fn counts(&self) -> impl Fn(&str) -> bool {
        let Config { known, suites, gate, .. } = self.config;
        let main = known.clone().or_else(|| std::path::absolute(DEFAULT_LIST).ok());
        let own = suites.iter().filter_map(|suite| suite.known.clone());
        let lists: Vec<_> = own.chain(main).collect();
        let ignored: Vec<_> = gate.ignore.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let config = self.config_file();
        move |name| {
            let path = self.top.join(name);
            path == config
                || !lists.contains(&path) && !ignored.iter().any(|pattern| pattern.matches(name))
        }
    }

    /// The tracked files that count, and are not as the commit has them.
    pub fn edited_files(&self) -> Result<Vec<String>> {
        let words = ["diff", SUBMODULES, "--no-renames", "--name-only", "-z", "HEAD", "--"];
        let (edited, counts) = (self.git(&words)?, self.counts());
        Ok(edited.split_terminator('\0').filter(|name| counts(name)).map(Into::into).collect())
    }

    fn describe_edit(&self, name: String) -> Result<String> {
        let path = self.top.join(&name);
        let state = match path.is_dir() {
            true => {
                let only = format!(":(literal){name}");
                let words = ["diff", SUBMODULES, "--no-ext-diff", "--submodule=diff", "HEAD", "--"];
                digest([self.git(&[&words[..], &[&only]].concat())?])
            }
            false => std::fs::read(path).map(|bytes| digest([bytes])).unwrap_or_default(),
        };
        Ok(format!("{name} {state}"))
    }

    /// A hash of the tracked files that count, as they are now.
    pub fn content(&self) -> Result<String> {
        let counts = self.counts();
        let tree = self.git(&["ls-tree", "-r", "-z", "HEAD"])?;
        let committed = tree
            .split_terminator('\0')
            .filter(|entry| entry.split_once('\t').is_none_or(|(_, name)| counts(name)));
        let edits = self.edited_files()?.into_iter().map(|name| self.describe_edit(name));
        let edits = edits.collect::<Result<Vec<_>>>()?;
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
        !names_a_file(revision)
            && self
                .git(&[&words[..], &[&file.to_string_lossy()]].concat())
                .is_ok_and(|names| !names.is_empty())
    }
}
