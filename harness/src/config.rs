//! `harness.toml`: the suites, and the steps that set them up.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use crate::error::{At, Error, Result};
use crate::text::{self, Positions, suggest};

const DEFAULT_PLACES: [&str; 2] = ["harness.toml", "ci/harness.toml"];
/// Placeholders that are not steps.
pub const ROOT: &str = "root";
pub const CACHE: &str = "cache";
pub const REPORT: &str = "report";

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
    #[serde(default, rename = "setup")]
    pub steps: Vec<Step>,
    #[serde(rename = "suite")]
    pub suites: Vec<Suite>,
    /// The absolute path of the file's folder.
    #[serde(skip)]
    pub root: PathBuf,
    /// As it was named.
    #[serde(skip)]
    pub file: PathBuf,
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
    /// With this, the step runs again only when these files or its commands change.
    pub cache_on: Option<Vec<PathBuf>>,
    /// A folder to put first on PATH for later steps and the suite.
    pub path: Option<String>,
    /// The file that the step builds. `harness pack` carries it to other machines.
    pub artifact: Option<PathBuf>,
    /// For each command.
    #[serde(default = "default_step_timeout")]
    pub timeout: Timeout,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    pub kind: Runner,
    /// The scopes that select this suite.
    #[serde(default = "default_scopes")]
    pub scopes: Vec<String>,
    /// Where the runner starts.
    #[serde(default)]
    pub dir: PathBuf,
    /// The runner. Optional for cargo, pytest and ctest.
    pub command: Option<Vec<String>>,
    /// Further arguments. For cargo, those after `--` go to the test binaries.
    #[serde(default)]
    pub args: Vec<String>,
    /// For each test, or for the whole of a `command` suite.
    #[serde(default = "default_test_timeout")]
    pub timeout: Timeout,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The names of the steps to take first, in order.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub setup: Vec<Spanned<String>>,
    /// Facts to record: a value, or a command that prints one.
    #[serde(default)]
    pub facts: BTreeMap<String, FactSource>,
    /// The run is incomplete if fewer tests ran.
    #[serde(default)]
    pub minimum: usize,
    /// The exit codes by which a `command` suite says that tests failed.
    #[serde(default = "default_failure_codes")]
    pub failure_codes: Vec<i32>,
    /// Hardware without which the suite cannot run.
    pub requires: Option<Hardware>,
    /// If its hardware is missing, leave the suite out and say so.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Runner {
    Cargo,
    Pytest,
    Ctest,
    Gtest,
    Command,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Hardware {
    Gpu,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a command as an array of texts")]
pub enum FactSource {
    Value(String),
    Command(Vec<String>),
}

/// A length of time, such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Timeout(pub Duration);

impl TryFrom<String> for Timeout {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let plausible =
            |length: &Duration| !length.is_zero() && length.as_secs() <= u32::MAX.into();
        let length = humantime::parse_duration(&text).ok().filter(plausible);
        length
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a length of time like \"90s\" or \"5m\""))
    }
}

fn default_cache() -> PathBuf {
    ".harness".into()
}

fn default_scopes() -> Vec<String> {
    vec!["smoke".into(), "all".into()]
}

fn default_failure_codes() -> Vec<i32> {
    vec![1]
}

fn default_step_timeout() -> Timeout {
    Timeout(Duration::from_secs(3600))
}

fn default_test_timeout() -> Timeout {
    Timeout(Duration::from_secs(600))
}

impl Suite {
    pub fn name(&self) -> &str {
        self.name.get_ref()
    }

    pub fn runner_command(&self) -> Vec<String> {
        let default: &[&str] = match self.kind {
            Runner::Cargo => &["cargo", "test"],
            Runner::Pytest => &["python3", "-m", "pytest"],
            Runner::Ctest => &["ctest"],
            Runner::Gtest | Runner::Command => &[],
        };
        self.command
            .clone()
            .unwrap_or_else(|| default.iter().map(|word| word.to_string()).collect())
    }
}

impl Config {
    pub fn default_place() -> Option<&'static Path> {
        DEFAULT_PLACES.into_iter().map(Path::new).find(|path| path.exists())
    }

    pub fn load(path: Option<&Path>) -> Result<Self> {
        let missing = || {
            Error(format!(
                "there is no {}; name a config with --config",
                DEFAULT_PLACES.join(" or ")
            ))
        };
        let path = path.or(Self::default_place()).ok_or_else(missing)?;
        let source = text::read(path)?;
        let mut config = Self::parse(&source).map_err(|(span, problem)| {
            let (line, column) = Positions::new(&source).of(span.start);
            Error(format!("{}:{line}:{column}: {problem}", path.display()))
        })?;
        let absolute = std::path::absolute(path).at(path)?;
        config.root = absolute.parent().unwrap_or(&absolute).canonicalize().at(path)?;
        config.file = path.to_owned();
        config.cache = config.resolve(&config.cache);
        config.known = config.known.as_ref().map(|known| config.resolve(known));
        Ok(config)
    }

    fn parse(source: &str) -> std::result::Result<Self, (Range<usize>, String)> {
        let config: Self = toml::from_str(source)
            .map_err(|error| (error.span().unwrap_or(0..0), error.message().to_owned()))?;
        check_names(config.steps.iter().map(|step| &step.name), &[ROOT, CACHE, REPORT])?;
        check_names(config.suites.iter().map(|suite| &suite.name), &[])?;
        for step in &config.steps {
            if step.run.is_empty() || step.run.iter().chain(&step.check).any(Vec::is_empty) {
                return Err((step.name.span(), "this step has an empty command".into()));
            }
        }
        for suite in &config.suites {
            let fault = |problem: &str| Err((suite.name.span(), problem.to_owned()));
            if suite.runner_command().is_empty() {
                return fault("this suite needs a `command`");
            } else if suite.scopes.is_empty() {
                return fault("this suite is in no scope, so it would never run");
            } else if suite.optional && suite.requires.is_none() {
                return fault(
                    "`optional` needs `requires`: only missing hardware can leave a suite out",
                );
            }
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

    /// Where the history is, with or without a config.
    pub fn history(config: Option<&Self>) -> PathBuf {
        let named = config.and_then(|config| Some(config.resolve(config.history.as_ref()?)));
        let cache = config.map_or_else(default_cache, |config| config.cache.clone());
        named.unwrap_or(cache.join("history.sqlite"))
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name.get_ref() == name)
    }

    pub fn suites_in(&self, scope: &str) -> Result<Vec<&Suite>> {
        let selected: Vec<_> = self
            .suites
            .iter()
            .filter(|suite| suite.scopes.iter().any(|name| name == scope))
            .collect();
        if selected.is_empty() {
            let scopes: indexmap::IndexSet<_> =
                self.suites.iter().flat_map(|suite| &suite.scopes).map(String::as_str).collect();
            return Err(Error(format!(
                "no suite is in the scope {scope:?}; {}",
                suggest(scope, scopes)
            )));
        }
        Ok(selected)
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
