//! What a search runs over: the checkout's commits, those of a suite's source, or libraries.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;
use tempfile::TempDir;

use super::last_good::Past;
use super::target::Recorded;
use super::{Input, Options};
use crate::commands::gate::short_hash;
use crate::config::request::Selection;
use crate::config::{DEFAULT_SCOPE, Suite};
use crate::git::{self, checkout::Checkout};
use crate::runner::{Progress, Setup};
use harness_triage::error::{At, Result};
use harness_triage::model::{COMMIT, SOURCE_COMMIT};
use harness_triage::secrets;

/// git's own limit for `--max-count`.
const ALL_COMMITS: usize = i32::MAX as usize;

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Searched {
    Commits,
    /// The commits of the suite's `source`.
    Source,
    Libraries,
}

pub struct Revisions {
    pub kind: Searched,
    /// A repository that has the commits.
    repository: PathBuf,
    /// Where a source's commits are fetched from.
    pub url: Option<String>,
    pub bad: String,
    /// Each runs from a good revision to the bad one. The next is for a test that is flaky on the
    /// first one's good revision.
    pub ranges: Vec<Vec<String>>,
    /// The commit that `--good` names. It starts the range only if it is a first parent.
    pub named_good: Option<String>,
    _clone: Option<TempDir>,
}

impl Revisions {
    fn new(kind: Searched, repository: PathBuf, bad: String) -> Self {
        let (url, ranges, named_good, _clone) = Default::default();
        Self { kind, repository, url, bad, ranges, named_good, _clone }
    }

    pub fn find(
        input: &Input,
        selection: &Selection,
        recorded: Option<&Recorded>,
        past: &Past,
    ) -> Result<Self> {
        let Options { good, bad, source, libraries, .. } = input.options;
        if libraries.len() > 1 {
            return Self::of_libraries(input.options);
        }
        let (checkout, sourced) =
            (Checkout::find(input.config)?, sourced_suites(input, selection)?);
        let lacks = |name: &String| {
            checkout.as_ref().is_none_or(|own| git::commit_of(&own.top, name).is_err())
        };
        let is_upstream =
            good.as_ref().map_or_else(|| bad.is_none() && past.only_source_changed(), lacks);
        let mut this = match checkout {
            _ if source.is_some() || is_upstream && !sourced.is_empty() => {
                Self::of_source(input, &sourced, recorded, past)?
            }
            Some(Checkout { top, .. }) => {
                let bad = git::commit_of(&top, bad.as_deref().unwrap_or("HEAD"))?;
                Self::new(Searched::Commits, top, bad)
            }
            None => bail!(
                Usage,
                "{} is in no git checkout, so there are no commits to search",
                input.config.file.display()
            ),
        };
        let goods = match good {
            Some(good) => vec![this.commit_of(good)?],
            None => {
                let fact = if this.kind == Searched::Source { SOURCE_COMMIT } else { COMMIT };
                past.good_commits(
                    fact,
                    &git::first_parents(&this.repository, &this.bad, ALL_COMMITS)?,
                )
            }
        };
        if goods.is_empty() {
            let (test, bad) = (&input.options.test, short_hash(&this.bad));
            bail!(
                Usage,
                "the history has no pass of {test} on a commit before {bad}; name one with --good"
            );
        }
        this.named_good = good.as_ref().map(|_| goods[0].clone());
        this.ranges = goods.iter().map(|good| this.range_from(good)).collect::<Result<_>>()?;
        Ok(this)
    }

    fn of_libraries(Options { good, bad, source, libraries, .. }: &Options) -> Result<Self> {
        if good.is_some() || bad.is_some() || source.is_some() {
            bail!(
                Usage,
                "several --library files are searched in place of commits; leave out --good, --bad and --source"
            );
        }
        let mut files = indexmap::IndexSet::new();
        for path in libraries {
            if !files.insert(path.canonicalize().at(path)?.display().to_string()) {
                return Err("--library names this twice").at(path);
            }
        }
        let files = Vec::from_iter(files);
        let bad = files[files.len() - 1].clone();
        Ok(Self { ranges: vec![files], ..Self::new(Searched::Libraries, PathBuf::new(), bad) })
    }

