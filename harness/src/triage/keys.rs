//! Which keys of the list matched no test, and which matched too many.

use indexmap::{IndexMap, IndexSet};

use crate::known::List;
use crate::model::{Outcome, Run, SuiteRun, TestId};

pub struct KeyUse<'a> {
    list: &'a List,
    /// For each rule, the class of the first test that it named.
    first_class: Vec<Option<&'a str>>,
    ambiguous: IndexSet<&'a str>,
}

impl<'a> KeyUse<'a> {
    pub fn new(list: &'a List) -> Self {
        Self { list, first_class: vec![None; list.rules.len()], ambiguous: IndexSet::new() }
    }

    pub fn note(&mut self, rule_numbers: &[usize], suite: &SuiteRun, id: &'a TestId) {
        for &number in rule_numbers {
            let rule = &self.list.rules[number];
            if rule.entry.suite.is_some() && suite.name.is_some() && rule.entry.suite != suite.name
            {
                continue;
            }
            if *self.first_class[number].get_or_insert(&id.classname) != &*id.classname
                && rule.is_literal()
            {
                self.ambiguous.insert(&rule.key);
            }
        }
    }

    pub fn ambiguous(&self) -> Vec<&'a str> {
        self.ambiguous.iter().copied().collect()
    }

    /// A key is stale only if each of its entries would surely have met its test, had it existed.
    pub fn stale(&self, runs: &[Run]) -> Vec<&'a str> {
        let suites: Vec<_> = runs
            .iter()
            .flat_map(|run| &run.suites)
            .map(|suite| (suite, shows_every_test(suite)))
            .collect();
        let all_seen = runs.iter().any(|run| run.has_every_suite)
            && runs.iter().all(|run| run.problems.is_empty())
            && suites.iter().all(|(_, whole)| *whole);
        let mut stale = IndexMap::new();
        for (rule, class) in self.list.rules.iter().zip(&self.first_class) {
            let own: Vec<_> =
                suites.iter().filter(|(suite, _)| rule.misfit_for(suite).is_none()).collect();
            let searched = !own.is_empty()
                && own.iter().all(|(_, whole)| *whole)
                && (all_seen || rule.entry.suite.is_some());
            *stale.entry(rule.key.as_str()).or_insert(true) &= searched && class.is_none();
        }
        stale.into_iter().filter(|(_, stale)| *stale).map(|(key, _)| key).collect()
    }
}

fn shows_every_test(suite: &SuiteRun) -> bool {
    let hides_tests = |outcome: &Outcome| match outcome {
        Outcome::Failed(failure) => !failure.excusable,
        Outcome::Skipped(reason) => reason.starts_with(crate::report::SKIPPED_MODULE),
        _ => false,
    };
    suite.fully_listed
        && !suite.results.is_empty()
        && !suite.results.values().any(|result| hides_tests(&result.outcome))
}
