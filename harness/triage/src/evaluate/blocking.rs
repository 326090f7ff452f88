//! Checks the number of tests that did not run against the entries' `blocks` limits.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::{Status, TriagedTest};
use crate::model::{Gap, GapKind, Outcome, TestId};

#[derive(Default)]
pub struct Blocking<'a> {
    /// For each class: its last failed test, and how many tests that failure may block.
    last_failure: HashMap<&'a str, (&'a TestId, u32)>,
    /// For each failed test: how many tests it may block, and how many it did.
    blockers: IndexMap<&'a TestId, (u32, u32)>,
    without_cause: usize,
    /// The tests that the run's list skipped, and this list does not.
    no_longer_skipped: usize,
}

impl<'a> Blocking<'a> {
    /// Call this in execution order. For a blocked test, returns the test that blocked it.
    pub fn record(&mut self, test: &TriagedTest<'a>) -> Option<&'a TestId> {
        let TriagedTest { id, result, may_block, .. } = *test;
        match result.outcome {
            Outcome::Failed(_) => drop(self.last_failure.insert(&id.classname, (id, may_block))),
            Outcome::Blocked if self.last_failure.contains_key(&*id.classname) => {
                let (cause, allowed) = self.last_failure[&*id.classname];
                self.blockers.entry(cause).or_insert((allowed, 0)).1 += 1;
                return Some(cause);
            }
            Outcome::Blocked | Outcome::NotRun => self.without_cause += 1,
            Outcome::Skipped(_) if test.status == Status::NotRun => self.no_longer_skipped += 1,
            Outcome::Passed | Outcome::Flaky(_) | Outcome::Skipped(_) => {}
        }
        None
    }

    pub fn gaps(&self) -> impl Iterator<Item = Gap> {
        let excessive = self.blockers.iter().filter(|(_, (allowed, blocked))| blocked > allowed);
        let caused = excessive.map(|(id, (allowed, blocked))| {
            format!("{id} left {blocked} not run, and may block {allowed}")
        });
        let uncaused = (self.without_cause > 0).then(|| format!("{} not run", self.without_cause));
        let unlisted = (self.no_longer_skipped > 0).then(|| {
            let why = "because the run's list had `skip`, and no entry that holds now has it";
            format!("{} not run, {why}", self.no_longer_skipped)
        });
        caused.chain(uncaused).chain(unlisted).map(|text| GapKind::NotRun.gap(text))
    }
}
