//! What a reviewer needs to know of a run's failures: which are regressions, and what else changed.

use chrono::{DateTime, Utc};
use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::Serialize;

use super::evidence::Evidence;
use harness_triage::evaluate::{Reason, Status, TriagedTest};
use harness_triage::history::flakiness::is_flaky;
use harness_triage::history::{RunOrder, StoredOutcome, SuiteRecord, TestRecord, by_run};
use harness_triage::known::{Rule, version};
use harness_triage::model::{COMMIT, PLATFORM_FACTS, SOURCE_COMMIT, TestId};
use harness_triage::signature::Signature;

/// For how many runs a new version, or a failure under a bare entry, is news.
const RECENT_RUNS: usize = 10;

/// A regression, or another failure that the list did not excuse and that no rename explains.
#[derive(Serialize, JsonSchema)]
pub struct NewFailure {
    pub suite: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    #[serde(flatten)]
    pub id: TestId,
    #[serde(flatten)]
    pub signature: Signature,
    pub before: Before,
    /// For a regression.
    pub last_pass: Option<LastPass>,
    /// Whether the history shows it to fail only at times.
    pub is_flaky: bool,
    /// For a failure beside other tests: what runs of one test at a time have shown.
    pub alone: Option<Alone>,
    /// Whether the edited list excuses it.
    pub is_added: bool,
    /// For a regression that was listed already: the entry, which excused any failure.
    pub bare_entry: Option<Reason>,
    /// For an import error: how many tests the file had, if the history knows.
    pub hidden_tests: Option<usize>,
}

/// What earlier runs on the same platform show of a test.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Before {
    /// It is a regression.
    Passed,
    /// It is a new test.
    Absent,
    /// It failed or was skipped in all of them.
    NeverPassed,
    /// There is no such run with all of the suite's tests.
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Alone {
    /// It has failed in the same way with no other test running.
    Failed,
    /// It passed with no other test running, on the same code.
    Passed,
    NotSeen,
}

