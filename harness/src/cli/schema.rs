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
            Self::KnownFailures => schema_for!(harness_triage::known::ListFile),
            Self::Config => schema_for!(crate::config::Config),
            Self::Record => schema_for!(crate::store::record::Event),
            Self::Plan => schema_for!(crate::commands::gate::Plan),
            Self::Update => schema_for!(crate::commands::update::Update),
            Self::Diff => schema_for!(crate::commands::diff::Diff),
            Self::History => schema_for!(crate::commands::history::TestHistories),
            Self::List => schema_for!(crate::runner::TestList),
            Self::Timeouts => schema_for!(crate::commands::timeouts::TimeoutAdvice),
            Self::Doctor => schema_for!(crate::commands::doctor::Diagnosis),
            Self::Verdict => schema_for!(harness_triage::evaluate::Findings),
        }
        .into()
    }
}
