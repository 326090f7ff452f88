//! `harness.toml`: the suites, and the steps that set them up.

mod perf;
pub mod request;
mod rules;
mod stage;
mod suite;
mod units;
mod versions;

use std::collections::HashSet;
use std::num::NonZeroU16;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

pub use perf::{Perf, Tolerance, parse_rounds};
pub use rules::{LinePattern, LogRules, TestPattern};
pub use stage::{GateRules, Stage, StageTiming};
pub use suite::{FactSource, Hardware, Runner, Source, Suite, Variant};
pub use units::{Gpus, Timeout};

use crate::files;
use harness_triage::duration::Time;
use harness_triage::error::{At, Result};
use harness_triage::model::{LIBRARY_FILE, VARIANT};
use harness_triage::text::{Positions, suggest};

pub const DEFAULT_PATHS: [&str; 2] = ["harness.toml", "ci/harness.toml"];
pub const RECORD_FILE: &str = "record.jsonl";
pub const DEFAULT_LIST: &str = "known_failures.json";
/// The most variants of one suite. Each is set up and listed by itself.
const MOST_VARIANTS: usize = 4096;
pub const USUAL_SCOPE: &str = "smoke";
/// Placeholders that are not steps.
pub const ROOT: &str = "root";
pub const CACHE: &str = "cache";
pub const REPORT: &str = "report";
pub const SOURCE: &str = "source";

pub static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([^{}\s]+)\}").expect("valid"));

/// What stands in braces in `word`.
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
    /// The absolute path of the file's folder.
    #[serde(skip)]
    pub root: PathBuf,
    /// As it was named.
    #[serde(skip)]
    pub file: PathBuf,
    #[serde(skip)]
    pub text: String,
}

/// Something that suites need before they run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// `{name}` stands for the step's `artifact`, or else for a folder of its own.
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    /// Commands, each a program and its arguments. No shell is involved.
    pub run: Vec<Vec<String>>,
    /// A command that succeeds when the step's result is there. If it does already, nothing runs.
    pub check: Option<Vec<String>>,
    /// With this, the step runs again only when these files or its commands change. `**/*.cmake`
    /// stands for such files at any depth.
    pub cache_on: Option<Vec<PathBuf>>,
    /// A folder to put first on PATH for later steps and the suite.
    pub path: Option<String>,
    /// The file that the step builds. `harness pack` carries it to other machines.
    pub artifact: Option<PathBuf>,
    /// For each command.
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
    /// What stands in braces anywhere in it.
    pub fn mentions(&self) -> Vec<String> {
        let commands = self.run.iter().chain(&self.check).flatten().chain(&self.path).cloned();
        let paths = self.cache_on.iter().flatten().chain(&self.artifact);
        let words: Vec<_> = commands.chain(paths.map(|path| path.display().to_string())).collect();
        words.iter().flat_map(|word| names_in(word)).map(str::to_owned).collect()
    }

    /// All steps come before all tests, so every variant would test what it made last.
    fn overwrites_itself_in(&self, suite: &Suite) -> bool {
        let mentions = self.mentions();
        let varies = |name: &String| suite.matrix.get(name).is_some_and(|values| values.len() > 1);
        mentions.iter().any(varies)
            && self.artifact.is_none()
            && !mentions.iter().any(|name| name == VARIANT || name == self.name.get_ref())
    }
}

