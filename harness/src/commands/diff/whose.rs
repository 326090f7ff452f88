//! Attributes failures to a library. The first run used their library, and the second used ours.

use schemars::JsonSchema;
use serde::Serialize;

use super::side::{Side, suites};
use super::{State, Subject};
use harness_triage::history::StoredOutcome;
use harness_triage::model::Run;

#[derive(Default, Serialize, JsonSchema)]
pub struct Attribution {
    /// Tests that fail in the second run and pass in the first.
    pub ours: Vec<AttributedTest>,
    /// Tests that fail in the first run and pass in the second.
    pub theirs: Vec<AttributedTest>,
    pub both: Vec<AttributedTest>,
    /// Tests that fail in one run and did not run in the other.
    pub undecided: Vec<AttributedTest>,
}

#[derive(Serialize, JsonSchema)]
pub struct AttributedTest {
    #[serde(flatten)]
    pub subject: Subject,
    /// Null for a test that is not in that run.
    pub theirs: Option<State>,
    pub ours: Option<State>,
}

impl Attribution {
    pub fn of(theirs: &Side, ours: &Side) -> Self {
        use StoredOutcome::{Failed, Flaky, Passed};
        let mut attribution = Self::default();
        let only_theirs = theirs.tests.keys().filter(|test| !ours.tests.contains_key(*test));
        for test @ &(suite, id) in ours.tests.keys().chain(only_theirs) {
            let states = [theirs, ours].map(|side| side.tests.get(test));
            let list = match states.map(|state| state?.outcome) {
                [Some(Failed), Some(Failed)] => &mut attribution.both,
                [Some(Passed | Flaky), Some(Failed)] => &mut attribution.ours,
                [Some(Failed), Some(Passed | Flaky)] => &mut attribution.theirs,
                [Some(Failed), _] | [_, Some(Failed)] => &mut attribution.undecided,
                _ => continue,
            };
            let [theirs, ours] = states.map(Option::<&State>::cloned);
            list.push(AttributedTest { subject: Subject::new(suite, Some(id)), theirs, ours });
        }
        attribution
    }
}

/// A raw report names no library, so it differs from any run that names one.
pub fn are_on_different_libraries(first: &[Run], second: &[Run]) -> bool {
    let [first, second] = [first, second].map(|runs| {
        let named = suites(runs).filter_map(|suite| suite.facts.get("library"));
        named.collect::<std::collections::BTreeSet<_>>()
    });
    first != second
}
