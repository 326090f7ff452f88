//! What happened in a run. Every runner and report format ends in these types.

mod comparison;
mod gap;
mod producer;
mod ranks;
mod shard;
mod tries;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, NaiveDate, Utc};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use comparison::{Comparison, Mode, PerfOutcome, Point, percent_change};
pub use gap::{Gap, GapKind, Gaps};
pub use producer::{Dialect, Producer, RunOptions};
pub use ranks::{CallColumn, LastCall, RankReport};
pub use shard::Shard;
pub use tries::{FailureRate, Tries};

use crate::error::Result;
use crate::{repeats, secrets, text};

pub type Facts = BTreeMap<String, String>;
pub type Results = Vec<(TestId, TestResult)>;

/// The prefix of the skip reason of a module that skipped itself, and so listed none of its tests.
pub const SKIPPED_MODULE: &str = "collection skipped";

/// The skip reason of a test that an entry with `skip` kept from starting.
pub const SKIPPED_BY_LIST: &str = "not started: the list of known failures skips it";
/// The message of pytest's failure to import a file, or to collect its tests.
pub const COLLECTION_FAILURE: &str = "collection failure";
/// A failure that repeats one of a test's first few is dropped.
const COMPARED_PARTS: usize = 16;

/// The fact that tells a suite's variants apart.
pub const VARIANT: &str = "variant";
/// Further facts that the harness both writes and reads.
pub const VIRTUAL_GPUS: &str = "virtual_gpus";
pub const LIBRARY_FILE: &str = "library_file";
pub const BASELINE_FILE: &str = "baseline_file";
pub const SOURCE_COMMIT: &str = "source_commit";
pub const SOURCE_DIR: &str = "source_folder";
/// The seed of a shuffled run.
pub const SHUFFLE: &str = "shuffle";
/// The faults of `--inject`.
pub const INJECT: &str = "inject";

pub const COMMIT: &str = "commit";

/// The facts that identify a platform. Others, like a version, change over time and never return.
pub const PLATFORM_FACTS: [&str; 9] =
    [VARIANT, "backend", "library", "gpu", "arch", "gpus", VIRTUAL_GPUS, "os", "platform"];

/// The facts that all parts of one run must share.
pub fn defining_facts() -> impl Iterator<Item = &'static str> {
    PLATFORM_FACTS.into_iter().chain([COMMIT])
}

