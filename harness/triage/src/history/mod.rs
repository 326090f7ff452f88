//! What tests did in earlier runs, and which facts went with that.

mod cause;
pub mod flakiness;
pub mod suite_tests;

use std::rc::Rc;

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

pub use cause::{Cause, adds_exit_code, are_alike};
pub use suite_tests::SuiteTests;

use crate::known::{Version, version};
use crate::model::{Facts, Outcome, PLATFORM_FACTS, SuiteRun, TestId, Tries};

const NO_GPU: &str = "no GPU";

/// Each test's records, oldest first.
pub type TestRecords = IndexMap<TestId, Vec<TestRecord>>;

/// Orders runs. All parts of one run compare equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunOrder {
    pub time: DateTime<Utc>,
    pub serial: i64,
}

/// One suite in one run.
#[derive(Clone, Default)]
pub struct SuiteRecord {
    /// The row id in the history, or a unique negative number if the suite is not stored.
    pub id: i64,
    pub order: RunOrder,
    pub fingerprint: String,
    pub source: String,
    pub name: Option<String>,
    pub facts: Facts,
    /// False if the run was cut short.
    pub is_whole: bool,
    /// Whether a test that has no result here did not exist.
    pub lists_all: bool,
    /// A hash of the uncommitted edits, if it is known to have had any.
    pub edits: Option<String>,
    pub stage: Option<String>,
    /// Whether later runs must cover about as many tests as this one.
    pub is_reference: bool,
    /// Whether its tests are known to have run one at a time.
    pub is_serial: bool,
    /// The options with which it tested something else than its commit's config says, between
    /// spaces.
    pub overrides: String,
}

impl SuiteRecord {
    /// What a suite says of itself, without its run.
    pub fn unstored(suite: &SuiteRun) -> Self {
        let (name, facts) = (suite.name.clone(), suite.facts.clone());
        let (is_serial, overrides) =
            (suite.is_parallel == Some(false), suite.overrides().join(" "));
        Self { name, facts, is_serial, overrides, ..Self::default() }
    }

    /// A raw report without a name may be of any suite.
    pub fn may_be_of(&self, suite: Option<&str>) -> bool {
        self.name.as_deref().zip(suite).is_none_or(|(own, other)| own == other)
    }

    /// Whether neither the suite names nor the platform facts conflict.
    pub fn may_share_platform(&self, other: &Self) -> bool {
        let agree = |fact: &&str| {
            self.facts.get(*fact).zip(other.facts.get(*fact)).is_none_or(|(a, b)| a == b)
        };
        self.may_be_of(other.name.as_deref()) && PLATFORM_FACTS.iter().all(agree)
    }

    /// Whether this may be the suite of `other`, and has all the platform facts of `other`.
    pub fn is_on_platform_of(&self, other: &Self) -> bool {
        let has = |fact: &&str| {
            other.facts.get(*fact).is_none_or(|value| self.facts.get(*fact) == Some(value))
        };
        self.may_be_of(other.name.as_deref()) && PLATFORM_FACTS.iter().all(has)
    }

    pub fn platform(&self) -> (Option<&str>, [Option<&String>; PLATFORM_FACTS.len()]) {
        (self.name.as_deref(), PLATFORM_FACTS.map(|fact| self.facts.get(fact)))
    }

    pub fn versions(&self) -> impl Iterator<Item = (&String, Version)> {
        self.facts.iter().filter_map(|(fact, value)| Some((fact, version(value)?)))
    }

    /// Whether any version fact is older than in `other`.
    pub fn is_behind(&self, other: &Self) -> bool {
        self.versions()
            .any(|(fact, own)| other.facts.get(fact).and_then(|value| version(value)) > Some(own))
    }

    /// Like ` on gpu H100, 8 GPUs`, or nothing.
    pub fn on_platform(&self) -> String {
        let describe = |fact| Some(describe_fact(fact, self.facts.get(fact)?));
        on_facts(PLATFORM_FACTS.into_iter().filter_map(describe).collect())
    }
}

