//! A suite, and the variants of its matrix.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::perf::Perf;
use super::programs::{Programs, WrittenProgram};
use super::rules::{LogRules, Override, Scope};
use super::units::{Gpus, Timeout, WrittenGpus, WrittenTimeout};
use super::versions::{VersionRule, WrittenRule};
use super::{CACHE, Config, REPORT, ROOT, SOURCE, check_spelling};
use harness_triage::duration::Time;
use harness_triage::error::Result;
use harness_triage::model::{self, Facts, LIBRARY_FILE, VARIANT};

/// Per suite. Each variant is set up and listed separately.
const MAX_VARIANTS: usize = 4096;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    pub kind: Runner,
    /// The scopes that select this suite.
    #[serde(default = "default_scopes")]
    pub scopes: Vec<String>,
    /// Scopes that select a subset of the suite's tests.
    #[serde(default)]
    pub scope: BTreeMap<String, Scope>,
    /// Where the runner starts. With `source`, it is relative to the checkout.
    #[serde(default)]
    pub dir: PathBuf,
    pub source: Option<Source>,
    /// The NCCL or RCCL library that the tests must use.
    pub library: Option<String>,
    /// Whether the tests' calls to NCCL or RCCL are recorded, to explain a hang. By default they are
    /// if the suite has a `library`.
    pub record_calls: Option<bool>,
    /// Pinned or excluded library versions. A run on a disallowed version is incomplete.
    #[serde(default, rename = "version")]
    #[schemars(with = "Vec<WrittenRule>", !default)]
    pub versions: Vec<VersionRule>,
    /// For a `perf` suite.
    pub perf: Option<Perf>,
    /// For a `programs` suite: each test's name and command.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, WrittenProgram>", !default)]
    pub programs: Programs,
    /// For pytest: modules to import once, in a server from which tests' subprocesses are forked.
    #[serde(default)]
    pub fork_server: Vec<String>,
    /// The runner. Optional for cargo, pytest and ctest.
    pub command: Option<Vec<String>>,
    /// Further arguments. For cargo, those after `--` go to the test binaries. In a `programs`
    /// suite, every program gets them.
    #[serde(default)]
    pub args: Vec<String>,
    /// For a `command` suite: a command that prints each test's classname, a tab and its name.
    pub list: Option<Vec<String>>,
    /// A prefix for the command of each test or pytest worker, such as `["mpirun", "-n", "8"]`.
    #[serde(default)]
    pub launcher: Vec<String>,
    /// The time limit of each test, a whole `command` suite, or each start of a benchmark. The
    /// default is 10 minutes.
    #[schemars(with = "Option<WrittenTimeout>")]
    pub timeout: Option<Timeout>,
    /// A command to run before a test that has timed out is killed, such as a GPU's debugger. With
    /// `{pid}` or `{rank}`, it runs for each rank.
    #[serde(default)]
    pub on_timeout: Vec<String>,
    /// The time limit of `on_timeout`, for all ranks together.
    #[serde(default = "default_on_timeout_limit")]
    pub on_timeout_limit: Time,
    /// The time limit for listing the tests, and for starting a pytest worker.
    #[serde(default = "default_startup_timeout")]
    pub startup_timeout: Time,
    /// The most tests of this suite that run at once. With a launcher the default is 1.
    pub jobs: Option<NonZeroU16>,
    /// The CPU slots that each test takes.
    pub cpus: Option<NonZeroU16>,
    /// The GPUs that each test has to itself.
    #[schemars(with = "Option<WrittenGpus>")]
    pub gpus: Option<Gpus>,
    /// A process that outlives its test is still killed, but does not fail the test.
    #[serde(default)]
    pub may_leave_processes: bool,
    pub log: Option<LogRules>,
    #[serde(default, rename = "override")]
    pub overrides: Vec<Override>,
    /// The suite runs once for each combination. Each name is a placeholder and a fact.
    #[serde(default)]
    pub matrix: BTreeMap<String, Vec<String>>,
    /// The suite's own list of known failures, in place of the config's.
    pub known: Option<PathBuf>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The names of the set-up steps to run first, in order.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub setup: Vec<Spanned<String>>,
    /// Facts to record: a value, or a command that prints one.
    #[serde(default)]
    pub facts: BTreeMap<String, FactSource>,
    /// The run is incomplete if fewer tests ran. By default it is incomplete if no test ran, or if
    /// most of the tests that ran in the history are skipped.
    #[serde(default)]
    pub minimum: usize,
    /// The exit codes by which a `command` suite says that tests failed.
    #[serde(default = "default_failure_codes")]
    pub failure_codes: Vec<i32>,
    /// Hardware without which the suite cannot run. Without `gpus`, each test has all the GPUs.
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
    Programs,
    Command,
    Perf,
}

