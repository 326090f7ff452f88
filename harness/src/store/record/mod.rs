//! A run directory's record: a line of JSON for each event, written as it happens. A run is judged
//! by reading its record back, so a killed run replays as far as it got.

mod reader;
mod writer;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use reader::{read, read_dir, read_request};
pub use writer::{Writer, append_gaps, write_run};

use crate::config::request::Request;
use harness_triage::model::{
    Comparison, Detail, Facts, Gap, GapKind, LeftOut, Outcome, Shard, StageRun, TestId, TestResult,
};

pub const FILE: &str = crate::config::RECORD_FILE;
pub const VERSION: u32 = 2;
/// The first bytes of a record.
pub const START: &[u8] = br#"{"event":"start""#;

/// `suite` is a suite's name, followed by `[VARIANT]` if it has a matrix.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[schemars(title = "Record line")]
pub enum Event {
    /// The first line.
    Start(Start),
    Facts {
        suite: String,
        facts: Facts,
    },
    /// The tests that are to run. With `complete`, the suite has none but these and `unselected`.
    Listing {
        suite: String,
        selected: Vec<TestId>,
        unselected: Vec<TestId>,
        complete: bool,
        /// A hash of the config, the suite's facts and all its tests. After a `+` follows a hash of
        /// the checkout's edits, if it has any.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fingerprint: Option<String>,
    },
    /// A hash of the platform, the commit, the suites' fingerprints and each test's shard.
    Plan {
        digest: String,
    },
    /// A failure of a test that is retried. It counts unless a result follows.
    Attempt(ResultEvent),
    /// Of several results of one test, the worst counts.
    Result(ResultEvent),
    /// The figures behind the result of a `perf` suite's test.
    Comparison {
        suite: String,
        #[serde(flatten)]
        id: TestId,
        comparison: Comparison,
    },
    /// These tests failed on a GPU that was then found unhealthy, and count as not run.
    Void {
        suite: String,
        tests: Vec<TestId>,
    },
    /// A gap of a suite, or of the whole run if there is no `suite`.
    Problem {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        suite: Option<String>,
        #[serde(default)]
        kind: GapKind,
        text: String,
        /// Whether the gap only kept tests from running, so that resuming the run removes it.
        #[serde(default)]
        temporary: bool,
    },
    Warning {
        suite: String,
        text: String,
    },
    /// These files of the checkout changed while tests ran. The run then cannot serve as a shard, a
    /// stage or a part of a resumed run.
    Edited {
        files: Vec<String>,
    },
    /// The run was resumed. Earlier warnings and temporary problems no longer count.
    Resume {
        #[schemars(with = "String")]
        time: DateTime<Utc>,
    },
    /// The last line of a run that was not stopped.
    End {
        #[schemars(with = "String")]
        time: DateTime<Utc>,
    },
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Start {
    pub version: u32,
    #[schemars(with = "String")]
    pub time: DateTime<Utc>,
    pub scope: String,
    /// The options, each with one value, that run these suites again in the same surroundings.
    #[serde(default)]
    pub options: Vec<String>,
    pub facts: Facts,
    /// The suites that are to run.
    pub suites: Vec<PlannedSuite>,
    pub left_out: Vec<LeftOut>,
    /// Whether `suites` has all the suites of the config.
    pub every_suite: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<StageRun>,
    /// With `--prebuilt`, a hash of the content that the pack was built from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack: Option<String>,
    /// What `--resume` needs of the command line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Value>")]
    pub request: Option<Box<Request>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlannedSuite {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    /// For all shards together.
    pub minimum: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ResultEvent {
    pub suite: String,
    #[serde(flatten)]
    pub id: TestId,
    pub outcome: Outcome,
    seconds: f64,
    #[serde(default)]
    output_bytes: u64,
    #[serde(flatten)]
    detail: Detail,
}

impl Event {
    pub fn problem(suite: Option<&str>, gap: Gap, temporary: bool) -> Self {
        Self::Problem { suite: suite.map(Into::into), kind: gap.kind, text: gap.message, temporary }
    }

    /// The suite and the module's id, if this event says that a module skipped itself.
    pub fn unlisted_module(&self) -> Option<(String, TestId)> {
        let Self::Result(ResultEvent { suite, id, outcome, .. }) = self else { return None };
        (outcome.is_skipped_module() || outcome.is_import_error())
            .then(|| (suite.clone(), id.clone()))
    }
}

impl ResultEvent {
    pub fn new(suite: &str, id: &TestId, result: &TestResult, detail: Detail) -> Self {
        let TestResult { outcome, seconds, output_bytes } = result.clone();
        Self { suite: suite.to_owned(), id: id.clone(), outcome, seconds, output_bytes, detail }
    }

    /// The failure, if any, as a gap.
    pub fn as_gap(&self) -> Option<Gap> {
        let failure = self.outcome.failure()?;
        let text = harness_triage::text::last_lines(&failure.text, 10).join("\n");
        let message = format!("{}: {}\n{text}", self.id, failure.message);
        Some(GapKind::Runner.gap(message).of_suite(&self.suite))
    }
}
