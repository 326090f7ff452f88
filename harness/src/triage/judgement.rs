//! What triage finds. Serialised, it is the output of `--format json`.

use schemars::JsonSchema;
use serde::Serialize;

use crate::model::{Kind, LeftOut, TestId};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Incomplete,
}

// In order of precedence, for a test that is in several runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Skipped,
    Passed,
    NowPassing,
    Flaky,
    NotRun,
    Known,
    Unexpected,
}

/// Each test counts once, except that `passed` includes `now_passing`.
#[derive(Default, Serialize, JsonSchema)]
pub struct Counts {
    pub passed: usize,
    pub unexpected: usize,
    pub known: usize,
    pub now_passing: usize,
    pub flaky: usize,
    pub skipped: usize,
    pub not_run: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct JudgedTest<'a> {
    /// Null for a raw report without `--suite`.
    pub suite: Option<&'a str>,
    #[serde(flatten)]
    pub id: &'a TestId,
    pub status: Status,
    pub kind: Option<Kind>,
    /// The key of the entry that applies.
    pub key: Option<&'a str>,
    pub category: Option<&'a str>,
    /// Why the test failed or was skipped.
    pub message: Option<&'a str>,
    pub seconds: f64,
    /// Why entries that name this test do not excuse it.
    pub objections: Box<[String]>,
    #[serde(skip)]
    pub text: &'a str,
}

#[derive(Serialize, JsonSchema)]
pub struct Rename {
    pub from: String,
    pub to: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(title = "Verdict")]
pub struct Judgement<'a> {
    pub version: u32,
    pub verdict: Verdict,
    /// False if a report or run was cut short, or a suite could not be run or accounted for.
    pub complete: bool,
    pub counts: Counts,
    pub tests: Vec<JudgedTest<'a>>,
    /// Keys that matched no test.
    pub stale: Vec<&'a str>,
    /// Reserved for proposed replacements of stale keys, and empty.
    pub renames: Vec<Rename>,
    pub orphan_categories: Vec<&'a str>,
    /// Literal keys that matched tests of several classes.
    pub ambiguous: Vec<&'a str>,
    /// Why the run is no proof, whatever its failures.
    pub gaps: Vec<String>,
    pub left_out: Vec<&'a LeftOut>,
}

impl Counts {
    pub fn of(tests: &[JudgedTest]) -> Self {
        let mut counts = Self::default();
        for test in tests {
            *match test.status {
                Status::Skipped => &mut counts.skipped,
                Status::Passed => &mut counts.passed,
                Status::NowPassing => &mut counts.now_passing,
                Status::Flaky => &mut counts.flaky,
                Status::NotRun => &mut counts.not_run,
                Status::Known => &mut counts.known,
                Status::Unexpected => &mut counts.unexpected,
            } += 1;
        }
        counts.passed += counts.now_passing;
        counts
    }
}
