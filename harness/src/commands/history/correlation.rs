//! Finds the facts and the commits whose change goes with a change of outcome.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::git::ancestry::{Ancestry, Standing};
use harness_triage::history::flakiness::by_platform;
use harness_triage::history::{Mark, Sighting, coarse, fact_names};
use harness_triage::model::COMMIT;
use harness_triage::text::counted;

const VALUES_NAMED: usize = 3;
const HASH_DIGITS: usize = 12;

/// A test that passed with one value of a fact, and fails in every run with others.
#[derive(Serialize, JsonSchema)]
pub struct Turn {
    pub fact: String,
    pub passed_on: String,
    pub passes: usize,
    /// All the runs on `passed_on`.
    pub runs: usize,
    pub fails_on: Vec<String>,
}

impl std::fmt::Display for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { fact, passed_on, passes, runs, fails_on } = self;
        match (passes, runs) {
            (1, 1) => write!(f, "passed in the one run")?,
            _ if passes == runs => write!(f, "passed in all {runs} runs")?,
            _ => write!(f, "passed in {passes} of {runs} runs")?,
        }
        let (named, others) = fails_on.split_at(fails_on.len().min(VALUES_NAMED));
        write!(f, " on {fact} {passed_on}, fails on {}", named.join(", "))?;
        match others.len() {
            0 => Ok(()),
            count => write!(f, " and {}", counted(count, "other")),
        }
    }
}

pub fn turns(sightings: &[&Sighting]) -> Vec<Turn> {
    let ran: Vec<_> = sightings.iter().copied().filter(|sighting| sighting.ran()).collect();
    let of_fact = |fact| turn(&ran, fact, coarse).or_else(|| turn(&ran, fact, str::to_owned));
    let mut turns: Vec<_> = fact_names(&ran).into_iter().filter_map(of_fact).collect();
    // The commit changes all the time, so it explains only what nothing else does.
    if turns.len() > 1 {
        turns.retain(|turn| turn.fact != COMMIT);
    }
    turns
}

fn turn(ran: &[&Sighting], fact: &str, read: fn(&str) -> String) -> Option<Turn> {
    let with_value = |sighting: &&Sighting| {
        Some((read(sighting.visit.facts.get(fact)?), sighting.mark == Mark::Failed))
    };
    let runs: Vec<_> = ran.iter().filter_map(with_value).collect();
    // By value: its runs and its passes.
    let mut tally: IndexMap<&str, (usize, usize)> = IndexMap::new();
    for (value, failed) in &runs {
        let (all, passes) = tally.entry(value).or_default();
        (*all, *passes) = (*all + 1, *passes + usize::from(!failed));
    }
    let always_fails = |value: &str| tally[value].1 == 0;
    let last_failure = runs.iter().rposition(|(_, failed)| *failed)?;
    if !always_fails(&runs[last_failure].0) {
        return None;
    }
    // With a value that is new in nearly every run, any stray failure would look like a turn.
    let last_pass = runs.iter().rposition(|(_, failed)| !failed)?;
    let start = match fact == COMMIT || tally.len() * 2 > runs.len() && tally.len() > 2 {
        true => Some(last_pass + 1).filter(|start| *start < runs.len())?,
        false => runs.iter().position(|(value, _)| always_fails(value))?,
    };
    let (before, after) = runs.split_at(start);
    // It must have passed until then, or go on passing beside the failures.
    let passing = before.iter().rfind(|(value, _)| !always_fails(value));
    let (passed_on, failed) =
        passing.or_else(|| runs.get(start..last_failure)?.iter().find(|(_, failed)| !failed))?;
    // If it fails with the other values too, the cause came beside this fact's change.
    let mut beside =
        after.iter().filter(|(value, _)| !always_fails(value)).map(|(_, failed)| *failed);
    if *failed || beside.clone().next() == Some(true) || beside.next_back() == Some(true) {
        return None;
    }
    let failing = after.iter().map(|(value, _)| value).filter(|value| always_fails(value));
    let fails_on: indexmap::IndexSet<_> = failing.cloned().collect();
    let (runs, passes) = tally[passed_on.as_str()];
    (!fails_on.is_empty()).then(|| Turn {
        fact: fact.to_owned(),
        passed_on: passed_on.clone(),
        passes,
        runs,
        fails_on: fails_on.into_iter().collect(),
    })
}

