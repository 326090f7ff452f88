//! Attributes failures to a library. The first run used their library, and the second used ours.

use schemars::JsonSchema;
use serde::Serialize;

use super::side::{Side, suites};
use super::{State, Subject};
use harness_triage::history::StoredOutcome;
use harness_triage::model::Run;

#[derive(Default, Serialize, JsonSchema)]
pub struct Blame {
    /// Tests that fail in the second run and pass in the first.
    pub ours: Vec<Blamed>,
    /// Tests that fail in the first run and pass in the second.
    pub theirs: Vec<Blamed>,
    pub both: Vec<Blamed>,
    /// Tests that fail in one run and did not run in the other.
    pub undecided: Vec<Blamed>,
}

#[derive(Serialize, JsonSchema)]
pub struct Blamed {
    #[serde(flatten)]
    pub subject: Subject,
    /// Null for a test that is not in that run.
    pub theirs: Option<State>,
    pub ours: Option<State>,
}

impl Blame {
    pub fn of(theirs: &Side, ours: &Side) -> Self {
        use StoredOutcome::{Failed, Flaky, Passed};
        let mut blame = Self::default();
        let only_theirs = theirs.tests.keys().filter(|test| !ours.tests.contains_key(*test));
        for test @ &(suite, id) in ours.tests.keys().chain(only_theirs) {
            let states = [theirs, ours].map(|side| side.tests.get(test));
            let list = match states.map(|state| state?.outcome) {
                [Some(Failed), Some(Failed)] => &mut blame.both,
                [Some(Passed | Flaky), Some(Failed)] => &mut blame.ours,
                [Some(Failed), Some(Passed | Flaky)] => &mut blame.theirs,
                [Some(Failed), _] | [_, Some(Failed)] => &mut blame.undecided,
                _ => continue,
            };
            let [theirs, ours] = states.map(Option::<&State>::cloned);
            list.push(Blamed { subject: Subject::new(suite, Some(id)), theirs, ours });
        }
        blame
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