pub fn parse_fact(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.ok_or_else(|| error!(Usage, "expected KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

/// A suite's name with its variant's.
pub fn label(suite: &str, variant: Option<&str>) -> String {
    variant.map_or_else(|| suite.to_owned(), |variant| format!("{suite}[{variant}]"))
}

/// A test within its suite, as the runner names it.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct TestId {
    pub classname: Arc<str>,
    pub name: Box<str>,
}

impl TestId {
    pub fn new(classname: &str, name: &str) -> Self {
        Self { classname: classname.into(), name: name.into() }
    }

    /// The id of a runner's failure that belongs to none of its tests.
    pub fn outside_tests() -> Self {
        Self::new("", "outside tests")
    }

    /// Whether this test is in `module`, the id that pytest gives to a file, class or directory.
    pub fn is_in_module(&self, module: &Self) -> bool {
        let rest = match &*module.classname {
            "" => Some(&*self.classname),
            parent => self.classname.strip_prefix(parent).and_then(|rest| rest.strip_prefix('.')),
        };
        let rest = rest.and_then(|rest| rest.strip_prefix(&*module.name));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

/// The displayed form is a valid key of the list.
impl std::fmt::Display for TestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.name.is_empty() { "(nameless)" } else { &self.name };
        match self.classname.is_empty() || *self.classname == *self.name {
            true => f.write_str(name),
            false => write!(f, "{}::{name}", self.classname),
        }
    }
}

/// The way in which a test failed.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failure,
    Error,
    Timeout,
    Crash,
    NotStarted,
}

impl Kind {
    const ALL: [Self; 5] =
        [Self::Failure, Self::Error, Self::Timeout, Self::Crash, Self::NotStarted];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// Whether the test was stopped, or never started, and so could not report an error itself.
    pub fn is_cut_off(self) -> bool {
        matches!(self, Self::Timeout | Self::Crash | Self::NotStarted)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Failure => "failure",
            Self::Error => "error",
            Self::Timeout => "timeout",
            Self::Crash => "crash",
            Self::NotStarted => "not_started",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub kind: Kind,
    pub message: Box<str>,
    pub text: Box<str>,
    /// False for collection, internal and nameless errors, which hide an unknown number of tests.
    pub excusable: bool,
    /// Further failures of the same test, such as of subtests or in teardown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further: Vec<Failure>,
    /// Set by an adapter if this failure only summarises the test's other failures.
    #[serde(skip)]
    pub is_summary: bool,
}

impl Failure {
    /// Masks secrets, and strips colour codes and control characters. JUnit XML cannot hold those,
    /// and an entry must match both a run and its XML.
    pub fn new(kind: Kind, message: impl AsRef<str>, text: impl AsRef<str>) -> Arc<Self> {
        let plain = |text: &str| -> Box<str> { secrets::mask(&text::plain(text)).into() };
        let (message, text) = (plain(message.as_ref()), plain(text.as_ref()));
        let further = Vec::new();
        Arc::new(Self { kind, message, text, excusable: true, further, is_summary: false })
    }

    /// Whether a file could not be imported. Of the failures that hide tests, only this can be
    /// listed.
    pub fn is_import_error(&self) -> bool {
        !self.excusable && &*self.message == COLLECTION_FAILURE
    }

    /// This failure and the further ones. Each needs an entry that fits it.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.further)
    }

    /// Adds a later failure of the same test.
    pub fn merge_from(&mut self, later: Arc<Self>) {
        let mut later = Arc::unwrap_or_clone(later);
        self.excusable &= later.excusable;
        let further = std::mem::take(&mut later.further);

        let is_same = |part: &Self| {
            (part.kind, &part.message, &part.text) == (later.kind, &later.message, &later.text)
        };
        if !later.is_summary && !self.parts().take(COMPARED_PARTS).any(is_same) {
            self.further.push(later);
        }
        self.further.extend(further);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    /// Failed, then passed on a retry.
    Flaky(Arc<Failure>),
    Failed(Arc<Failure>),
    /// Skipped, disabled or expected to fail, with the reason.
    Skipped(Box<str>),
    /// Skipped only because an earlier test of its class failed.
    Blocked,
    /// Never reached.
    NotRun,
}

impl Outcome {
    /// A pass on a retry, where the runner does not say how the test failed before.
    pub fn after_unreported_failure() -> Self {
        Self::Flaky(Failure::new(Kind::Failure, "an earlier attempt failed", ""))
    }

    /// The failure of a failed test, or of a flaky test's failed attempt.
    #[inline]
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) | Self::Flaky(failure) => Some(failure),
            _ => None,
        }
    }

    /// Whether this is the outcome of a module whose tests were never listed.
    #[inline]
    pub fn is_skipped_module(&self) -> bool {
        matches!(self, Self::Skipped(reason) if reason.starts_with(SKIPPED_MODULE))
    }

    #[inline]
    pub fn is_skipped_by_list(&self) -> bool {
        matches!(self, Self::Skipped(reason) if &**reason == SKIPPED_BY_LIST)
    }

    #[inline]
    pub fn is_import_error(&self) -> bool {
        matches!(self, Self::Failed(failure) if failure.is_import_error())
    }

    #[inline]
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    #[inline]
    pub fn ran(&self) -> bool {
        match self {
            Self::Passed | Self::Flaky(_) => true,
            Self::Failed(failure) => failure.excusable && failure.kind != Kind::NotStarted,
            Self::Skipped(_) | Self::Blocked | Self::NotRun => false,
        }
    }

    /// When a test has two outcomes, the heavier is kept. A listed test starts as `NotRun`.
    fn weight(&self) -> u8 {
        match self {
            Self::NotRun => 0,
            Self::Skipped(_) => 1,
            Self::Passed => 2,
            Self::Flaky(_) => 3,
            Self::Blocked => 4,
            Self::Failed(_) => 5,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TestResult {
    pub outcome: Outcome,
    pub seconds: f64,
    /// How much the test printed, as far as its runner tells.
    pub output_bytes: u64,
}

impl TestResult {
    #[inline]
    pub fn new(outcome: Outcome, seconds: f64) -> Self {
        Self { outcome, seconds, output_bytes: 0 }
    }

    /// Like [`merge_from`](Self::merge_from) for a test that ran again, so time and output do not add up.
    pub fn absorb_round(&mut self, later: Self) {
        let most = (self.seconds.max(later.seconds), self.output_bytes.max(later.output_bytes));
        self.merge_from(later);
        (self.seconds, self.output_bytes) = most;
    }

    /// Merges a second result of the same test. The worse outcome is kept, so no failure is lost.
    pub fn merge_from(&mut self, later: Self) {
        self.seconds += later.seconds;
        self.output_bytes = self.output_bytes.saturating_add(later.output_bytes);
        match (&mut self.outcome, later.outcome) {
            (Outcome::Failed(first), Outcome::Failed(later)) => {
                Arc::make_mut(first).merge_from(later)
            }
            (own, later) if later.weight() > own.weight() => *own = later,
            _ => {}
        }
    }
}

/// What is known of a test besides its outcome.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Detail {
    /// The test's timeout, in seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<f64>,
    /// The test's log file, relative to the run directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// When its first attempt began, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<i64>,
    /// When its last attempt ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<i64>,
    /// Whether another test ran at the same time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub concurrent: Option<bool>,
    /// The number of the worker process that made its first attempt, if its runner has workers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<u32>,
    /// With `--repeat`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tries: Option<Tries>,
    /// Whether it failed after other tests in a worker, and passed only in a fresh one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fresh_worker: bool,
    /// The most bytes that it used of a GPU which tests share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<u64>,
    /// What its ranks were doing when it first failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ranks: Option<Box<RankReport>>,
    /// Names and values that the test recorded, as with pytest's `record_property`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<(String, String)>,
}

/// Merges each repeated test of `results[start..]` into its first occurrence.
pub fn merge_repeats(
    results: &mut Results,
    start: usize,
    merge: impl Fn(&mut TestResult, TestResult),
) {
    let part = &mut results[start..];
    let repeats = repeats::find(part, |(id, _)| id);
    for &(later, first) in &repeats {
        let later = std::mem::replace(&mut part[later].1, TestResult::new(Outcome::NotRun, 0.0));
        merge(&mut part[first].1, later);
    }
    repeats::remove(results, start, &repeats);
}

/// The tests of a file when it was last imported.
#[derive(Clone, Copy, Debug)]
pub struct HiddenTests {
    pub count: usize,
    /// Whether they are from a run of all the suite's tests.
    pub is_complete: bool,
}

/// The results of one suite, or of one raw report.
#[derive(Clone, Debug, Default)]
pub struct SuiteRun {
    pub name: Option<String>,
    /// The report's path, which stands in for a missing name in messages.
    pub source: String,
    pub producer: Producer,
    pub facts: Facts,
    pub date: Option<NaiveDate>,
    /// Each test once, in the runner's order.
    pub results: Results,
    /// How much was printed outside the tests.
    pub output_bytes: u64,
    /// Tests that exist, but that a filter left out or an import error hides.
    pub unselected: Vec<TestId>,
    /// What the history knows of each file that could not be imported.
    pub hidden: foldhash::HashMap<TestId, HiddenTests>,
    /// Whether `results` and `unselected` are known to be all of the suite's tests.
    pub fully_listed: bool,
    /// How many tests must have run.
    pub minimum: usize,
    /// Why the results may be incomplete.
    pub problems: Vec<Gap>,
    pub warnings: Vec<String>,
    pub details: foldhash::HashMap<TestId, Detail>,
    /// The timings of a `perf` suite, whose facts name the `baseline` and the `library`.
    pub comparisons: indexmap::IndexMap<TestId, Comparison>,
    /// Whether any of its tests ran beside another test, if that is known.
    pub is_parallel: Option<bool>,
    /// Equal for runs of the same config, suite facts and tests.
    pub fingerprint: Option<String>,
}

impl SuiteRun {
    #[inline]
    pub fn variant(&self) -> Option<&str> {
        self.facts.get(VARIANT).map(String::as_str)
    }

    pub fn label(&self) -> Option<String> {
        Some(label(self.name.as_ref()?, self.variant()))
    }

    /// The suite's label, or the report's path if the suite has no name.
    pub fn display_name(&self) -> String {
        self.label().unwrap_or_else(|| self.source.clone())
    }

    pub fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.results.iter().map(|(_, result)| &result.outcome)
    }

    pub fn tests(&self) -> impl Iterator<Item = &TestId> {
        self.results.iter().map(|(id, _)| id)
    }

    pub fn unimportable_files(&self) -> impl Iterator<Item = &TestId> {
        self.results.iter().filter(|(_, result)| result.outcome.is_import_error()).map(|(id, _)| id)
    }

    /// Whether another test ran at the same time as this one, if that is known.
    pub fn was_concurrent(&self, id: &TestId) -> Option<bool> {
        self.details.get(id).and_then(|detail| detail.concurrent).or(self.is_parallel)
    }

    /// The options with which it tested something else than the config says.
    pub fn overrides(&self) -> Vec<&'static str> {
        let Producer::Harness { options } = &self.producer else { return Vec::new() };
        let RunOptions { libraries, baseline, source, faults, .. } = options.for_suite(&self.facts);
        let given = [
            (!libraries.is_empty(), "--library"),
            (baseline.is_some(), "--baseline"),
            (source.is_some(), "--source"),
            (!faults.is_empty(), "--inject"),
            (self.facts.contains_key(SHUFFLE), "--shuffle"),
        ];
        given.into_iter().filter_map(|(is_given, option)| is_given.then_some(option)).collect()
    }

    pub fn tries_of(&self, id: &TestId) -> Option<Tries> {
        self.details.get(id)?.tries
    }

    pub fn has_import_error(&self) -> bool {
        self.unimportable_files().next().is_some()
    }

    /// Whether a test that is in neither `results` nor `unselected` does not exist.
    pub fn shows_every_test(&self) -> bool {
        self.fully_listed
            && !self.results.is_empty()
            && self.hiding_unknown_tests().next().is_none()
    }

    /// The errors and skipped modules whose tests are in neither `results` nor `unselected`.
    pub fn hiding_unknown_tests(&self) -> impl Iterator<Item = &(TestId, TestResult)> {
        self.results.iter().filter(|(id, result)| match &result.outcome {
            Outcome::Failed(failure) => {
                !failure.excusable && !self.hidden.get(id).is_some_and(|hidden| hidden.is_complete)
            }
            other => other.is_skipped_module(),
        })
    }
}