impl Config {
    pub fn default_path() -> Option<&'static Path> {
        DEFAULT_PATHS.into_iter().map(Path::new).find(|path| path.exists())
    }

    pub fn load(path: Option<&Path>) -> Result<Self> {
        let missing = || {
            error!(
                Usage,
                "there is no {}; write one with `harness init`, or name one with --config",
                DEFAULT_PATHS.join(" or ")
            )
        };
        let path = path.or(Self::default_path()).ok_or_else(missing)?;
        let source = files::read(path)?;
        let mut config = Self::parse(&source).map_err(|(span, problem)| {
            let (line, column) = Positions::new(&source).of(span.start);
            error!(Usage, "{}:{line}:{column}: {problem}", path.display())
        })?;
        let absolute = std::path::absolute(path).at(path)?;
        config.root = absolute.parent().unwrap_or(&absolute).canonicalize().at(path)?;
        config.file = path.to_owned();
        config.cache = config.resolve(&config.cache);
        config.known = config.known.as_ref().map(|known| config.resolve(known));
        for place in 0..config.suites.len() {
            let own = config.suites[place].known.as_ref().map(|known| config.resolve(known));
            config.suites[place].known = own;
        }
        Ok(Self { text: source, ..config })
    }

    fn parse(source: &str) -> std::result::Result<Self, (Range<usize>, String)> {
        let mut config: Self = toml::from_str(source)
            .map_err(|error| (error.span().unwrap_or(0..0), error.message().to_owned()))?;
        check_names(config.steps.iter().map(|step| &step.name), &[ROOT, CACHE, REPORT, VARIANT])?;
        check_names(config.suites.iter().map(|suite| &suite.name), &[])?;
        for step in &config.steps {
            if step.run.is_empty() || step.run.iter().chain(&step.check).any(Vec::is_empty) {
                return Err((step.name.span(), "this step has an empty command".into()));
            }
        }
        for suite in &config.suites {
            let is_taken = |name: &&String| {
                [ROOT, CACHE, REPORT, SOURCE, VARIANT, LIBRARY_FILE, "commit", "gpu", "arch"]
                    .contains(&name.as_str())
                    || config.step(name).is_some()
            };
            let sizes = suite.matrix.values().map(|values| values.len().max(1));
            let names_tests =
                suite.scope.values().any(|scope| !scope.include_if_present.is_empty());
            if sizes.fold(1, usize::saturating_mul) > MOST_VARIANTS {
                let fault = format!("this suite's `matrix` makes over {MOST_VARIANTS} variants");
                return Err((suite.name.span(), fault));
            } else if names_tests && suite.kind.runs_whole() {
                let fault = "this suite runs whole, so its scopes cannot name tests";
                return Err((suite.name.span(), fault.into()));
            } else if let Some(fault) = suite.fault() {
                return Err((suite.name.span(), fault.to_owned()));
            } else if let Some(name) = suite.matrix.keys().find(is_taken) {
                return Err((suite.name.span(), format!("the name {name:?} in `matrix` is taken")));
            } else if suite.source.is_some() && config.step(SOURCE).is_some() {
                return Err((
                    suite.name.span(),
                    "a step's name hides this suite's {source}".into(),
                ));
            }
            let mut steps = suite.setup.iter().filter_map(|name| config.step(name.get_ref()));
            if let Some(step) = steps.find(|step| step.overwrites_itself_in(suite)) {
                let name = step.name.get_ref();
                let advice = format!(
                    "have it write to {{{name}}} or a path with {{variant}}, or name its `artifact`"
                );
                return Err((
                    step.name.span(),
                    format!(
                        "this step differs between variants, which would overwrite each other; {advice}"
                    ),
                ));
            }
            let axes: Vec<_> = suite
                .matrix
                .keys()
                .map(|name| Spanned::new(suite.name.span(), name.clone()))
                .collect();
            check_names(axes.iter(), &[])?;
            if let Some(name) =
                suite.setup.iter().find(|name| config.step(name.get_ref()).is_none())
            {
                let advice = suggest(
                    name.get_ref(),
                    config.steps.iter().map(|step| step.name.get_ref().as_str()),
                );
                return Err((
                    name.span(),
                    format!("there is no step {:?}; {advice}", name.get_ref()),
                ));
            }
        }
        check_names(config.stages.iter().map(|stage| &stage.name), &[])?;
        for stage in &config.stages {
            stage.check(&config).map_err(|fault| (stage.name.span(), fault.to_string()))?;
        }
        if config.stages.is_empty() {
            config.stages = Stage::usual(&config);
        }
        Ok(config)
    }

    /// A path of this file as an absolute one. The root has no links, so a leading `..` can go.
    pub fn resolve(&self, mut path: &Path) -> PathBuf {
        let mut base = self.root.as_path();
        while let (Ok(rest), Some(parent)) = (path.strip_prefix(".."), base.parent()) {
            (path, base) = (rest, parent);
        }
        base.join(path)
    }

    /// Where the cache is, with or without a config.
    pub fn cache(config: Option<&Self>) -> PathBuf {
        config.map_or_else(default_cache, |config| config.cache.clone())
    }

    /// Where the history is, with or without a config.
    pub fn history(config: Option<&Self>) -> PathBuf {
        let named = config.and_then(|config| Some(config.resolve(config.history.as_ref()?)));
        named.unwrap_or(Self::cache(config).join("history.sqlite"))
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name.get_ref() == name)
    }

    pub fn suites_in(&self, scope: &str) -> Result<Vec<&Suite>> {
        let selected: Vec<_> = self
            .suites
            .iter()
            .filter(|suite| suite.scope_names().any(|name| name == scope))
            .collect();
        if selected.is_empty() {
            let scopes: indexmap::IndexSet<_> =
                self.suites.iter().flat_map(Suite::scope_names).collect();
            bail!(Usage, "no suite is in the scope {scope:?}; {}", suggest(scope, scopes));
        }
        Ok(selected)
    }

    /// Of the scope's suites, those with `names`, or all if there are none.
    pub fn suites_named(&self, scope: &str, names: &[String]) -> Result<Vec<&Suite>> {
        let mut suites = self.suites_in(scope)?;
        if let Some(name) = names.iter().find(|name| suites.iter().all(|own| own.name() != *name)) {
            let advice = suggest(name, suites.iter().map(|suite| suite.name()));
            bail!(Usage, "the scope {scope:?} has no suite {name:?}; {advice}");
        }
        suites.retain(|suite| names.is_empty() || names.iter().any(|name| name == suite.name()));
        Ok(suites)
    }
}

/// Names become file names and placeholders.
fn check_names<'a>(
    names: impl Iterator<Item = &'a Spanned<String>>,
    reserved: &[&'a str],
) -> std::result::Result<(), (Range<usize>, String)> {
    let mut taken: HashSet<&str> = reserved.iter().copied().collect();
    for name in names {
        let text = name.get_ref();
        if !text.starts_with(char::is_alphanumeric)
            || !text.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
        {
            return Err((
                name.span(),
                format!("{text:?} must be a letter or digit, and then those or _ - ."),
            ));
        }
        if !taken.insert(text) {
            return Err((name.span(), format!("the name {text:?} is taken")));
        }
    }
    Ok(())
}