/// The first tested commit with another outcome than the one before it.
#[derive(Serialize, JsonSchema)]
pub struct CommitChange {
    pub commit: String,
    /// `failed` or `passed`.
    pub outcome: Mark,
    /// The last tested commit with the other outcome. The cause is after it.
    pub after: String,
}

impl std::fmt::Display for CommitChange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [commit, after] =
            [&self.commit, &self.after].map(|hash| hash.get(..HASH_DIGITS).unwrap_or(hash));
        match self.outcome {
            Mark::Failed => write!(f, "began to fail on commit {commit}, after passing on {after}"),
            _ => write!(f, "passed again on commit {commit}, after failing on {after}"),
        }
    }
}

impl Turn {
    fn covers(&self, run: &Sighting) -> bool {
        let value = run.visit.facts.get(&self.fact);
        value.is_some_and(|own| self.fails_on.contains(own) || self.fails_on.contains(&coarse(own)))
    }

    /// Whether the test passed with another value on a commit that fails with this one, or after it.
    fn is_proven(&self, runs: &[&Sighting]) -> bool {
        let Some(first) = runs.iter().position(|run| self.covers(run)) else { return false };
        let commit = runs[first].visit.facts.get(COMMIT);
        let is_beside =
            |place, run: &Sighting| place > first || run.visit.facts.get(COMMIT) == commit;
        let mut passes = runs.iter().enumerate().filter(|(_, run)| run.mark != Mark::Failed);
        self.fact != COMMIT && passes.any(|(place, run)| is_beside(place, run))
    }
}

pub fn commit_changes(
    sightings: &[&Sighting],
    turns: &[Turn],
    ancestry: &Ancestry,
) -> Vec<CommitChange> {
    let mut runs = sightings.to_vec();
    runs.retain(|run| {
        run.ran() && run.visit.edits.is_none() && run.visit.facts.contains_key(COMMIT)
    });
    let proven: Vec<_> = turns.iter().filter(|turn| turn.is_proven(&runs)).collect();
    runs.retain(|run| !proven.iter().any(|turn| turn.covers(run)));
    let place = |run: &Sighting| match ancestry.standing(&run.visit) {
        Standing::Ancestor(place) => Some(place),
        _ => None,
    };
    // The runs of other branches lie between the checkout's, and a bisection runs old commits late.
    if runs.iter().any(|run| place(run).is_some()) {
        runs.retain(|run| !ancestry.standing(&run.visit).is_foreign());
        runs.sort_by_key(|run| std::cmp::Reverse(place(run).unwrap_or(usize::MAX)));
    }
    let mut changes = Vec::new();
    for on_platform in by_platform(runs.iter().copied()) {
        // A commit with both outcomes has none here.
        let mut commits: IndexMap<&String, Option<Mark>> = IndexMap::new();
        for run in on_platform {
            let mark = Some(if run.mark == Mark::Failed { Mark::Failed } else { Mark::Passed });
            let outcome = commits.entry(&run.visit.facts[COMMIT]).or_insert(mark);
            *outcome = outcome.filter(|_| *outcome == mark);
        }
        for ((after, before), (commit, outcome)) in commits.iter().zip(commits.iter().skip(1)) {
            if let Some((_, outcome)) = before.zip(*outcome).filter(|(before, now)| before != now) {
                changes.push(CommitChange {
                    commit: commit.to_string(),
                    outcome,
                    after: after.to_string(),
                });
            }
        }
    }
    changes.sort_by_cached_key(|change| {
        runs.iter().position(|run| run.visit.facts[COMMIT] == change.commit)
    });
    changes.dedup_by(|a, b| (&a.commit, a.outcome) == (&b.commit, b.outcome));
    changes
}
