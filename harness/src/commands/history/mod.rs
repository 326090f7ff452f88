//! What `harness history TEST` finds. Serialised, it is the output of `--format json`.

mod correlation;
mod lineage;

use std::path::Path;

use chrono::{DateTime, Utc};
use correlation::{CommitChange, Turn, commit_changes, turns};
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};
use lineage::Stage;
use schemars::JsonSchema;
use serde::Serialize;

use crate::git::ancestry::{Ancestry, Standing};
use crate::store::history::History;
use harness_triage::error::{At, Result};
use harness_triage::history::flakiness::by_platform;
use harness_triage::history::{Cause, Mark, Sighting, adds_exit_code, coarse};
use harness_triage::model::{Facts, TestId};
use harness_triage::signature::Signature;
use harness_triage::text::hint;

#[derive(Serialize, JsonSchema)]
#[schemars(title = "History")]
pub struct Stories {
    pub version: u32,
    /// Each test that the key names.
    pub tests: Vec<Story>,
}

#[derive(Serialize, JsonSchema)]
pub struct Story {
    pub suite: Option<String>,
    /// The names that it has had, oldest first.
    pub names: Vec<TestId>,
    /// The facts that changed when it began to fail.
    pub turns: Vec<Turn>,
    /// The commits on which it began to fail or passed again, oldest first.
    pub commits: Vec<CommitChange>,
    /// Oldest first.
    pub runs: Vec<Appearance>,
}

#[derive(Serialize, JsonSchema)]
pub struct Appearance {
    #[schemars(with = "String")]
    pub time: DateTime<Utc>,
    pub source: String,
    pub facts: Facts,
    #[serde(flatten)]
    pub id: TestId,
    pub outcome: Mark,
    #[serde(flatten)]
    pub signature: Option<Signature>,
    /// What was recorded, where `signature` is a later run's better one of the same failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outdated_signature: Option<String>,
    pub seconds: f64,
}

/// Only runs that may be of `suite` and that have `facts` count. `checkout` orders commits.
pub fn tell(
    history: &History,
    key: &str,
    suite: Option<&str>,
    facts: &[(String, String)],
    checkout: &Path,
) -> Result<Stories> {
    let tests = history.tests_spelled(key)?;
    if tests.is_empty() {
        let all = history.tests()?;
        let name = key.rsplit(['.', ':']).next().unwrap_or(key);
        let hint = hint(name, all.iter().map(|(_, id)| &*id.name));
        return Err(format!("no run has the test {key:?}{hint}")).at(&history.path);
    }
    let mut visits = history.visits()?;
    visits.retain(|visit| {
        let has = |(fact, wanted): &(String, String)| {
            visit.facts.get(fact).is_some_and(|value| value == wanted || coarse(value) == *wanted)
        };
        visit.may_be_of(suite) && facts.iter().all(has)
    });
    // Without git, the order of the runs stands for that of their commits.
    let ancestry = Ancestry::of(checkout, visits.iter().map(|visit| &**visit))
        .unwrap_or_else(|_| Ancestry::without_commits(Standing::Unknown));
    let mut stories: Vec<Story> = Vec::new();
    for (sightings, test) in history.sightings(&visits, &tests)?.into_iter().zip(tests) {
        for (suite, sightings) in by_suite(sightings) {
            if !stories.iter().any(|told| told.suite == suite && told.names.contains(&test.1)) {
                let own = Stage { test: test.clone(), sightings };
                stories.push(story(suite, &lineage::of(history, &visits, own)?, &ancestry));
            }
        }
    }
    match stories.is_empty() {
        true => {
            Err(format!("no run of that suite and with those facts has {key:?}")).at(&history.path)
        }
        false => Ok(Stories { version: 1, tests: stories }),
    }
}

/// Raw reports without a suite's name go with the test's suite, if it has only one.
fn by_suite(sightings: Vec<Sighting>) -> IndexMap<Option<String>, Vec<Sighting>> {
    let mut names = sightings.iter().filter_map(|sighting| sighting.visit.suite.as_ref());
    let only = names.next().filter(|first| names.all(|name| name == *first)).cloned();
    let mut suites: IndexMap<_, Vec<_>> = IndexMap::new();
    for sighting in sightings {
        suites
            .entry(sighting.visit.suite.clone().or_else(|| only.clone()))
            .or_default()
            .push(sighting);
    }
    suites
}

/// For each signature that is outdated or lacks the exit code, the current one of the same failure, where the runs show it.
fn successors<'a>(sightings: &[&'a Sighting]) -> HashMap<&'a Cause, &'a Cause> {
    let causes = || sightings.iter().filter_map(|sighting| sighting.cause.as_deref());
    let (outdated, current): (IndexSet<_>, IndexSet<_>) =
        causes().partition(|cause| cause.is_outdated);
    let mut successors = HashMap::default();
    for old in outdated {
        let same = current.iter().find(|new| new.signature == old.signature);
        let same = same.or_else(|| current.iter().find(|new| old.is_same_as(new) == Some(true)));
        successors.extend(same.map(|new| (old, *new)));
    }
    // A banner has no word of the error, so it goes with the next failure on its platform.
    for runs in by_platform(sightings.iter().copied()) {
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

fn story(suite: Option<String>, stages: &[Stage], ancestry: &Ancestry) -> Story {
    let sightings: Vec<_> = stages.iter().flat_map(|stage| &stage.sightings).collect();
    let successors = successors(&sightings);
    let appearances = |stage: &Stage| -> Vec<_> {
        let appearance = |Sighting { visit, mark, cause, seconds }: &Sighting| {
            let stored = cause.as_deref();
            let shown = stored.map(|cause| &successors.get(cause).unwrap_or(&cause).signature);
            let outdated = stored.map(|cause| &cause.signature).filter(|own| Some(*own) != shown);
            Appearance {
                time: visit.moment.time,
                source: visit.source.clone(),
                facts: visit.facts.clone(),
                id: stage.test.1.clone(),
                outcome: *mark,
                signature: shown.cloned(),
                outdated_signature: outdated.map(|signature| signature.text.clone()),
                seconds: *seconds,
            }
        };
        stage.sightings.iter().map(appearance).collect()
    };
    let turns = turns(&sightings);
    Story {
        suite,
        names: stages.iter().map(|stage| stage.test.1.clone()).collect(),
        commits: commit_changes(&sightings, &turns, ancestry),
        turns,
        runs: stages.iter().flat_map(appearances).collect(),
    }
}
