//! JSON Schemas of the formats, generated from the types. A test keeps `schemas/` the same.

use schemars::schema_for;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Schema {
    /// The list of known failures
    KnownFailures,
    /// harness.toml
    Config,
    /// One line of a run folder's record
    Record,
    /// The JSON output of run, replay, merge, perf and gate
    Verdict,
    /// The JSON output of plan
    Plan,
    /// The JSON output of update
    Update,
    /// The JSON output of diff
    Diff,
    /// The JSON output of history
    History,
    /// The JSON output of list
    List,
    /// The JSON output of timeouts
    Timeouts,
    /// The JSON output of doctor
    Doctor,
}

impl Schema {
    pub fn generate(self) -> serde_json::Value {
        match self {
            Self::KnownFailures => schema_for!(crate::known::ListFile),
            Self::Config => schema_for!(crate::config::Config),
            Self::Record => schema_for!(crate::record::Event),
            Self::Plan => schema_for!(crate::gate::Plan),
            Self::Update => schema_for!(crate::update::Update),
            Self::Diff => schema_for!(crate::diff::Diff),
            Self::History => schema_for!(crate::history::Stories),
            Self::List => schema_for!(crate::run::TestList),
            Self::Timeouts => schema_for!(crate::timeouts::Advice),
            Self::Doctor => schema_for!(crate::doctor::Diagnosis),
            Self::Verdict => schema_for!(crate::triage::Judgement),
        }
        .into()
    }
}
