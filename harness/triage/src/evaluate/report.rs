//! What triage finds. Serialised, it is the output of `--format json`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::Gate;
use super::baseline::BaselineComparison;
use super::groups::Group;
use super::origin::{BaseSummary, Origin};
use super::unstarted::{ImportError, SkippedTest};
use crate::known::Rule;
use crate::model::{
    Comparison, Failure, FailureRate, Gap, Gaps, Kind, LeftOut, Outcome, RankReport, SuiteRun,
    TestId, TestResult,
};
use crate::perf::FirstSlow;
use crate::signature::{self, Error, Errors, Signature};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Incomplete,
}

impl Verdict {
    pub fn of(has_failed: bool, gaps: &[Gap]) -> Self {
        match (has_failed, gaps) {
            (true, _) => Self::Failed,
            (false, []) => Self::Passed,
            (false, _) => Self::Incomplete,
        }
    }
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

/// What `--deny` can make fail the gate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum DenyKind {
    NowPassing,
    Stale,
    Flaky,
    Orphan,
}

/// Each test counts once, except that `passed` includes `now_passing`.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Counts {
    pub passed: usize,
    pub unexpected: usize,
    pub known: usize,
    pub now_passing: usize,
    pub flaky: usize,
    pub skipped: usize,
    pub not_run: usize,
}

/// A test with its status. It borrows from the run, because there can be millions.
pub struct TriagedTest<'a> {
    pub suite: &'a SuiteRun,
    pub id: &'a TestId,
    pub result: &'a TestResult,
    pub status: Status,
    /// For an unexpected failure, if there is a base.
    pub origin: Option<Origin>,
    /// The entry that applies.
    pub rule: Option<&'a Rule>,
    /// The test's first unexcused failure, or its first failure if all are excused.
    pub failure: Option<&'a Failure>,
    /// Whether any key matches the test.
    pub(super) is_listed: bool,
    /// How many later tests this test's failure may leave not run.
    pub(super) may_block: u32,
    pub(super) extra: Option<Box<Extra<'a>>>,
}

#[derive(Default)]
pub(super) struct Extra<'a> {
    pub objections: Vec<String>,
    /// The indices of the unexcused errors, if the failure also has excused ones.
    pub unexcused: Vec<usize>,
    pub cause: Option<&'a TestId>,
}

impl<'a> TriagedTest<'a> {
    /// Why entries that name this test do not excuse it.
    #[inline]
    pub fn objections(&self) -> &[String] {
        self.extra.as_ref().map_or(&[], |extra| &extra.objections)
    }

    pub fn is_skipped_by_list(&self) -> bool {
        self.status == Status::Skipped && self.result.outcome.is_skipped_by_list()
    }

