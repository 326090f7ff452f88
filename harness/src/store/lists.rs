//! Finds and loads the list of known failures for each suite.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::list_file;
use crate::config::{Config, DEFAULT_LIST};
use crate::{files, git};
use harness_triage::error::Result;
use harness_triage::known::{List, Rule, SuiteScope};

pub struct Lists {
    pub main: PathBuf,
    /// Whether it is an error if the main list is not there.
    is_main_named: bool,
    /// The lists that suites have of their own, with those suites' names.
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

    fn main_scope(&self) -> SuiteScope {
        SuiteScope::AllBut(self.own.values().flatten().cloned().collect())
    }

    /// The lists that are configured or exist.
    pub fn paths(&self) -> Vec<PathBuf> {
        let main = self.has_main().then(|| self.main.clone());
        main.into_iter().chain(self.own.keys().cloned()).collect()
    }

    /// The list that judges `suite`.
    pub fn of_suite(&self, suite: Option<&str>) -> &Path {
        let is_own = |names: &Vec<String>| names.iter().any(|name| Some(&**name) == suite);
        self.own.iter().find(|(_, names)| is_own(names)).map_or(&self.main, |(path, _)| path)
    }

    /// The list that has `rule`, which [`Self::load`] gave.
    pub fn of_rule(&self, rule: &Rule) -> &PathBuf {
        let own = self.own.iter().find(|(_, names)| rule.is_in_scope(Some(&names[0])));
        own.map_or(&self.main, |(path, _)| path)
    }

    /// The suites that the list at `path` judges.
    pub fn scope_of(&self, path: &Path) -> SuiteScope {
        let file = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        match self.own.iter().find(|(own, _)| file(own) == file(path)) {
            Some((_, names)) => SuiteScope::Only(names.clone()),
            None if file(&self.main) == file(path) => self.main_scope(),
            None => SuiteScope::AllBut(Vec::new()),
        }
    }

    /// Without any list, no failure is known.
    pub fn load(&self) -> Result<List> {
        let main = self.has_main().then(|| list_file::load(&self.main));
        self.join(main.transpose()?.unwrap_or_default(), list_file::load)
    }

    /// The lists as `--against` names them. A file stands for the main list, a revision for all.
    pub fn load_earlier(&self, old: &str) -> Result<List> {
        let is_revision = !git::names_a_file(old) && !old.contains(':');
        let own = |path: &Path| {
            if is_revision { earlier_list(old, path) } else { list_file::load(path) }
        };
        self.join(earlier_list(old, &self.main)?, own)
    }

    fn join(&self, main: List, load: impl Fn(&Path) -> Result<List>) -> Result<List> {
        if self.own.is_empty() {
            return Ok(main);
        }
        let mut all = List::default();
        all.append(main, &self.main_scope());
        for (path, names) in &self.own {
            all.append(load(path)?, &SuiteScope::Only(names.clone()));
        }
        Ok(all)
    }
}

/// `old` is a path, a revision such as `origin/main`, or `REVISION:PATH`.
fn earlier_list(old: &str, current: &Path) -> Result<List> {
    let current = current.canonicalize().unwrap_or_else(|_| current.to_owned());
    let dir = current.parent().filter(|dir| dir.is_dir()).unwrap_or(Path::new("."));
    let git = |action: &[&str], object: &str| {
        git::bytes(git::command(dir), &[action, &["--end-of-options", object]].concat())
    };
    let revision = git(&["rev-parse", "--verify"], &format!("{old}^{{tree}}"));
    if git::names_a_file(old) {
        // Otherwise a change could supply its own earlier list, and hide the entries that it adds.
        if revision.is_ok() {
            let advice = format!("for the file, give --against ./{old}");
            bail!(Usage, "{old} is both a git revision and a file; {advice}");
        }
        return list_file::load(Path::new(old));
    }
    let unknown = |why| {
        error!(Usage, "--against {old}: there is no such file, and git has no such list: {why}")
            .caused_by(why)
    };
    let mut object = old.to_owned();
    if !old.contains(':') {
        revision.map_err(unknown)?;
        let name = current.file_name().unwrap_or_default().to_string_lossy();
        // The change that adds the first list has none before it.
        let words = ["--literal-pathspecs", "ls-tree", "--end-of-options", old, &name];
        if git::output(dir, &words).map_err(unknown)?.is_empty() {
            return Ok(List::default());
        }
        object += &format!(":./{name}");
    }
    let bytes = git(&["cat-file", "blob"], &object).map_err(unknown)?;
    List::parse(&files::decode(&bytes), &object)
}
