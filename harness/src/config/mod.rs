//! `harness.toml`: the suites, and the steps that set them up.

pub mod fault;
mod perf;
mod programs;
pub mod request;
mod rules;
mod stage;
mod suite;
mod units;
mod versions;
mod words;

use std::collections::HashSet;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

pub use perf::{Perf, Tolerance, parse_rounds};
pub use programs::Program;
pub use rules::{LinePattern, LogRules, TestPattern};
pub use stage::{GateRules, Stage, StageTiming};
pub use suite::{FactSource, Hardware, Runner, Source, Suite, Variant};
pub use units::{Gpus, Timeout};

use crate::files;
use harness_triage::duration::Time;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::VARIANT;
use harness_triage::text::{Positions, digest, suggest};

pub const DEFAULT_PATHS: [&str; 2] = ["harness.toml", "ci/harness.toml"];
pub const RECORD_FILE: &str = "record.jsonl";
pub const DEFAULT_LIST: &str = "known_failures.json";
pub const DEFAULT_SCOPE: &str = "smoke";
/// Placeholders that are not steps.
pub const ROOT: &str = "root";
pub const CACHE: &str = "cache";
pub const REPORT: &str = "report";
pub const SOURCE: &str = "source";
/// Placeholders of a suite's `on_timeout`.
pub const PID: &str = "pid";
pub const RANK: &str = "rank";

pub static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([^{}\s]+)\}").expect("valid"));

/// The placeholder names in `word`.
pub fn names_in(word: &str) -> impl Iterator<Item = &str> {
    PLACEHOLDER.captures_iter(word).map(|found| found.extract::<1>().1[0])
}

/// Paths are relative to this file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "harness.toml")]
pub struct Config {
    /// The list of known failures.
    pub known: Option<PathBuf>,
    /// Where set-up steps and runs are kept.
    #[serde(default = "default_cache")]
    pub cache: PathBuf,
    /// The history of runs. By default it is `history.sqlite` in the cache.
    history: Option<PathBuf>,
    /// The CPU slots that tests share. By default, the cores that the harness may use.
    pub jobs: Option<NonZeroU16>,
    /// The longest that a whole run may take.
    pub deadline: Option<Time>,
    #[serde(default, rename = "setup")]
    pub steps: Vec<Step>,
    #[serde(rename = "suite")]
    pub suites: Vec<Suite>,
    /// By default the scope `smoke` is a pre-merge stage, and `all` a post-merge one.
    #[serde(default, rename = "stage")]
    pub stages: Vec<Stage>,
    #[serde(default)]
    pub gate: GateRules,
    /// The absolute path of the config's directory.
    #[serde(skip)]
    pub root: PathBuf,
    /// The config's path, as the user gave it.
    #[serde(skip)]
    pub file: PathBuf,
    #[serde(skip)]
    pub text: String,
    /// For the runs of `blame` that have a cache of their own.
    #[serde(skip)]
    pub lender: Option<Lender>,
}

/// The checkout from which `blame` borrows set-up results and sources.
#[derive(Clone)]
pub struct Lender {
    pub top: PathBuf,
    pub cache: PathBuf,
}

/// Something that suites need before they run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// `{name}` expands to the step's `artifact`, or else to the step's own directory.
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    /// Commands, each a program and its arguments. No shell is involved.
    pub run: Vec<Vec<String>>,
    /// A command that succeeds if the step's result exists, in which case the step is skipped.
    pub check: Option<Vec<String>>,
    /// If set, the step runs again only when these files or its commands change. `**/*.cmake`
    /// matches at any depth.
    pub cache_on: Option<Vec<PathBuf>>,
    /// A directory to put first on PATH for later steps and the suite.
    pub path: Option<String>,
    /// The file that the step builds. `harness pack` includes it, for use on other nodes.
    pub artifact: Option<PathBuf>,
    /// The time limit of each command.
    #[serde(default = "default_step_timeout")]
    pub timeout: Time,
}

fn default_cache() -> PathBuf {
    ".harness".into()
}

