//! Finds the list's stale keys, which matched no test, and its ambiguous keys.

use indexmap::{IndexMap, IndexSet};

use crate::known::List;
use crate::model::{Run, SuiteRun, TestId};

pub struct KeyUsage<'a> {
    list: &'a List,
    /// For each rule, the class of the first test that it matched.
    first_class: Vec<Option<&'a str>>,
    ambiguous: IndexSet<&'a str>,
}

impl<'a> KeyUsage<'a> {
    pub fn new(list: &'a List) -> Self {
        Self { list, first_class: vec![None; list.rules.len()], ambiguous: IndexSet::new() }
    }

    pub fn record(&mut self, rule_numbers: &[usize], suite: &SuiteRun, id: &'a TestId) {
        for &number in rule_numbers {
            let rule = &self.list.rules[number];
            if rule.entry.suite.is_some() && suite.name.is_some() && rule.entry.suite != suite.name
                || !rule.is_in_scope(suite.name.as_deref())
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

    /// A key is stale only if the runs listed every test that its entries could have matched.
    pub fn stale(&self, runs: &[Run], are_runs_whole: bool) -> Vec<&'a str> {
        let suites = runs.iter().flat_map(|run| &run.suites);
        let suites: Vec<_> = suites.map(|suite| (suite, suite.shows_every_test())).collect();
        let all_seen = runs.iter().any(|run| run.has_every_suite)
            && are_runs_whole
            && suites.iter().all(|(_, whole)| *whole);
        let mut stale = IndexMap::new();
        for (rule, class) in self.list.rules.iter().zip(&self.first_class) {
            let own = || suites.iter().filter(|(suite, _)| rule.applies_to(suite));
            let has_run =
                |name: &String| suites.iter().any(|(suite, _)| suite.name.as_ref() == Some(name));
            let own_seen = || {
                rule.suites().is_some_and(|names| names.iter().all(has_run))
                    && own().all(|(_, whole)| *whole)
            };
            let searched = || own().next().is_some() && (all_seen || own_seen());
            *stale.entry(rule.key.as_str()).or_insert(true) &= class.is_none() && searched();
        }
        stale.into_iter().filter(|(_, stale)| *stale).map(|(key, _)| key).collect()
    }
}
