//! Which list of known failures speaks for which suite.

use std::path::{Path, PathBuf};

use clap::Args;
use indexmap::IndexMap;

use crate::config::{Config, DEFAULT_LIST};
use crate::error::Result;
use crate::known::{self, List, Reach};

#[derive(Args)]
pub struct ListPlace {
    /// The list of known failures, for all suites [default: the config's, then known_failures.json]
    #[arg(long, value_name = "FILE")]
    pub known: Option<PathBuf>,
}

pub struct Lists {
    pub main: PathBuf,
    /// Whether it is an error if the main list is not there.
    is_main_named: bool,
    /// Each list that is some suites' own, with their names.
    own: IndexMap<PathBuf, Vec<String>>,
}

impl Lists {
    /// `known` takes the place of all the config's lists.
    pub fn new(known: Option<&Path>, config: Option<&Config>) -> Self {
        let config = config.filter(|_| known.is_none());
        let named = known.map(Path::to_owned).or_else(|| config?.known.clone());
        let mut own: IndexMap<_, Vec<_>> = IndexMap::new();
        for suite in config.iter().flat_map(|config| &config.suites) {
            if let Some(path) = suite.known.as_ref().filter(|path| Some(*path) != named.as_ref()) {
                own.entry(path.clone()).or_default().push(suite.name().to_owned());
            }
        }
        Self { is_main_named: named.is_some(), main: named.unwrap_or(DEFAULT_LIST.into()), own }
    }

    fn has_main(&self) -> bool {
        self.is_main_named || self.main.exists()
    }

    fn main_reach(&self) -> Reach {
        Reach::AllBut(self.own.values().flatten().cloned().collect())
    }

    /// Those that must be there, or are.
    pub fn paths(&self) -> Vec<PathBuf> {
        let main = self.has_main().then(|| self.main.clone());
        main.into_iter().chain(self.own.keys().cloned()).collect()
    }

    /// The list that judges `suite`.
    pub fn of_suite(&self, suite: Option<&str>) -> &Path {
        let is_own = |names: &Vec<String>| names.iter().any(|name| Some(&**name) == suite);
        self.own.iter().find(|(_, names)| is_own(names)).map_or(&self.main, |(path, _)| path)
    }

    /// The suites that the list at `path` judges.
    pub fn reach_of(&self, path: &Path) -> Reach {
        let file = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        match self.own.iter().find(|(own, _)| file(own) == file(path)) {
            Some((_, names)) => Reach::Only(names.clone()),
            None if file(&self.main) == file(path) => self.main_reach(),
            None => Reach::AllBut(Vec::new()),
        }
    }

    /// Without any list, no failure is known.
    pub fn load(&self) -> Result<List> {
        let main = self.has_main().then(|| List::load(&self.main));
        self.join(main.transpose()?.unwrap_or_default(), List::load)
    }

    /// The lists as `--against` names them. A file stands for the main list, a revision for all.
    pub fn load_earlier(&self, old: &str) -> Result<List> {
        let is_revision = !known::names_a_file(old) && !old.contains(':');
        let own = |path: &Path| {
            if is_revision { known::earlier_list(old, path) } else { List::load(path) }
        };
        self.join(known::earlier_list(old, &self.main)?, own)
    }

    fn join(&self, main: List, load: impl Fn(&Path) -> Result<List>) -> Result<List> {
        if self.own.is_empty() {
            return Ok(main);
        }
        let mut all = List::default();
        all.append(main, &self.main_reach());
        for (path, names) in &self.own {
            all.append(load(path)?, &Reach::Only(names.clone()));
        }
        Ok(all)
    }
}