fn default_step_timeout() -> Time {
    Time(Duration::from_secs(3600))
}

impl Step {
    pub fn name(&self) -> &str {
        self.name.get_ref()
    }

    /// The placeholder names in all of the step's fields.
    pub fn mentions(&self) -> Vec<String> {
        let commands = self.run.iter().chain(&self.check).flatten().chain(&self.path).cloned();
        let paths = self.cache_on.iter().flatten().chain(&self.artifact);
        let words: Vec<_> = commands.chain(paths.map(|path| path.display().to_string())).collect();
        words.iter().flat_map(|word| names_in(word)).map(str::to_owned).collect()
    }

    pub fn uses(&self, placeholder: &str) -> bool {
        self.mentions().iter().any(|name| name == placeholder)
    }

    /// All steps run before any test, so every variant would test the last variant's build.
    fn overwrites_itself_in(&self, suite: &Suite) -> bool {
        let varies = suite.matrix.iter().any(|(axis, values)| values.len() > 1 && self.uses(axis));
        varies && self.artifact.is_none() && !self.uses(VARIANT) && !self.uses(self.name())
    }
}

impl Config {
    pub fn default_path() -> Option<&'static Path> {
        DEFAULT_PATHS.into_iter().map(Path::new).find(|path| path.exists())
    }

    pub fn load(path: Option<&Path>) -> Result<Self> {
        let advice = "write one with `harness init`, or name one with --config";
        let missing = || error!(Usage, "there is no {}; {advice}", DEFAULT_PATHS.join(" or "));
        let path = path.or(Self::default_path()).ok_or_else(missing)?;
        Self::from_text(files::read(path)?, path)
    }

    /// The config that a file at `path` with this text would give.
    pub fn from_text(source: String, path: &Path) -> Result<Self> {
        let mut config = Self::parse(&source).map_err(|error| {
            let (line, column) = Positions::new(&source).of(error.span().start);
            error!(Usage, "{}:{line}:{column}: {}", path.display(), error.get_ref())
        })?;
        let absolute = std::path::absolute(path).at(path)?;
        config.root = absolute.parent().unwrap_or(&absolute).canonicalize().at(path)?;
        config.file = path.to_owned();
        config.cache = config.resolve(&config.cache);
        config.known = config.known.as_ref().map(|known| config.resolve(known));
        for index in 0..config.suites.len() {
            let known = config.suites[index].known.as_ref().map(|known| config.resolve(known));
            config.suites[index].known = known;
        }
        Ok(Self { text: source, ..config })
    }

    fn parse(source: &str) -> Result<Self, Spanned<Error>> {
        let mut config: Self = toml::from_str(source).map_err(|error| {
            Spanned::new(error.span().unwrap_or(0..0), error!(Usage, "{}", error.message()))
        })?;
        check_names(config.steps.iter().map(|step| &step.name), &[ROOT, CACHE, REPORT, VARIANT])?;
        check_names(config.suites.iter().map(|suite| &suite.name), &[])?;
        for step in &config.steps {
            if step.run.is_empty() || step.run.iter().chain(&step.check).any(Vec::is_empty) {
                return Err(error_at(&step.name, "this step has an empty command"));
            }
        }
        for suite in &config.suites {
            suite.check(&config).map_err(|error| error_at(&suite.name, error))?;
            config.check_setup(suite)?;
        }
        check_names(config.stages.iter().map(|stage| &stage.name), &[])?;
        for stage in &config.stages {
            stage.check(&config).map_err(|error| error_at(&stage.name, error))?;
        }
        if config.stages.is_empty() {
            config.stages = Stage::defaults(&config);
        }
        Ok(config)
    }

    fn check_setup(&self, suite: &Suite) -> Result<(), Spanned<Error>> {
        if let Some(step) = self.steps_of(suite).find(|step| step.overwrites_itself_in(suite)) {
            let name = step.name();
            let message = format!(
                "this step differs between variants, which would overwrite each other; \
                 have it write to {{{name}}} or a path with {{variant}}, or name its `artifact`"
            );
            return Err(error_at(&step.name, message));
        }
        if let Some(name) = suite.setup.iter().find(|name| self.step(name.get_ref()).is_none()) {
            let advice = suggest(name.get_ref(), self.steps.iter().map(Step::name));
            return Err(error_at(name, format!("there is no step {:?}; {advice}", name.get_ref())));
        }
        Ok(())
    }

    /// Builds into `cache`, and takes what it can from the cache of `user`, whose checkout is `top`.
    pub fn borrow_from(&mut self, user: &Self, top: &Path, cache: &Path) {
        self.cache = cache.to_owned();
        self.lender = Some(Lender { top: top.to_owned(), cache: user.cache.clone() });
    }

    pub fn absolute_file(&self) -> PathBuf {
        self.root.join(self.file.file_name().unwrap_or_default())
    }

    /// Keeps apart the files of configs that share a cache.
    pub fn path_hash(&self) -> String {
        digest([self.absolute_file().as_os_str().as_encoded_bytes()])
    }

    /// Makes a path in the config absolute. The root has no symlinks, so a leading `..` can go.
    pub fn resolve(&self, mut path: &Path) -> PathBuf {
        let mut base = self.root.as_path();
        while let (Ok(rest), Some(parent)) = (path.strip_prefix(".."), base.parent()) {
            (path, base) = (rest, parent);
        }
        base.join(path)
    }

    pub fn cache(config: Option<&Self>) -> PathBuf {
        config.map_or_else(default_cache, |config| config.cache.clone())
    }

    pub fn history(config: Option<&Self>) -> PathBuf {
        let named = config.and_then(|config| Some(config.resolve(config.history.as_ref()?)));
        named.unwrap_or(Self::cache(config).join("history.sqlite"))
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name() == name)
    }

    pub fn steps_of(&self, suite: &Suite) -> impl Iterator<Item = &Step> {
        suite.setup.iter().filter_map(|name| self.step(name.get_ref()))
    }

    pub fn suites_in(&self, scope: &str) -> Result<Vec<&Suite>> {
        let selected: Vec<_> = self.suites.iter().filter(|suite| suite.is_in(scope)).collect();
        if selected.is_empty() {
            let scopes: indexmap::IndexSet<_> =
                self.suites.iter().flat_map(Suite::scope_names).collect();
            bail!(Usage, "no suite is in the scope {scope:?}; {}", suggest(scope, scopes));
        }
        Ok(selected)
    }

    /// The scope's suites that `names` lists, or all of them if `names` is empty.
    pub fn suites_named(&self, scope: &str, names: &[String]) -> Result<Vec<&Suite>> {
        let mut suites = self.suites_in(scope)?;
        if let Some(name) =
            names.iter().find(|name| suites.iter().all(|suite| suite.name() != *name))
        {
            let advice = suggest(name, suites.iter().map(|suite| suite.name()));
            bail!(Usage, "the scope {scope:?} has no suite {name:?}; {advice}");
        }
        suites.retain(|suite| names.is_empty() || names.iter().any(|name| name == suite.name()));
        Ok(suites)
    }
}

fn error_at(name: &Spanned<String>, message: impl std::fmt::Display) -> Spanned<Error> {
    Spanned::new(name.span(), error!(Usage, "{message}"))
}

fn check_names<'a>(
    names: impl Iterator<Item = &'a Spanned<String>>,
    reserved: &[&'a str],
) -> Result<(), Spanned<Error>> {
    let mut taken: HashSet<&str> = reserved.iter().copied().collect();
    for name in names {
        check_spelling(name.get_ref()).map_err(|error| error_at(name, error))?;
        if !taken.insert(name.get_ref()) {
            return Err(error_at(name, format!("the name {:?} is taken", name.get_ref())));
        }
    }
    Ok(())
}

/// Names become file names and placeholders, which limits their characters.
fn check_spelling(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_allowed) {
        bail!(Usage, "{name:?} must start with a letter or digit, then may also have _ - .");
    }
    Ok(())
}
