//! The stages of the merge gate.

use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{Config, DEFAULT_SCOPE, Suite};
use harness_triage::error::Result;
use harness_triage::text::suggest;

/// Suites that run together on one kind of hardware.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    #[serde(default = "default_scope")]
    pub scope: String,
    /// Limits the stage to these suites of the scope.
    #[serde(default)]
    pub suites: Vec<String>,
    /// The GPU type: words of the GPU's name or architecture, such as `H100` or `gfx942`.
    pub gpu: Option<String>,
    /// The stage needs at least two GPUs.
    #[serde(default)]
    pub multi_gpu: bool,
    /// Show one GPU to the tests as this many.
    pub virtual_gpus: Option<NonZeroU8>,
    #[serde(default)]
    pub when: StageTiming,
    /// The number of CI jobs that share the stage's tests.
    pub shards: Option<NonZeroU8>,
    /// The labels of the CI runners for the stage. By default, `ubuntu-latest` without a GPU, and
    /// `self-hosted` and the GPU type with one.
    #[serde(default)]
    runs_on: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StageTiming {
    /// Before a merge, and after it too
    #[default]
    PreMerge,
    /// Only after a merge
    PostMerge,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct GateRules {
    /// Files that change no result, so that a run can be reused after an edit to them.
    /// Patterns with `*` and `?`, from the top of the repository.
    pub ignore: Vec<String>,
    /// The label that lets one commit of a fork run.
    pub approval_label: String,
}

impl Default for GateRules {
    fn default() -> Self {
        Self { ignore: Vec::new(), approval_label: "ci-approved".into() }
    }
}

fn default_scope() -> String {
    DEFAULT_SCOPE.into()
}

impl Stage {
    /// The stages of a config that defines none.
    pub(super) fn defaults(config: &Config) -> Vec<Self> {
        let of_scope = |(scope, when): (&str, _)| Self {
            name: Spanned::new(0..0, scope.into()),
            scope: scope.into(),
            suites: Vec::new(),
            gpu: None,
            multi_gpu: false,
            virtual_gpus: None,
            when,
            shards: None,
            runs_on: Vec::new(),
        };
        let stages = [(DEFAULT_SCOPE, StageTiming::PreMerge), ("all", StageTiming::PostMerge)];
        stages.map(of_scope).into_iter().filter(|stage| stage.check(config).is_ok()).collect()
    }

    pub fn name(&self) -> &str {
        self.name.get_ref()
    }

    pub fn needs_gpu(&self) -> bool {
        self.gpu.is_some() || self.multi_gpu || self.virtual_gpus.is_some()
    }

    pub fn runner_labels(&self) -> Vec<String> {
        match (&self.runs_on[..], self.needs_gpu()) {
            ([], false) => vec!["ubuntu-latest".into()],
            ([], true) => vec!["self-hosted".into(), self.gpu.clone().unwrap_or("gpu".into())],
            (labels, _) => labels.to_vec(),
        }
    }

    pub(super) fn check(&self, config: &Config) -> Result<()> {
        config.suites_named(&self.scope, &self.suites)?;
        if self.gpu.as_ref().is_some_and(|gpu| !gpu.contains(char::is_alphanumeric)) {
            bail!(Usage, "`gpu` must name a GPU type, such as H100");
        } else if self.virtual_gpus.is_some_and(|count| count.get() > 64) {
            bail!(Usage, "`virtual_gpus` is over 64");
        } else if self.runs_on.iter().any(String::is_empty) {
            bail!(Usage, "`runs_on` has an empty label");
        }
        Ok(())
    }
}

impl Config {
    /// Suites that every stage of their scopes omits. A scope without a stage is for manual runs.
    pub fn suites_in_no_stage(&self) -> Vec<String> {
        let is_omitted = |suite: &&Suite| {
            let omits_suite = |stage: &Stage| {
                !stage.suites.is_empty() && stage.suites.iter().all(|name| name != suite.name())
            };
            let mut stages =
                self.stages.iter().filter(|stage| suite.is_in(&stage.scope)).peekable();
            stages.peek().is_some() && stages.all(omits_suite)
        };
        self.suites.iter().filter(is_omitted).map(|suite| suite.name().into()).collect()
    }

    pub fn stage(&self, name: &str) -> Result<&Stage> {
        self.stages.iter().find(|stage| stage.name() == name).ok_or_else(|| {
            let advice = suggest(name, self.stages.iter().map(Stage::name));
            error!(Usage, "there is no stage {name:?}; {advice}")
        })
    }
}
