//! What the list says of tests that are still to run, or have just ended.

use std::time::Duration;

use chrono::NaiveDate;

use super::Status;
use crate::known::{Index, List, Rule};
use crate::model::{SuiteRun, TestId, TestResult};

pub struct Expectations<'a> {
    list: &'a List,
    index: Index<'a>,
    day: NaiveDate,
}

impl<'a> Expectations<'a> {
    pub fn new(list: &'a List, day: NaiveDate) -> Self {
        Self { list, index: Index::new(&list.rules), day }
    }

    fn rules_for(&self, id: &TestId) -> Vec<&'a Rule> {
        self.index.rules_for(id).into_iter().map(|number| &self.list.rules[number]).collect()
    }

    pub fn is_unexpected(&self, suite: &SuiteRun, id: &TestId, result: &TestResult) -> bool {
        result.outcome.is_failure()
            && super::status::classify_test(suite, (id, result), (self.list, &self.index), self.day)
                .status
                == Status::Unexpected
    }

    /// The limit that an entry gives a known hang.
    pub fn short_limit(&self, suite: &SuiteRun, id: &TestId) -> Option<Duration> {
        let holds = |rule: &&Rule| {
            rule.is_about(suite) && rule.entry.expires.is_none_or(|last| self.day <= last)
        };
        self.rules_for(id).into_iter().filter(holds).filter_map(|rule| rule.short_limit).min()
    }
}
