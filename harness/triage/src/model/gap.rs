//! The reasons why a run is incomplete.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

/// Why a run is incomplete. A later release may add kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GapKind {
    /// A signal, the deadline or a failure to write the record stopped the run.
    Cancelled,
    /// The run's record has no end.
    Unfinished,
    /// A report or another input is missing, cut short or malformed.
    InvalidInput,
    /// Selected tests have no result.
    NotRun,
    /// No test ran, or fewer than the suite's minimum.
    TooFewTests,
    /// Far fewer tests ran than in the history's earlier runs.
    CoverageLoss,
    /// An option or the config is wrong, or names tests that do not exist.
    Config,
    /// A set-up step, a checkout or git failed.
    Setup,
    /// A runner failed, its results cannot be trusted, or a process could not be killed.
    Runner,
    /// The GPUs that were needed were not there.
    Hardware,
    UnhealthyGpu,
    /// The tests may not have used the chosen collective library.
    Library,
    /// A fault of `--inject` fired in no test.
    FaultNotFired,
    NoisyBenchmark,
    /// A run, or a part of it, tested other content.
    ContentMismatch,
    MissingShard,
    MissingStage,
    /// The gate's plan cannot satisfy the check.
    Plan,
    /// A file could not be read or written.
    Io,
    /// The stored run names no kind, or one that this release does not know.
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct Gap {
    pub kind: GapKind,
    /// The suite with its variant, or a raw report's path. Null for a gap of the whole run.
    pub suite: Option<String>,
    pub message: String,
}

impl GapKind {
    pub fn gap(self, message: impl Into<String>) -> Gap {
        Gap { kind: self, suite: None, message: message.into() }
    }
}

impl Gap {
    pub fn prefixed(self, prefix: &str) -> Self {
        Self { message: format!("{prefix}: {}", self.message), ..self }
    }

    pub fn of_suite(self, label: &str) -> Self {
        Self { suite: Some(label.into()), ..self.prefixed(label) }
    }
}

impl From<Error> for Gap {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Usage => GapKind::Config,
            ErrorKind::InvalidData => GapKind::InvalidInput,
            ErrorKind::Io => GapKind::Io,
            ErrorKind::Git | ErrorKind::Setup => GapKind::Setup,
            ErrorKind::Runner => GapKind::Runner,
            ErrorKind::Hardware => GapKind::Hardware,
            ErrorKind::UnhealthyGpu => GapKind::UnhealthyGpu,
            ErrorKind::Library => GapKind::Library,
            ErrorKind::ContentMismatch => GapKind::ContentMismatch,
            ErrorKind::Cancelled => GapKind::Cancelled,
        };
        kind.gap(error.to_string())
    }
}

// The two keys by which a command's JSON gives its gaps.
#[derive(Default, Serialize, JsonSchema)]
pub struct Gaps {
    /// Why the run is incomplete, whatever its failures.
    gaps: Vec<String>,
    /// The same gaps in the same order, each with its kind.
    gap_details: Vec<Gap>,
}

impl From<Vec<Gap>> for Gaps {
    fn from(gap_details: Vec<Gap>) -> Self {
        Self { gaps: gap_details.iter().map(|gap| gap.message.clone()).collect(), gap_details }
    }
}

impl std::ops::Deref for Gaps {
    type Target = [Gap];

    fn deref(&self) -> &[Gap] {
        &self.gap_details
    }
}