impl Runner {
    /// Whether the runner's tests cannot be run one by one.
    pub fn runs_whole(self) -> bool {
        matches!(self, Self::Command | Self::Perf)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hardware {
    Gpu,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, or a command as an array of strings")]
pub enum FactSource {
    Value(String),
    Command(Vec<String>),
}

/// Tests from another repository.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// A URL, or a path.
    pub git: String,
    /// A branch, a tag or a full commit hash.
    #[serde(rename = "ref")]
    pub revision: String,
    /// Check out only these.
    #[serde(default)]
    pub paths: Vec<String>,
}

fn default_scopes() -> Vec<String> {
    vec!["smoke".into(), "all".into()]
}

fn default_failure_codes() -> Vec<i32> {
    vec![1]
}

fn default_on_timeout_limit() -> Time {
    Time(Duration::from_secs(60))
}

fn default_startup_timeout() -> Time {
    Time(Duration::from_secs(300))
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
            Runner::Gtest | Runner::Programs | Runner::Command | Runner::Perf => &[],
        };
        let default = || default.iter().map(|word| word.to_string()).collect();
        self.command.clone().unwrap_or_else(default)
    }

    pub fn runner_with_arguments(&self) -> Vec<String> {
        [self.runner_command(), self.args.clone()].concat()
    }

    pub fn scope_names(&self) -> impl Iterator<Item = &str> {
        self.scopes.iter().chain(self.scope.keys()).map(String::as_str)
    }

    pub fn is_in(&self, scope: &str) -> bool {
        self.scope_names().any(|name| name == scope)
    }

    pub fn max_jobs(&self) -> usize {
        let default = if self.launcher.is_empty() { usize::MAX } else { 1 };
        self.jobs.map_or(default, |jobs| jobs.get().into())
    }

    pub fn may_use_gpus(&self) -> bool {
        let rules =
            self.programs.0.values().map(|program| &program.settings).chain(&self.overrides);
        let mut named = rules.map(|rule| rule.gpus).chain([self.gpus]).flatten();
        self.requires.is_some() || named.any(|gpus| gpus != Gpus::Count(0))
    }