/// Like `torch 2.11`. A count of GPUs is spelled out, since `gpus 1` reads like a device's number.
pub fn describe_fact(name: &str, value: &str) -> String {
    match (name, value.parse()) {
        ("gpus", Ok(0)) => NO_GPU.into(),
        ("gpus", Ok(count)) => crate::text::counted(count, "GPU"),
        _ => format!("{name} {value}"),
    }
}

/// Joins described facts into ` on gpu H100, 8 GPUs`, ` on os linux without a GPU`, or nothing.
pub fn on_facts(mut facts: Vec<String>) -> String {
    let names_gpu = facts.iter().any(|fact| fact.starts_with("gpu "));
    let no_gpu = facts.iter().position(|fact| fact == NO_GPU && !names_gpu);
    let suffix = no_gpu.map(|at| facts.remove(at)).map_or("", |_| " without a GPU");
    if facts.is_empty() { suffix.into() } else { format!(" on {}{suffix}", facts.join(", ")) }
}

/// The numbers are stored in users' histories, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StoredOutcome {
    NotRun = 0,
    Skipped = 1,
    Passed = 2,
    Flaky = 3,
    Failed = 4,
}

impl StoredOutcome {
    pub const ALL: [Self; 5] =
        [Self::NotRun, Self::Skipped, Self::Passed, Self::Flaky, Self::Failed];

    #[inline]
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Passed => Self::Passed,
            Outcome::Flaky(_) => Self::Flaky,
            Outcome::Failed(_) => Self::Failed,
            Outcome::Skipped(_) => Self::Skipped,
            Outcome::Blocked | Outcome::NotRun => Self::NotRun,
        }
    }
}

#[derive(Clone)]
pub struct TestRecord {
    pub suite: Rc<SuiteRecord>,
    pub outcome: StoredOutcome,
    pub cause: Option<Rc<Cause>>,
    pub seconds: f64,
    /// With `--repeat`.
    pub tries: Option<Tries>,
}

impl TestRecord {
    /// `record` describes `suite`, which is not from the history.
    pub fn unstored(
        (record, suite): (&Rc<SuiteRecord>, &SuiteRun),
        id: &TestId,
        outcome: &Outcome,
        seconds: f64,
    ) -> Self {
        let cause = outcome.failure().map(|failure| Rc::new(Cause::of(id, failure)));
        let (outcome, tries) = (StoredOutcome::of(outcome), suite.tries_of(id));
        Self { suite: record.clone(), outcome, cause, seconds, tries }
    }

    /// The attempts that are known, of a test that ran.
    pub fn all_tries(&self) -> Tries {
        let passes = (self.outcome != StoredOutcome::Failed).into();
        self.tries.unwrap_or(Tries { failures: self.saw_failure().into(), passes })
    }

    /// Whether the test both failed and passed in this run.
    pub fn is_mixed(&self) -> bool {
        self.ran() && self.all_tries().is_mixed()
    }

    pub fn ran(&self) -> bool {
        self.outcome >= StoredOutcome::Passed
    }

    /// A failed attempt before a pass counts too.
    pub fn saw_failure(&self) -> bool {
        self.outcome >= StoredOutcome::Flaky
    }
}

/// The worst record of each run. `records` must be in run order.
pub fn by_run<'a>(records: impl Iterator<Item = &'a TestRecord>) -> Vec<&'a TestRecord> {
    let mut runs: Vec<&TestRecord> = Vec::new();
    for record in records {
        match runs.last_mut() {
            Some(last) if last.suite.order == record.suite.order => {
                if record.outcome > last.outcome {
                    *last = record;
                }
            }
            _ => runs.push(record),
        }
    }
    runs
}

/// A fact's value, with a version cut to its first two numbers.
pub fn major_minor(value: &str) -> String {
    version(value).map_or_else(|| value.to_owned(), |version| version.to_string())
}

/// The names of all facts in `records`, with the platform facts first.
pub fn fact_names<'a>(records: &[&'a TestRecord]) -> Vec<&'a str> {
    let names = records.iter().flat_map(|record| record.suite.facts.keys());
    let names: std::collections::BTreeSet<_> = names.map(String::as_str).collect();
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by_key(|name| {
        PLATFORM_FACTS.iter().position(|fact| fact == name).unwrap_or(usize::MAX)
    });
    names
}