/// A selected suite that did not run because it is optional and its hardware is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeftOut {
    pub suite: String,
    pub reason: String,
}

/// What a run of a stage tested.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageRun {
    pub name: String,
    pub commit: String,
    /// A hash of the tracked files that can change a result.
    pub content: String,
}

/// The contents of a run directory, or of a raw report.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub source: String,
    /// Identifies a run by the harness. Its record and its XML have the same id.
    pub id: Option<String>,
    pub time: Option<DateTime<Utc>>,
    /// When its file was last written, which stands in for a missing `time` in the history.
    pub modified: Option<DateTime<Utc>>,
    pub suites: Vec<SuiteRun>,
    pub left_out: Vec<LeftOut>,
    /// Whether no suite is absent by choice, so that a key without a suite can be stale.
    pub has_every_suite: bool,
    pub problems: Vec<Gap>,
    pub scope: Option<String>,
    /// The facts of the node and the command line, which each suite has too.
    pub facts: Facts,
    pub shard: Option<Shard>,
    pub stage: Option<StageRun>,
    /// A hash of the assignment of tests to shards. Equal for the shards of one run.
    pub plan: Option<String>,
    /// A hash of the uncommitted edits that it tested, if it is known to have had any.
    pub edits: Option<String>,
}

impl Run {
    /// Such a run says nothing of how the tests usually do.
    pub fn has_injected_faults(&self) -> bool {
        let is_injected = |suite: &SuiteRun| matches!(&suite.producer, Producer::Harness { options } if !options.faults.is_empty());
        self.suites.iter().any(is_injected)
    }
}

/// Masks secrets in a test's id, as in records, lists and histories. Only runners need the real id.
pub fn mask_id(id: &TestId) -> Cow<'_, TestId> {
    match (secrets::mask_name(&id.classname), secrets::mask_name(&id.name)) {
        (Cow::Borrowed(_), Cow::Borrowed(_)) => Cow::Borrowed(id),
        (classname, name) => Cow::Owned(TestId::new(&classname, &name)),
    }
}

/// Masks the tests' names, but not their classes.
pub fn mask_names(results: &mut Results) {
    let batches = results.par_chunks_mut(repeats::PARALLEL_BATCH);
    batches.for_each(|batch| secrets::mask_each_name(batch.iter_mut().map(|(id, _)| &mut id.name)));
}
