//! The stages of the merge gate.

use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{Config, Suite, USUAL_SCOPE};
use harness_triage::error::Result;
use harness_triage::text::suggest;

/// Suites that run together on one kind of machine.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    #[schemars(with = "String")]
    pub name: Spanned<String>,
    #[serde(default = "usual_scope")]
    pub scope: String,
    /// Of the scope's suites, only these.
    #[serde(default)]
    pub suites: Vec<String>,
    /// The GPU type: words of the GPU's name or architecture, such as `H100` or `gfx942`.
    pub gpu: Option<String>,
    /// It needs at least two GPUs.
    #[serde(default)]
    pub multi_gpu: bool,
    /// Show one GPU to the tests as this many.
    pub virtual_gpus: Option<NonZeroU8>,
    #[serde(default)]
    pub when: StageTiming,
    /// The number of jobs that share its tests.
    pub shards: Option<NonZeroU8>,
    /// The labels of the runners that can take it. By default, `ubuntu-latest` without a GPU,
    /// and `self-hosted` and the GPU type with one.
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

fn usual_scope() -> String {
    USUAL_SCOPE.into()
}

impl Stage {
    /// For a config that has none.
    pub(super) fn usual(config: &Config) -> Vec<Self> {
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
        let usual = [(USUAL_SCOPE, StageTiming::PreMerge), ("all", StageTiming::PostMerge)];
        usual
            .into_iter()
            .filter(|(scope, _)| config.suites_in(scope).is_ok())
            .map(of_scope)
            .collect()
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
            (own, _) => own.to_vec(),
        }
    }

    pub(super) fn check(&self, config: &Config) -> Result<()> {
        config.suites_named(&self.scope, &self.suites)?;
        let faults = [
            (
                self.gpu.as_ref().is_some_and(|gpu| !gpu.contains(char::is_alphanumeric)),
                "`gpu` must name a GPU type, such as H100",
            ),
            (self.virtual_gpus.is_some_and(|count| count.get() > 64), "`virtual_gpus` is over 64"),
            (self.runs_on.iter().any(String::is_empty), "`runs_on` has an empty label"),
        ];
        faults.into_iter().try_for_each(|(is_so, fault)| match is_so {
            true => Err(error!(Usage, "{fault}")),
            false => Ok(()),
        })
    }
}

impl Config {
    /// Only those with a stage's scope: a scope that no stage has is for runs by hand.
    pub fn suites_in_no_stage(&self) -> Vec<String> {
        let is_forgotten = |suite: &&Suite| {
            let has_scope = |stage: &&Stage| suite.scope_names().any(|own| own == stage.scope);
            let lacks_it = |stage: &Stage| {
                !stage.suites.is_empty() && stage.suites.iter().all(|name| name != suite.name())
            };
            let mut stages = self.stages.iter().filter(has_scope).peekable();
            stages.peek().is_some() && stages.all(lacks_it)
        };
        self.suites.iter().filter(is_forgotten).map(|suite| suite.name().into()).collect()
    }

    pub fn stage(&self, name: &str) -> Result<&Stage> {
        self.stages.iter().find(|stage| stage.name() == name).ok_or_else(|| {
            let advice = suggest(name, self.stages.iter().map(Stage::name));
            error!(Usage, "there is no stage {name:?}; {advice}")
        })
    }
}
