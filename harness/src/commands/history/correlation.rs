//! Finds the facts and the commits whose change goes with a change of outcome.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::commands::gate::short_hash;
use crate::git::ancestry::{Ancestry, CommitRelation};
use harness_triage::history::flakiness::by_platform;
use harness_triage::history::{StoredOutcome, TestRecord, describe_fact, fact_names, major_minor};
use harness_triage::model::COMMIT;
use harness_triage::text::counted;

const MAX_VALUES_SHOWN: usize = 3;

/// A test that passed with one value of a fact, and fails in every run with others.
#[derive(Serialize, JsonSchema)]
pub struct CorrelatedFact {
    pub fact: String,
    pub passed_on: String,
    pub passes: usize,
    /// The number of runs with the value `passed_on`.
    pub runs: usize,
    pub fails_on: Vec<String>,
}

impl std::fmt::Display for CorrelatedFact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { fact, passed_on, passes, runs, fails_on } = self;
        match (passes, runs) {
            (1, 1) => write!(f, "passed in the one run")?,
            _ if passes == runs => write!(f, "passed in all {runs} runs")?,
            _ => write!(f, "passed in {passes} of {runs} runs")?,
        }
        let (named, others) = fails_on.split_at(fails_on.len().min(MAX_VALUES_SHOWN));
        // Only a count of GPUs needs its noun again.
        let describe = |value: &String| {
            if fact == "gpus" { describe_fact(fact, value) } else { value.clone() }
        };
        let named: Vec<_> = named.iter().map(describe).collect();
        write!(f, " on {}, fails on {}", describe_fact(fact, passed_on), named.join(", "))?;
        match others.len() {
            0 => Ok(()),
            count => write!(f, " and {}", counted(count, "other")),
        }
    }
}

pub fn correlated_facts(records: &[&TestRecord]) -> Vec<CorrelatedFact> {
    let ran: Vec<_> = records.iter().copied().filter(|record| record.ran()).collect();
    let of_fact =
        |fact| correlate(&ran, fact, major_minor).or_else(|| correlate(&ran, fact, str::to_owned));
    let mut correlations: Vec<_> = fact_names(&ran).into_iter().filter_map(of_fact).collect();
    // The commit changes all the time, so it is reported only if no other fact correlates.
    if correlations.len() > 1 {
        correlations.retain(|correlation| correlation.fact != COMMIT);
    }
    correlations
}

fn correlate(ran: &[&TestRecord], fact: &str, read: fn(&str) -> String) -> Option<CorrelatedFact> {
    let with_value = |record: &&TestRecord| {
        Some((read(record.suite.facts.get(fact)?), record.outcome == StoredOutcome::Failed))
    };
    let runs: Vec<_> = ran.iter().filter_map(with_value).collect();
    // The number of runs and of passes, for each value.
    let mut counts: IndexMap<&str, (usize, usize)> = IndexMap::new();
    for (value, failed) in &runs {
        let (all, passes) = counts.entry(value).or_default();
        (*all, *passes) = (*all + 1, *passes + usize::from(!failed));
    }
    let always_fails = |value: &str| counts[value].1 == 0;
    let last_failure = runs.iter().rposition(|(_, failed)| *failed)?;
    if !always_fails(&runs[last_failure].0) {
        return None;
    }
    // If nearly every run has a new value, any stray failure would look like a correlation.
    let last_pass = runs.iter().rposition(|(_, failed)| !failed)?;
    let start = match fact == COMMIT || counts.len() * 2 > runs.len() && counts.len() > 2 {
        true => Some(last_pass + 1).filter(|start| *start < runs.len())?,
        false => runs.iter().position(|(value, _)| always_fails(value))?,
    };
    let (before, after) = runs.split_at(start);
    // The test must have passed until then, or go on passing with another value.
    let passing = before.iter().rfind(|(value, _)| !always_fails(value));
    let (passed_on, failed) =
        passing.or_else(|| runs.get(start..last_failure)?.iter().find(|(_, failed)| !failed))?;
    // If the test also fails with the other values, this fact's change is a coincidence.
    let mut others =
        after.iter().filter(|(value, _)| !always_fails(value)).map(|(_, failed)| *failed);
    if *failed || others.clone().next() == Some(true) || others.next_back() == Some(true) {
        return None;
    }
    let failing = after.iter().map(|(value, _)| value).filter(|value| always_fails(value));
    let fails_on: indexmap::IndexSet<_> = failing.cloned().collect();
    let (runs, passes) = counts[passed_on.as_str()];
    (!fails_on.is_empty()).then(|| CorrelatedFact {
        fact: fact.to_owned(),
        passed_on: passed_on.clone(),
        passes,
        runs,
        fails_on: fails_on.into_iter().collect(),
    })
}

