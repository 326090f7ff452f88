//! What `harness history TEST` finds. Serialised, it is the output of `--format json`.

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::History;
use super::lineage::{self, Stage};
use super::turn::{Turn, turns};
use crate::error::{At, Result};
use crate::model::{Facts, TestId};
use crate::past::{Mark, Sighting, coarse};
use crate::signature::Signature;
use crate::text::hint;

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
    pub seconds: f64,
}

/// Only runs that may be of `suite` and that have `facts` count.
pub fn tell(
    history: &History,
    key: &str,
    suite: Option<&str>,
    facts: &[(String, String)],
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
    let mut stories: Vec<Story> = Vec::new();
    for (sightings, test) in history.sightings(&visits, &tests)?.into_iter().zip(tests) {
        for (suite, sightings) in by_suite(sightings) {
            if !stories.iter().any(|told| told.suite == suite && told.names.contains(&test.1)) {
                let own = Stage { test: test.clone(), sightings };
                stories.push(story(suite, &lineage::of(history, &visits, own)?));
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

fn story(suite: Option<String>, stages: &[Stage]) -> Story {
    let appearances = |stage: &Stage| -> Vec<_> {
        let appearance = |Sighting { visit, mark, signature, seconds }: &Sighting| Appearance {
            time: visit.moment.time,
            source: visit.source.clone(),
            facts: visit.facts.clone(),
            id: stage.test.1.clone(),
            outcome: *mark,
            signature: signature.as_deref().cloned(),
            seconds: *seconds,
        };
        stage.sightings.iter().map(appearance).collect()
    };
    Story {
        suite,
        names: stages.iter().map(|stage| stage.test.1.clone()).collect(),
        turns: turns(&stages.iter().flat_map(|stage| &stage.sightings).collect::<Vec<_>>()),
        runs: stages.iter().flat_map(appearances).collect(),
    }
}