    /// The failure's errors. If only some are excused, those are left out.
    fn open_errors(&self) -> Vec<Error<'a>> {
        let unexcused = self.extra.as_ref().map_or(&[][..], |extra| &extra.unexcused);
        let all = self.failure.map(|failure| Errors::of(failure).all).unwrap_or_default();
        let is_open = |at| unexcused.is_empty() || unexcused.contains(&at);
        all.into_iter().enumerate().filter(|(at, _)| is_open(*at)).map(|(_, error)| error).collect()
    }

    pub fn signature(&self) -> Option<Signature> {
        Some(Signature::of_errors(self.id, self.failure?.kind, &self.open_errors()))
    }

    /// The failure's lines around the signature's first error.
    pub fn excerpt(&self) -> Vec<&'a str> {
        let excerpt = || Some(signature::excerpt(self.failure?, self.open_errors().first()?));
        excerpt().unwrap_or_default()
    }

    #[inline]
    pub fn log(&self) -> Option<&'a str> {
        self.suite.details.get(self.id)?.log.as_deref()
    }

    #[inline]
    pub fn properties(&self) -> &'a [(String, String)] {
        self.suite.details.get(self.id).map_or(&[], |detail| &detail.properties)
    }

    #[inline]
    pub fn failure_rate(&self) -> Option<FailureRate> {
        Some(self.suite.tries_of(self.id)?.rate())
    }

    #[inline]
    pub fn needed_fresh_worker(&self) -> bool {
        self.status == Status::Flaky
            && self.suite.details.get(self.id).is_some_and(|detail| detail.fresh_worker)
    }

    #[inline]
    pub fn ranks(&self) -> Option<&'a RankReport> {
        self.failure.and(self.suite.details.get(self.id))?.ranks.as_deref()
    }

    #[inline]
    pub fn comparison(&self) -> Option<&'a Comparison> {
        self.suite.comparisons.get(self.id)
    }

    /// The failed test that left this test not run.
    #[inline]
    pub fn cause(&self) -> Option<&'a TestId> {
        self.extra.as_ref()?.cause
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JudgedTest")]
struct TestFields<'a> {
    /// Null for a raw report without `--suite`.
    suite: Option<&'a str>,
    /// The variant, like `backend=hip`, if the suite has a matrix.
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<&'a str>,
    classname: &'a str,
    name: &'a str,
    status: Status,
    /// With `--base`: whether the base has this unexpected failure too.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
    /// With `--repeat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<FailureRate>,
    /// True for a flaky test that failed after other tests in a worker, and passed only in a fresh
    /// one.
    #[serde(skip_serializing_if = "Option::is_none")]
    fresh_worker: Option<bool>,
    kind: Option<Kind>,
    /// The key of the entry that applies.
    key: Option<&'a str>,
    category: Option<&'a str>,
    /// Why the test failed or was skipped.
    message: Option<&'a str>,
    seconds: f64,
    /// Why entries that name this test do not excuse it, for five of them at most.
    objections: &'a [String],
    /// The failed test that left this one not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'a TestId>,
    /// The test's log file, relative to the run directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<&'a str>,
    /// The timings, for a test of a `perf` suite.
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<&'a Comparison>,
    /// What the ranks of a failed test were doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks: Option<&'a RankReport>,
    /// The names and values that the test recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    properties: Option<&'a [(String, String)]>,
}

impl Serialize for TriagedTest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = TestFields {
            suite: self.suite.name.as_deref(),
            variant: self.suite.variant(),
            classname: &self.id.classname,
            name: &self.id.name,
            status: self.status,
            origin: self.origin,
            repeats: self.failure_rate(),
            ranks: self.ranks(),
            fresh_worker: self.needed_fresh_worker().then_some(true),
            kind: self.failure.map(|failure| failure.kind),
            key: self.rule.map(|rule| rule.key.as_str()),
            category: self.rule.map(|rule| rule.entry.category.as_str()),
            message: match &self.result.outcome {
                Outcome::Skipped(reason) => Some(reason),
                Outcome::Blocked => Some("skipped because an earlier test failed"),
                Outcome::NotRun if self.comparison().is_some() => Some("too noisy to judge"),
                Outcome::NotRun => Some("never reached"),
                _ => self.failure.map(|failure| &*failure.message),
            },
            seconds: self.result.seconds,
            objections: self.objections(),
            cause: self.cause(),
            log: self.log(),
            comparison: self.comparison(),
            properties: Some(self.properties()).filter(|properties| !properties.is_empty()),
        };
        fields.serialize(serializer)
    }
}

#[derive(Serialize, JsonSchema)]
pub struct NearLimit<'a> {
    pub suite: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<&'a str>,
    #[serde(flatten)]
    pub id: &'a TestId,
    pub seconds: f64,
    pub limit: f64,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Rename {
    pub from: String,
    pub to: String,
    /// The evidence for the rename, besides the similar name.
    pub reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(title = "Verdict")]