/// A tested commit whose outcome differs from that of the tested commit before it.
#[derive(Serialize, JsonSchema)]
pub struct CommitChange {
    pub commit: String,
    /// `failed` or `passed`.
    pub outcome: StoredOutcome,
    /// The last tested commit with the other outcome. The cause is after it.
    pub after: String,
}

impl std::fmt::Display for CommitChange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (commit, after) = (short_hash(&self.commit), short_hash(&self.after));
        match self.outcome {
            StoredOutcome::Failed => {
                write!(f, "began to fail on commit {commit}, after passing on {after}")
            }
            _ => write!(f, "passed again on commit {commit}, after failing on {after}"),
        }
    }
}

impl CorrelatedFact {
    fn covers(&self, run: &TestRecord) -> bool {
        let value = run.suite.facts.get(&self.fact);
        let is_failing = |value: &String| self.fails_on.contains(value);
        value.is_some_and(|value| is_failing(value) || is_failing(&major_minor(value)))
    }

    /// Whether the test passed with another value, on the first failing commit or later.
    fn is_proven(&self, runs: &[&TestRecord]) -> bool {
        let Some(first) = runs.iter().position(|run| self.covers(run)) else { return false };
        let commit = runs[first].suite.facts.get(COMMIT);
        let is_not_before =
            |position, run: &TestRecord| position > first || run.suite.facts.get(COMMIT) == commit;
        let mut passes =
            runs.iter().enumerate().filter(|(_, run)| run.outcome != StoredOutcome::Failed);
        self.fact != COMMIT && passes.any(|(position, run)| is_not_before(position, run))
    }
}

pub fn commit_changes(
    records: &[&TestRecord],
    correlations: &[CorrelatedFact],
    ancestry: &Ancestry,
) -> Vec<CommitChange> {
    let mut runs = records.to_vec();
    runs.retain(|run| {
        run.ran() && run.suite.edits.is_none() && run.suite.facts.contains_key(COMMIT)
    });
    let proven: Vec<_> =
        correlations.iter().filter(|correlation| correlation.is_proven(&runs)).collect();
    runs.retain(|run| !proven.iter().any(|correlation| correlation.covers(run)));
    let position = |run: &TestRecord| match ancestry.relation(&run.suite) {
        CommitRelation::Ancestor(position) => Some(position),
        _ => None,
    };
    // Order by ancestry: run times mix in other branches, and a bisection runs old commits late.
    if runs.iter().any(|run| position(run).is_some()) {
        runs.retain(|run| !ancestry.relation(&run.suite).is_foreign());
        runs.sort_by_key(|run| std::cmp::Reverse(position(run).unwrap_or(usize::MAX)));
    }
    let mut changes = Vec::new();
    for on_platform in by_platform(runs.iter().copied()) {
        // `None` for a commit that both passed and failed.
        let mut commits: IndexMap<&String, Option<StoredOutcome>> = IndexMap::new();
        for run in on_platform {
            let failed = run.outcome == StoredOutcome::Failed;
            let outcome = Some(if failed { StoredOutcome::Failed } else { StoredOutcome::Passed });
            let agreed = commits.entry(&run.suite.facts[COMMIT]).or_insert(outcome);
            *agreed = agreed.filter(|_| *agreed == outcome);
        }
        for ((after, before), (commit, outcome)) in commits.iter().zip(commits.iter().skip(1)) {
            if let Some((_, outcome)) = before.zip(*outcome).filter(|(before, now)| before != now) {
                let (commit, after) = (commit.to_string(), after.to_string());
                changes.push(CommitChange { commit, outcome, after });
            }
        }
    }
    changes.sort_by_cached_key(|change| {
        runs.iter().position(|run| run.suite.facts[COMMIT] == change.commit)
    });
    changes.dedup_by(|a, b| (&a.commit, a.outcome) == (&b.commit, b.outcome));
    changes
}
