//! What happened in a run. Every runner and report format ends in these types.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::NaiveDate;
use indexmap::IndexMap;
use indexmap::map::Entry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Facts = BTreeMap<String, String>;

/// A test within its suite, as the runner names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct TestId {
    pub classname: Arc<str>,
    pub name: Arc<str>,
}

impl TestId {
    pub fn new(classname: &str, name: &str) -> Self {
        Self { classname: classname.into(), name: name.into() }
    }
}

/// The form is a valid key of the list.
impl std::fmt::Display for TestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.name.is_empty() { "(nameless)" } else { &self.name };
        match self.classname.is_empty() || self.classname == self.name {
            true => f.write_str(name),
            false => write!(f, "{}::{name}", self.classname),
        }
    }
}

/// The way in which a test failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failure,
    Error,
    Timeout,
    Crash,
    NotStarted,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Failure, Self::Error, Self::Timeout, Self::Crash, Self::NotStarted];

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
    pub text: String,
    /// False for collection, internal and nameless errors, which hide an unknown number of tests.
    pub excusable: bool,
    /// Further failures of the same test, such as of subtests or in teardown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further: Vec<Failure>,
}

impl Failure {
    /// Colour codes and control characters go at once: JUnit XML cannot hold them, and an entry
    /// must fit a run and its XML alike.
    pub fn new(kind: Kind, message: impl AsRef<str>, text: impl AsRef<str>) -> Box<Self> {
        let plain = |text: &str| quick_junit::XmlString::new(text.replace('\t', " ")).into_string();
        let (message, text) = (plain(message.as_ref()), plain(text.as_ref()));
        Box::new(Self { kind, message, text, excusable: true, further: Vec::new() })
    }

    /// This failure and the further ones. Each needs an entry that fits it.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.further)
    }

    /// Adds a later failure of the same test.
    pub fn absorb(&mut self, mut later: Self) {
        self.excusable &= later.excusable;
        let further = std::mem::take(&mut later.further);
        // pytest sums up failed subtests as one more failure, which says nothing new.
        let is_summary = later
            .message
            .strip_prefix("contains ")
            .is_some_and(|rest| rest.trim_end_matches('s').ends_with(" failed subtest"));
        if !is_summary
            && (self.kind, &self.message, &self.text) != (later.kind, &later.message, &later.text)
        {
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
    Flaky(Box<Failure>),
    Failed(Box<Failure>),
    /// Skipped, disabled or expected to fail, with the reason.
    Skipped(Box<str>),
    /// Skipped only because an earlier test of its class failed.
    Blocked,
    /// Never reached.
    NotRun,
}

impl Outcome {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    pub fn ran(&self) -> bool {
        match self {
            Self::Passed | Self::Flaky(_) => true,
            Self::Failed(failure) => failure.excusable && failure.kind != Kind::NotStarted,
            Self::Skipped(_) | Self::Blocked | Self::NotRun => false,
        }
    }

    /// Which of two outcomes of one test stands. A listed test starts as `NotRun`.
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
}

/// The results of one suite, or of one raw report.
#[derive(Clone, Debug, Default)]
pub struct SuiteRun {
    pub name: Option<String>,
    /// The report's path, which stands in for a missing name in messages.
    pub source: String,
    pub facts: Facts,
    pub date: Option<NaiveDate>,
    /// In the order of running.
    pub results: IndexMap<TestId, TestResult>,
    /// Tests that exist, but that a filter left out.
    pub unselected: Vec<TestId>,
    /// Whether `results` and `unselected` are known to be all of the suite's tests.
    pub fully_listed: bool,
    /// How many tests must have run.
    pub minimum: usize,
    /// Why the results may not be all there is to know.
    pub problems: Vec<String>,
}

impl SuiteRun {
    /// A test that is reported twice keeps its worse outcome: any failure stands.
    pub fn add(&mut self, id: TestId, new: TestResult) {
        match self.results.entry(id) {
            Entry::Vacant(place) => drop(place.insert(new)),
            Entry::Occupied(place) => {
                let old = place.into_mut();
                old.seconds += new.seconds;
                match (&mut old.outcome, new.outcome) {
                    (Outcome::Failed(first), Outcome::Failed(later)) => first.absorb(*later),
                    (old, new) if new.weight() > old.weight() => *old = new,
                    _ => {}
                }
            }
        }
    }
}

/// A selected suite that did not run because it is optional and its hardware is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeftOut {
    pub suite: String,
    pub reason: String,
}

/// A run folder, or a raw report.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub suites: Vec<SuiteRun>,
    pub left_out: Vec<LeftOut>,
    /// Whether no suite is absent by choice, so that a key without a suite can be stale.
    pub has_every_suite: bool,
    pub problems: Vec<String>,
}