impl Alone {
    fn of(test: &TriagedTest, own: &SuiteRecord, records: &[&TestRecord]) -> Option<Self> {
        let failure = test.result.outcome.failure().filter(|failure| failure.excusable)?;
        test.suite.was_concurrent(test.id)?.then_some(())?;
        let alone = records.iter().filter(|record| record.suite.is_serial && record.ran());
        let alone: Vec<_> = alone.filter(|record| record.suite.may_share_platform(own)).collect();
        let is_alike = |record: &&&TestRecord| {
            record.cause.as_ref().is_some_and(|cause| cause.covers(test.id, failure) == Some(true))
        };
        let is_same_code = |record: &&&TestRecord| {
            let fact = |name| record.suite.facts.get(name) == own.facts.get(name);
            record.suite.edits == own.edits && [COMMIT, SOURCE_COMMIT].into_iter().all(fact)
        };
        let same_code: Vec<_> = alone.iter().copied().filter(is_same_code).collect();
        Some(match (&same_code[..], alone.last()) {
            _ if same_code.iter().any(is_alike) => Self::Failed,
            ([.., last], _) if !last.saw_failure() => Self::Passed,
            ([], Some(last)) if is_alike(last) => Self::Failed,
            _ => Self::NotSeen,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct LastPass {
    #[schemars(with = "String")]
    pub time: DateTime<Utc>,
    pub commit: Option<String>,
    #[serde(skip)]
    order: RunOrder,
}

#[derive(PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct VersionChange {
    pub fact: String,
    pub from: String,
    pub to: String,
}

impl NewFailure {
    /// `test` has its status under the edited list.
    pub fn of(test: &TriagedTest, evidence: &Evidence) -> Option<Self> {
        let own = evidence.record_of(test.suite)?;
        let is_earlier =
            |suite: &SuiteRecord| suite.order < own.order && suite.may_share_platform(own);
        let records_of = |id: &TestId| evidence.past.get(id).into_iter().flatten();
        // An import error stands for the tests of its file.
        let records: Vec<&TestRecord> = match test.result.outcome.is_import_error() {
            true => evidence
                .past
                .keys()
                .filter(|id| id.is_in_module(test.id))
                .chain([test.id])
                .flat_map(records_of)
                .collect(),
            false => records_of(test.id).collect(),
        };
        let earlier = || records.iter().filter(|record| is_earlier(&record.suite));
        let passes = earlier().filter(|record| {
            matches!(record.outcome, StoredOutcome::Passed | StoredOutcome::Flaky)
        });
        let last_pass =
            passes.map(|pass| &pass.suite).max_by_key(|suite| suite.order).map(|suite| LastPass {
                time: suite.order.time,
                commit: suite.facts.get(COMMIT).cloned(),
                order: suite.order,
            });
        let first_seen = earlier().map(|record| record.suite.order).min().unwrap_or(own.order);
        let lacked_it =
            |suite: &SuiteRecord| suite.lists_all && suite.order < first_seen && is_earlier(suite);
        let before = match last_pass {
            Some(_) => Before::Passed,
            None if evidence.suites().any(lacked_it) => Before::Absent,
            None if first_seen < own.order => Before::NeverPassed,
            None => Before::Unknown,
        };
        Some(Self {
            suite: test.suite.name.clone(),
            variant: test.suite.variant().map(str::to_owned),
            id: test.id.clone(),
            signature: test.signature()?,
            before,
            last_pass,
            // Of the thousands of failures under a bare list, few have ever passed.
            is_flaky: before == Before::Passed
                && is_flaky(
                    records_of(test.id).filter(|record| record.suite.may_share_platform(own)),
                ),
            alone: Alone::of(test, own, &records),
            is_added: test.status == Status::Known,
            bare_entry: None,
            hidden_tests: test.suite.hidden.get(test.id).map(|hidden| hidden.count),
        })
    }
}

/// Whether an entry that excuses any failure hides that the test passed a few runs ago.
pub fn is_hidden_regression(test: &TriagedTest, evidence: &Evidence) -> bool {
    let is_bare = |rule: &Rule| rule.message.is_none() && !rule.entry.flaky;
    let is_recent = |pass: LastPass| {
        let since = evidence.past[test.id].iter().filter(|record| record.suite.order > pass.order);
        by_run(since).len() <= RECENT_RUNS
    };
    test.status == Status::Known
        && test.rule.is_some_and(is_bare)
        && NewFailure::of(test, evidence)
            .is_some_and(|failure| !failure.is_flaky && failure.last_pass.is_some_and(is_recent))
}

/// The versions in which the last run differs from its suites' recent runs.
pub fn version_changes(evidence: &Evidence, failures: &[NewFailure]) -> Vec<VersionChange> {
    let steady = failures.iter().filter(|failure| !failure.is_flaky);
    let oldest_pass = steady.filter_map(|failure| Some(failure.last_pass.as_ref()?.order)).min();
    let platforms: IndexMap<_, _> =
        evidence.last_run().map(|suite| (suite.platform(), suite)).collect();
    let mut changes = IndexSet::new();
    for own in platforms.into_values() {
        let is_earlier =
            |suite: &&SuiteRecord| suite.order < own.order && suite.may_share_platform(own);
        let mut earlier: Vec<_> = evidence.suites().filter(is_earlier).collect();
        earlier.sort_by_key(|suite| std::cmp::Reverse(suite.order));
        let is_relevant = |(age, suite): &(usize, &&SuiteRecord)| {
            *age < RECENT_RUNS || oldest_pass.is_some_and(|pass| suite.order >= pass)
        };
        let relevant = earlier.iter().enumerate().take_while(is_relevant);
        for (fact, to) in own.facts.iter().filter(|(fact, value)| is_version(fact, value)) {
            let from = relevant
                .clone()
                .filter_map(|(_, suite)| suite.facts.get(fact))
                .find(|from| *from != to);
            changes.extend(from.map(|from| VersionChange {
                fact: fact.clone(),
                from: from.clone(),
                to: to.clone(),
            }));
        }
    }
    Vec::from_iter(changes)
}

fn is_version(fact: &str, value: &str) -> bool {
    let is_named_so = fact == SOURCE_COMMIT || fact.ends_with("version") || fact.ends_with("_date");
    !PLATFORM_FACTS.contains(&fact)
        && (is_named_so || version(value.trim_start_matches('v')).is_some())
}