    fn of_source(
        input: &Input,
        sourced: &[&Suite],
        recorded: Option<&Recorded>,
        past: &Past,
    ) -> Result<Self> {
        let Input { config, options, .. } = input;
        let (suite, source) =
            match sourced.first().and_then(|suite| Some((suite, suite.source.as_ref()?))) {
                Some(found) if sourced.len() == 1 => found,
                Some(_) => bail!(Usage, "several suites have a `source`; choose one with --suite"),
                None => bail!(Usage, "--source: none of these suites has a `source`"),
            };
        let (variants, progress) = (suite.variants(), Progress::quiet());
        let is_wanted = |name: &Option<String>| match recorded {
            Some(recorded) => *name == recorded.target.variant,
            None => name.as_ref() == input.selection.variants.first(),
        };
        let variant =
            variants.iter().find(|variant| is_wanted(&variant.name)).unwrap_or(&variants[0]);
        let environment =
            Setup::new(config, None, PathBuf::new(), &progress).environment(variant, None);
        let given = options.source.clone().flatten();
        let base = if given.is_some() { Path::new(".") } else { &config.root };
        let url = given.unwrap_or_else(|| environment.expand(&source.git));
        let (repository, url, clone) = match base.join(&url).canonicalize() {
            Ok(dir) => (dir.clone(), dir.display().to_string(), None),
            Err(_) => {
                (input.progress)(&format!("fetching the commits of {url}"));
                let clone = tempfile::tempdir().at(&std::env::temp_dir())?;
                git::output(
                    clone.path(),
                    &["clone", "--quiet", "--bare", "--filter=tree:0", "--", &url, "."],
                )?;
                (clone.path().to_owned(), url, Some(clone))
            }
        };
        let failing =
            recorded.map_or(past.failing_source(), |own| own.suite().facts.get(SOURCE_COMMIT));
        let bad = options
            .bad
            .clone()
            .or(failing.cloned())
            .unwrap_or_else(|| environment.expand(&source.revision));
        let mut this =
            Self { url: Some(url), _clone: clone, ..Self::new(Searched::Source, repository, bad) };
        this.bad = this.commit_of(&this.bad)?;
        Ok(this)
    }

    fn commit_of(&self, revision: &str) -> Result<String> {
        git::commit_of(&self.repository, revision).map_err(|why| match &self.url {
            Some(url) => error!(Usage, "the source {url} has no commit {revision}").caused_by(why),
            None => why,
        })
    }

    /// The first parents of the bad commit, back to the first one that `good` contains.
    fn range_from(&self, good: &str) -> Result<Vec<String>> {
        let mut range =
            git::first_parents(&self.repository, &format!("{good}..{}", self.bad), ALL_COMMITS)?;
        let (good, bad) = (short_hash(good), short_hash(&self.bad));
        let Some(oldest) = range.first() else {
            bail!(Usage, "the bad commit {bad} is not after the good commit {good}");
        };
        let unrelated = |why| {
            let advice = "if the clone is shallow, fetch more";
            error!(Usage, "the commits {good} and {bad} share no history; {advice}").caused_by(why)
        };
        range
            .insert(0, git::commit_of(&self.repository, &format!("{oldest}^")).map_err(unrelated)?);
        Ok(range)
    }

    /// A commit's author, date and subject.
    pub fn describe(&self, revision: &str) -> Option<String> {
        self.ask(revision, "--format=%s (%an, %as)").map(|text| secrets::mask(&text))
    }

    /// The second parent, if the revision is a merge.
    pub fn merged_by(&self, revision: &str) -> Option<String> {
        Some(self.ask(revision, "--format=%P")?.split(' ').nth(1)?.into())
    }

    fn ask(&self, revision: &str, format: &str) -> Option<String> {
        let args = ["log", "--no-show-signature", "-1", format, revision, "--"];
        (self.kind != Searched::Libraries).then(|| git::output(&self.repository, &args).ok())?
    }
}

impl Searched {
    /// A revision as messages name it.
    pub fn short(self, revision: &str) -> String {
        match self {
            Self::Libraries => crate::files::display_path(revision.as_ref()),
            _ => short_hash(revision).into(),
        }
    }
}

fn sourced_suites<'a>(input: &Input<'a>, selection: &Selection) -> Result<Vec<&'a Suite>> {
    let scope = selection.scope.as_deref().unwrap_or(DEFAULT_SCOPE);
    let mut suites = input.config.suites_named(scope, &selection.suites)?;
    suites.retain(|suite| suite.source.is_some());
    Ok(suites)
}