pub struct Findings<'a> {
    pub version: u32,
    pub(super) verdict: Verdict,
    /// False if a report or run was cut short, or a suite could not be run or accounted for.
    pub complete: bool,
    pub counts: Counts,
    // The harness's `output` module writes the tests itself.
    #[serde(skip_serializing)]
    #[schemars(with = "Vec<TestFields>", !skip_serializing)]
    pub tests: Vec<TriagedTest<'a>>,
    /// The unexpected failures by origin and signature: new ones first, and then the largest group.
    pub groups: Vec<Group<'a>>,
    /// The time that known failures took.
    pub known_seconds: f64,
    /// The tests that an entry with `skip` kept from starting. They count as skipped.
    pub skipped_by_list: Vec<SkippedTest<'a>>,
    /// The files that could not be imported, listed or not.
    pub import_errors: Vec<ImportError<'a>>,
    /// Keys that matched no test.
    pub stale: Vec<&'a str>,
    /// Proposed replacements of stale keys. They excuse nothing.
    pub renames: Vec<Rename>,
    pub orphan_categories: Vec<&'a str>,
    /// Literal keys that matched tests of several classes.
    pub ambiguous: Vec<&'a str>,
    /// Entries that match anything or are shadowed.
    pub list_faults: Vec<&'a str>,
    /// The kinds that `--deny` names and that occur in the run.
    pub denied: Vec<DenyKind>,
    #[serde(flatten)]
    pub gaps: Gaps,
    pub left_out: Vec<&'a LeftOut>,
    /// Passes that used over 60% of their timeout.
    pub near_limit: Vec<NearLimit<'a>>,
    /// For example, about a pattern in the config that matches no test.
    pub warnings: Vec<String>,
    /// For each `perf` suite that ran on several libraries, the first slower than the baseline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_slow: Vec<FirstSlow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<BaseSummary>,
    /// The origins that `--allow` names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<Origin>,
    /// The seed, if the tests ran in a random order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shuffle: Option<u32>,
    /// The same run under the list that `--against` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<BaselineComparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
}

impl<'a> Findings<'a> {
    pub fn with(&self, status: Status) -> impl Iterator<Item = &TriagedTest<'a>> {
        let count = self.counts.of_status(status);
        self.tests.iter().filter(move |test| test.status == status).take(count)
    }

    /// Whether `--allow` keeps this failure from failing the run. One that hides tests always does.
    pub fn allows(&self, test: &TriagedTest) -> bool {
        test.origin.is_some_and(|origin| self.allow.contains(&origin))
            && test.result.outcome.failure().is_some_and(|failure| failure.excusable)
    }

    pub(super) fn has_forbidden_failure(&self) -> bool {
        self.with(Status::Unexpected).any(|test| !self.allows(test))
    }

    pub(super) fn deny(&mut self, denied: &[DenyKind]) {
        for &kind in denied {
            let count = match kind {
                DenyKind::NowPassing => self.counts.now_passing,
                DenyKind::Stale => self.stale.len(),
                DenyKind::Flaky => self.counts.flaky,
                DenyKind::Orphan => self.orphan_categories.len(),
            };
            if count > 0 && !self.denied.contains(&kind) {
                self.denied.push(kind);
                self.verdict = Verdict::Failed;
            }
        }
    }
}

impl Counts {
    fn count(&mut self, status: Status) -> &mut usize {
        match status {
            Status::Skipped => &mut self.skipped,
            Status::Passed => &mut self.passed,
            Status::NowPassing => &mut self.now_passing,
            Status::Flaky => &mut self.flaky,
            Status::NotRun => &mut self.not_run,
            Status::Known => &mut self.known,
            Status::Unexpected => &mut self.unexpected,
        }
    }

    fn of_status(mut self, status: Status) -> usize {
        *self.count(status)
    }

    pub fn of(tests: &[TriagedTest]) -> Self {
        let mut counts = Self::default();
        tests.iter().for_each(|test| *counts.count(test.status) += 1);
        counts.passed += counts.now_passing;
        counts
    }
}
