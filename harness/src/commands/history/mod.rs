//! What `harness history TEST` finds. Serialised, it is the output of `--format json`.

mod correlation;
pub mod import;
mod lineage;

use std::path::Path;

use chrono::{DateTime, Utc};
use correlation::{CommitChange, CorrelatedFact, commit_changes, correlated_facts};
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};
use lineage::NameSpan;
use schemars::JsonSchema;
use serde::Serialize;

use crate::git::ancestry::{Ancestry, CommitRelation};
use crate::store::history::History;
use harness_triage::error::{At, Result};
use harness_triage::history::flakiness::by_platform;
use harness_triage::history::{Cause, StoredOutcome, TestRecord, adds_exit_code, major_minor};
use harness_triage::known::key::hint;
use harness_triage::model::{Facts, FailureRate, TestId, Tries};
use harness_triage::signature::Signature;

#[derive(Serialize, JsonSchema)]
#[schemars(title = "History")]
pub struct TestHistories {
    pub version: u32,
    /// Each test that the key names.
    pub tests: Vec<TestHistory>,
}

#[derive(Serialize, JsonSchema)]
pub struct TestHistory {
    pub suite: Option<String>,
    /// The test's names, oldest first.
    pub names: Vec<TestId>,
    /// The facts that changed when the test began to fail.
    #[serde(rename = "turns")]
    pub correlated_facts: Vec<CorrelatedFact>,
    /// The commits on which the test began to fail or passed again, oldest first.
    pub commits: Vec<CommitChange>,
    /// Oldest first.
    pub runs: Vec<HistoryEntry>,
}

#[derive(Serialize, JsonSchema)]
pub struct HistoryEntry {
    #[schemars(with = "String")]
    pub time: DateTime<Utc>,
    pub source: String,
    pub facts: Facts,
    #[serde(flatten)]
    pub id: TestId,
    pub outcome: StoredOutcome,
    #[serde(flatten)]
    pub signature: Option<Signature>,
    /// The recorded signature, if `signature` is a newer one for the same failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outdated_signature: Option<String>,
    pub seconds: f64,
    /// For a run with `--repeat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<FailureRate>,
}

/// Uses only the runs that may be of `suite` and that have `facts`. `checkout` orders the commits.
pub fn query(
    history: &History,
    key: &str,
    suite: Option<&str>,
    facts: &[(String, String)],
    checkout: &Path,
) -> Result<TestHistories> {
    let tests = history.tests_spelled(key)?;
    if tests.is_empty() {
        let all = history.tests()?;
        let hint = hint(key, all.iter().map(|(_, id)| id));
        return Err(format!("no run has the test {key:?}{hint}")).at(&history.path);
    }
    let mut suites = history.suite_records()?;
    let fits = |value: &String, wanted: &String| value == wanted || major_minor(value) == *wanted;
    suites.retain(|run| run.may_be_of(suite));
    for (fact, wanted) in facts {
        suites.retain(|run| run.facts.get(fact).is_some_and(|value| fits(value, wanted)));
    }
    // Without git, the order of the runs stands for that of their commits.
    let ancestry = Ancestry::of(checkout, suites.iter().map(|suite| &**suite))
        .unwrap_or_else(|_| Ancestry::without_commits(CommitRelation::Unknown));
    let mut histories: Vec<TestHistory> = Vec::new();
    for (records, test) in history.records(&suites, &tests)?.into_iter().zip(tests) {
        for (suite, records) in by_suite(records) {
            if !histories.iter().any(|known| known.suite == suite && known.names.contains(&test.1))
            {
                let own = NameSpan { test: test.clone(), records };
                histories.push(test_history(
                    suite,
                    &lineage::of(history, &suites, own)?,
                    &ancestry,
                ));
            }
        }
    }
    if histories.is_empty() {
        return Err(format!("no run of that suite and with those facts has {key:?}"))
            .at(&history.path);
    }
    Ok(TestHistories { version: 1, tests: histories })
}

/// Groups records by suite. Unnamed reports join the test's named suite, if it has only one.
fn by_suite(records: Vec<TestRecord>) -> IndexMap<Option<String>, Vec<TestRecord>> {
    let mut names = records.iter().filter_map(|record| record.suite.name.as_ref());
    let only = names.next().filter(|first| names.all(|name| name == *first)).cloned();
    let mut suites: IndexMap<_, Vec<_>> = IndexMap::new();
    for record in records {
        suites.entry(record.suite.name.clone().or_else(|| only.clone())).or_default().push(record);
    }
    suites
}

/// Maps each signature that is outdated, or lacks the exit code, to the current one for its
/// failure.
fn successors<'a>(records: &[&'a TestRecord]) -> HashMap<&'a Cause, &'a Cause> {
    let causes = || records.iter().filter_map(|record| record.cause.as_deref());
    let (outdated, current): (IndexSet<_>, IndexSet<_>) =
        causes().partition(|cause| cause.is_outdated);
    let mut successors = HashMap::default();
    for old in outdated {
        let same = current.iter().find(|new| new.signature == old.signature);
        let same = same.or_else(|| current.iter().find(|new| old.is_same_as(new) == Some(true)));
        successors.extend(same.map(|new| (old, *new)));
    }
    // An old signature of only a banner cannot be compared, so pair it with the adjacent failure.
    for runs in by_platform(records.iter().copied()) {
        let causes: Vec<_> = runs.iter().filter_map(|run| run.cause.as_deref()).collect();
        for pair in causes.windows(2).filter(|pair| pair[0].is_same_as(pair[1]).is_none()) {
            let old = usize::from(pair[1].is_outdated);
            successors.entry(pair[old]).or_insert(pair[1 - old]);
        }
    }
    for old in &current {
        if let Some(new) = current.iter().find(|new| adds_exit_code(&new.signature, &old.signature))
        {
            successors.values_mut().filter(|own| *own == old).for_each(|own| *own = new);
            successors.insert(old, new);
        }
    }
    successors
}

fn test_history(suite: Option<String>, spans: &[NameSpan], ancestry: &Ancestry) -> TestHistory {
    let records: Vec<_> = spans.iter().flat_map(|span| &span.records).collect();
    let successors = successors(&records);
    let entry = |id: &TestId, record: &TestRecord| {
        let stored = record.cause.as_deref();
        let shown = stored.map(|cause| &successors.get(cause).unwrap_or(&cause).signature);
        let outdated = stored.map(|cause| &cause.signature).filter(|own| Some(*own) != shown);
        HistoryEntry {
            time: record.suite.order.time,
            source: record.suite.source.clone(),
            facts: record.suite.facts.clone(),
            id: id.clone(),
            outcome: record.outcome,
            signature: shown.cloned(),
            outdated_signature: outdated.map(|signature| signature.text.clone()),
            seconds: record.seconds,
            repeats: record.tries.map(Tries::rate),
        }
    };
    let runs =
        spans.iter().flat_map(|span| span.records.iter().map(|run| entry(&span.test.1, run)));
    let names = spans.iter().map(|span| span.test.1.clone()).collect();
    let correlated_facts = correlated_facts(&records);
    let commits = commit_changes(&records, &correlated_facts, ancestry);
    TestHistory { suite, names, correlated_facts, commits, runs: runs.collect() }
}