    pub fn variants(&self) -> Vec<Variant<'_>> {
        let mut all = vec![Facts::new()];
        for (axis, values) in &self.matrix {
            let extend = |facts: Facts| {
                let pairs = values.iter().map(|value| (axis.clone(), value.clone()));
                pairs.map(move |pair| facts.clone().into_iter().chain([pair]).collect())
            };
            all = all.into_iter().flat_map(extend).collect();
        }
        all.into_iter().map(|values| Variant::new(self, values)).collect()
    }

    pub(super) fn check(&self, config: &Config) -> Result<()> {
        let (is_perf, runs_whole) = (self.kind == Runner::Perf, self.kind.runs_whole());
        let (is_programs, has_programs) =
            (self.kind == Runner::Programs, !self.programs.0.is_empty());
        let scopes = || self.scope.values();
        let names_tests = self.overrides.iter().any(|rule| rule.tests.is_some())
            || scopes().any(|scope| scope.include.is_some() || !scope.exclude.is_empty());
        let is_bad_module = |name: &String| name.is_empty() || name.contains(char::is_whitespace);
        let message = if runs_whole && scopes().any(|scope| !scope.include_if_present.is_empty()) {
            "this suite runs whole, so its scopes cannot name tests"
        } else if has_programs && !is_programs {
            "[suite.programs] is for a suite of the kind `programs`"
        } else if is_programs && self.command.is_some() {
            "a `programs` suite has its commands in [suite.programs]; a common prefix is a `launcher`"
        } else if is_programs && !has_programs {
            "this suite needs a table [suite.programs], with a name and a command for each test"
        } else if !is_programs && self.runner_command().is_empty() {
            "this suite needs a `command`"
        } else if self.scope_names().next().is_none() {
            "this suite is in no scope, so it would never run"
        } else if self.optional && !self.may_use_gpus() {
            "`optional` needs `requires` or `gpus`: only missing hardware can leave a suite out"
        } else if self.list.is_some() && self.kind != Runner::Command {
            "`list` is for a `command` suite; the others list their own tests"
        } else if !self.fork_server.is_empty() && self.kind != Runner::Pytest {
            "`fork_server` is for a pytest suite"
        } else if self.fork_server.iter().any(is_bad_module) {
            "`fork_server` has an invalid module name"
        } else if runs_whole && names_tests {
            "a `command` or `perf` suite runs whole, so its scopes and overrides cannot name tests"
        } else if self.perf.is_some() && !is_perf {
            "[suite.perf] is for a suite of the kind `perf`"
        } else if is_perf && self.library.is_none() {
            "a `perf` suite needs a `library` to judge"
        } else if self.source.is_some() && config.step(SOURCE).is_some() {
            "a step's name hides this suite's {source}"
        } else {
            return self.check_matrix(config);
        };
        Err(error!(Usage, "{message}"))
    }

    fn check_matrix(&self, config: &Config) -> Result<()> {
        let axes = || self.matrix.values();
        let reserved =
            [ROOT, CACHE, REPORT, SOURCE, VARIANT, LIBRARY_FILE, "commit", "gpu", "arch"];
        let is_taken =
            |name: &&String| reserved.contains(&&name[..]) || config.step(name).is_some();
        if axes().map(|values| values.len().max(1)).fold(1, usize::saturating_mul) > MAX_VARIANTS {
            bail!(Usage, "this suite's `matrix` makes over {MAX_VARIANTS} variants");
        } else if axes().any(Vec::is_empty) {
            bail!(Usage, "a name in `matrix` has no values, so the suite would never run");
        } else if axes().any(|values| BTreeSet::from_iter(values).len() < values.len()) {
            bail!(Usage, "`matrix` has a duplicate value");
        } else if axes().flatten().any(|value| value.is_empty() || value.contains(',')) {
            bail!(Usage, "a value in `matrix` is empty or has a comma");
        } else if self.facts.keys().any(|fact| self.matrix.contains_key(fact) || fact == VARIANT) {
            bail!(Usage, "`facts` has `variant` or a name of `matrix`, which are facts already");
        } else if let Some(name) = self.matrix.keys().find(is_taken) {
            bail!(Usage, "the name {name:?} in `matrix` is taken");
        }
        self.matrix.keys().try_for_each(|name| check_spelling(name))
    }
}

/// A suite with one value for each name of its matrix.
#[derive(Clone)]
pub struct Variant<'a> {
    pub suite: &'a Suite,
    pub values: Facts,
    /// Like `backend=hip,nccl=2.30`, if there is a matrix.
    pub name: Option<String>,
    /// The suite's name and the variant's.
    pub label: String,
    /// From `--library`. It overrides the suite's library.
    pub library: Option<PathBuf>,
}

impl<'a> Variant<'a> {
    fn new(suite: &'a Suite, values: Facts) -> Self {
        let pairs: Vec<_> = values.iter().map(|(axis, value)| format!("{axis}={value}")).collect();
        let name = (!pairs.is_empty()).then(|| pairs.join(","));
        let label = model::label(suite.name(), name.as_deref());
        Self { suite, values, name, label, library: None }
    }

    /// One variant for each library. Several libraries add an axis to the matrix.
    pub fn with_libraries(&self, libraries: &[PathBuf]) -> Vec<Self> {
        let on = |library: &PathBuf| {
            let axis = (LIBRARY_FILE.to_owned(), library.display().to_string());
            let values =
                self.values.clone().into_iter().chain((libraries.len() > 1).then_some(axis));
            Self { library: Some(library.clone()), ..Self::new(self.suite, values.collect()) }
        };
        libraries.iter().map(on).collect()
    }

    /// A file name that is unique to this variant.
    pub fn file_name(&self) -> String {
        harness_triage::text::file_name(self.suite.name(), self.values.values())
    }

    /// The facts that are known without running a command.
    pub fn written_facts(&self) -> Facts {
        let written = self.suite.facts.iter().filter_map(|(name, source)| match source {
            FactSource::Value(value) => Some((name.clone(), value.trim().to_owned())),
            FactSource::Command(_) => None,
        });
        let name = self.name.clone().map(|name| (VARIANT.to_owned(), name));
        written.chain(self.values.clone()).chain(name).collect()
    }
}
