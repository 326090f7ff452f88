//! Finds the runs that `--base` names: a run, or the history's runs of a revision.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use crate::git::{self, ancestry::hash_of};
use crate::input;
use crate::store::history::{History, fingerprint};
use harness_triage::error::Result;
use harness_triage::evaluate::Base;
use harness_triage::history::{RunOrder, SuiteRecord, TestRecord};
use harness_triage::model::{Run, TestId};
use harness_triage::secrets;

/// How many first parents of a revision still say something about it.
const RECENT_ANCESTORS: usize = 100;

pub struct BaseSource {
    name: String,
    /// The value of `--base` for a resume, which may be elsewhere and later.
    pub resolved: String,
    /// The revision and its ancestors, oldest first.
    commits: Vec<String>,
    runs: Vec<Run>,
}

impl BaseSource {
    /// `dir` is in the checkout.
    pub fn find(name: &str, dir: &Path, history: Option<&History>) -> Result<Self> {
        let (path, revision) = (PathBuf::from(name), git::commit_of(dir, name));
        let mut this = Self {
            name: secrets::mask(name),
            resolved: name.into(),
            commits: Vec::new(),
            runs: Vec::new(),
        };
        match revision {
            // Otherwise a change could supply its own base, in which everything fails.
            Ok(_) if path.exists() => {
                let advice = format!("give --base ./{name} for the path, or {name}^0");
                bail!(Usage, "--base: {name} is both a git revision and a path; {advice}");
            }
            Ok(commit) => {
                this.commits = git::first_parents(dir, &commit, RECENT_ANCESTORS + 1)?;
                this.resolved = commit;
            }
            Err(_) if path.exists() => {
                this.runs = input::load(&path)?;
                this.resolved = std::path::absolute(&path).unwrap_or(path).display().to_string();
            }
            // A shallow clone may lack a commit of which the history has runs.
            Err(why) => {
                let stored = history.map(History::suite_records).transpose()?.unwrap_or_default();
                let mut hashes = stored.iter().filter_map(|suite| hash_of(suite));
                let is_hash = name.bytes().all(|byte| byte.is_ascii_hexdigit());
                let Some(commit) = hashes.find(|hash| is_hash && git::is_same_commit(hash, name))
                else {
                    bail!(Usage, "--base {name}: there is no such run, and {why}");
                };
                this.commits.push(commit.clone());
            }
        }
        Ok(this)
    }

    /// Adds those of `runs` that tested the base's revision. The history may not have them yet.
    pub fn add_runs_of_revision(&mut self, runs: &[Run]) {
        let tested = |run: &&Run| {
            run.stage.as_ref().is_some_and(|stage| Some(&stage.commit) == self.commits.last())
        };
        self.runs.extend(runs.iter().filter(tested).filter(|run| run.edits.is_none()).cloned());
    }

    /// The base's records of the tests that fail in `judged`, which are no part of their own base.
    pub fn read(&self, judged: &[Run], history: Option<&History>) -> Result<Base> {
        let results = judged.iter().flat_map(|run| &run.suites).flat_map(|suite| &suite.results);
        let failed: HashSet<&TestId> =
            results.filter(|(_, result)| result.outcome.is_failure()).map(|(id, _)| id).collect();
        // Two raw reports may have the same content, and so are one run only if they are one file.
        let identity = |run: &Run| (fingerprint(run), run.id.is_none().then(|| file(&run.source)));
        let mut seen: HashSet<_> = judged.iter().map(identity).collect();
        let given: Vec<_> = self.runs.iter().filter(|run| seen.insert(identity(run))).collect();
        let is_seen = |stored: &SuiteRecord| {
            let is_copy = |(hash, source): &(String, Option<PathBuf>)| {
                *hash == stored.fingerprint
                    && source.as_ref().is_none_or(|own| *own == file(&stored.source))
            };
            seen.iter().any(is_copy)
        };
        let mut base = Base { name: self.name.clone(), ..Base::default() };
        if let Some(history) = history.filter(|_| !self.commits.is_empty()) {
            let mut positions = HashMap::default();
            for suite in history.suite_records()? {
                let Some(hash) = hash_of(&suite).filter(|_| !is_seen(&suite)) else { continue };
                let find = || self.commits.iter().position(|own| git::is_same_commit(own, hash));
                let position = *positions.entry(hash.clone()).or_insert_with(find);
                match position {
                    Some(position) if suite.edits.is_none() => base.suites.push((position, suite)),
                    Some(_) => drop(base.edited.insert(suite.order)),
                    None => {}
                }
            }
            base.suites.sort_by_key(|(position, _)| *position);
            let suites: Vec<_> = base.suites.iter().map(|(_, suite)| suite.clone()).collect();
            base.records = history.past(&suites, |id| failed.contains(id))?;
        }
        for (serial, run) in (1..).zip(given) {
            for suite in &run.suites {
                let record = Rc::new(SuiteRecord {
                    id: -1 - base.suites.len() as i64,
                    order: RunOrder { serial: -serial, ..RunOrder::default() },
                    is_whole: run.problems.is_empty() && suite.problems.is_empty(),
                    // Another shard or report may have the tests that this one lacks.
                    lists_all: self.runs.len() == 1
                        && suite.shows_every_test()
                        && suite.unselected.is_empty(),
                    // The user has chosen this run, whatever it tested.
                    overrides: String::new(),
                    ..SuiteRecord::unstored(suite)
                });
                for (id, test) in suite.results.iter().filter(|(id, _)| failed.contains(id)) {
                    let test =
                        TestRecord::unstored((&record, suite), id, &test.outcome, test.seconds);
                    base.records.entry(id.clone()).or_default().push(test);
                }
                base.suites.push((self.commits.len().saturating_sub(1), record));
            }
        }
        Ok(base)
    }
}

fn file(source: &str) -> PathBuf {
    Path::new(source).canonicalize().unwrap_or(source.into())
}
