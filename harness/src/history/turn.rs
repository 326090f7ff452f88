//! Finds the facts whose change goes with the start of a failure.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::past::{Mark, Sighting, coarse, fact_names};
use crate::text::counted;

const VALUES_NAMED: usize = 3;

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
        turns.retain(|turn| turn.fact != "commit");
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
    let start = match fact == "commit" || tally.len() * 2 > runs.len() && tally.len() > 2 {
        true => Some(last_pass + 1).filter(|start| *start < runs.len())?,
        false => runs.iter().position(|(value, _)| always_fails(value))?,
    };
    let (before, after) = runs.split_at(start);
    // It must have passed until then, or go on passing beside the failures.
    let passing = before.iter().rfind(|(value, _)| !always_fails(value));
    let (passed_on, failed) =
        passing.or_else(|| runs.get(start..last_failure)?.iter().find(|(_, failed)| !failed))?;
    if *failed {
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
