//! Sums up the history's runs under today's list, in one pass over their results.

use std::path::Path;

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::flakiest::{self, FlakyTest, Outcomes};
use crate::store::history::{History, ResultRow};
use harness_triage::error::Result;
use harness_triage::history::{StoredOutcome, SuiteRecord};
use harness_triage::known::{Index, List, Rule};
use harness_triage::model::{COMMIT, TestId};

/// The history keeps no failure's full text, so a failure counts as known here if an entry names
/// its test and fits its suite and facts.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Totals {
    /// The tests that ran.
    pub tests: usize,
    pub known_failures: usize,
    pub other_failures: usize,
    /// The tests that passed on a retry.
    pub flaky: usize,
    /// The tests' own times, added up.
    pub seconds: f64,
    pub known_seconds: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct RunTotals {
    #[schemars(with = "String")]
    pub time: DateTime<Utc>,
    pub commit: Option<String>,
    #[serde(flatten)]
    pub totals: Totals,
}

/// The failures of an entry's tests in all runs. Each counts for the first entry that fits it.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct EntryCost {
    pub failures: usize,
    pub seconds: f64,
}

#[derive(Default)]
pub struct RunSummary {
    /// By rule.
    pub costs: Vec<EntryCost>,
    pub totals: Totals,
    pub runs: usize,
    pub trend: Vec<RunTotals>,
    pub flakiest: Vec<FlakyTest>,
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            tests: a.tests + b.tests,
            known_failures: a.known_failures + b.known_failures,
            other_failures: a.other_failures + b.other_failures,
            flaky: a.flaky + b.flaky,
            seconds: a.seconds + b.seconds,
            known_seconds: a.known_seconds + b.known_seconds,
        })
    }
}

/// Finds a failure's entry without matching names or conditions for each of millions of results.
struct Listed<'a> {
    /// A test's row id, and the indices of one of its rules and of that rule's condition. Sorted.
    rules: Vec<(i64, usize, usize)>,
    /// One rule for each distinct suite and `when`.
    conditions: Vec<&'a Rule>,
}

/// One thread's part of the pass.
struct Partial {
    /// By rule: failures and milliseconds.
    costs: Vec<(usize, i64)>,
    suites: Vec<(usize, Totals, Outcomes)>,
}

impl RunSummary {
    pub fn of(history: &History, list: &List, checkout: &Path) -> Result<Self> {
        let (records, tests) = (history.suite_records()?, history.tests()?);
        let suites: Vec<_> = records.iter().map(|suite| &**suite).collect();
        let (listed, is_recent) = (Listed::new(list, &tests), flakiest::recent(&suites));
        let new = || Partial { costs: vec![(0, 0); list.rules.len()], suites: Vec::new() };
        let partials = history.scan(&suites, new, |partial, index, results| {
            let totals = listed.add_up(suites[index], results, &mut partial.costs);
            let outcomes = Outcomes::of(if is_recent[index] { results } else { &[] });
            partial.suites.push((index, totals, outcomes));
        })?;

        let cost = |rule: usize| {
            let parts = || partials.iter().map(|partial| partial.costs[rule]);
            let milliseconds: i64 = parts().map(|(_, time)| time).sum();
            EntryCost {
                failures: parts().map(|(count, _)| count).sum(),
                seconds: milliseconds as f64 / 1e3,
            }
        };
        let costs = (0..list.rules.len()).map(cost).collect();
        let mut scanned: Vec<_> = partials.into_iter().flat_map(|partial| partial.suites).collect();
        scanned.sort_unstable_by_key(|(index, ..)| *index);
        let runs = || scanned.chunk_by(|a, b| suites[a.0].order == suites[b.0].order);
        let is_comparable = |run: &&[(usize, _, _)]| {
            run.iter().any(|(index, ..)| suites[*index].is_whole && suites[*index].is_reference)
        };
        let point = |run: &[(usize, Totals, _)]| RunTotals {
            time: suites[run[0].0].order.time,
            commit: suites[run[0].0].facts.get(COMMIT).cloned(),
            totals: run.iter().map(|(_, totals, _)| *totals).sum(),
        };
        let recent = scanned.iter().filter(|(index, ..)| is_recent[*index]);
        let recent = recent.map(|(index, _, outcomes)| (&records[*index], outcomes)).collect();
        Ok(Self {
            costs,
            totals: scanned.iter().map(|(_, totals, _)| *totals).sum(),
            runs: runs().count(),
            trend: runs().filter(is_comparable).map(point).collect(),
            flakiest: flakiest::find(history, recent, list, checkout)?,
        })
    }
}

impl<'a> Listed<'a> {
    fn new(list: &'a List, tests: &[(i64, TestId)]) -> Self {
        let (index, mut conditions) = (Index::new(&list.rules), IndexMap::new());
        let mut condition_of = |rule: &'a Rule| {
            let slot = conditions.entry((&rule.entry.suite, rule.scope_id(), &rule.entry.when));
            (slot.index(), slot.or_insert(rule)).0
        };
        let condition_of: Vec<_> = list.rules.iter().map(&mut condition_of).collect();
        let mut rules = Vec::new();
        for (row, id) in tests {
            rules.extend(
                index.rules_for_pass(id).into_iter().map(|rule| (*row, rule, condition_of[rule])),
            );
        }
        rules.sort_by_key(|(row, ..)| *row);
        Self { rules, conditions: conditions.into_values().collect() }
    }

    fn add_up(
        &self,
        suite: &SuiteRecord,
        results: &[ResultRow],
        costs: &mut [(usize, i64)],
    ) -> Totals {
        let mut fits = vec![None; self.conditions.len()];
        let mut fits = |condition: usize| {
            let check = || {
                self.conditions[condition].mismatch(suite.name.as_deref(), &suite.facts).is_none()
            };
            *fits[condition].get_or_insert_with(check)
        };
        let (mut totals, mut all_time, mut known_time) = (Totals::default(), 0, 0);
        let mut rest = &self.rules[..];
        for &(test, outcome, milliseconds) in results {
            all_time += milliseconds;
            totals.tests += usize::from(outcome >= StoredOutcome::Passed);
            totals.flaky += usize::from(outcome == StoredOutcome::Flaky);
            if outcome != StoredOutcome::Failed {
                continue;
            }
            // The results are sorted too.
            rest = &rest[rest.iter().take_while(|(row, ..)| *row < test).count()..];
            let mut own = rest.iter().take_while(|(row, ..)| *row == test);
            match own.find(|(.., condition)| fits(*condition)) {
                Some(&(_, rule, _)) => {
                    costs[rule] = (costs[rule].0 + 1, costs[rule].1 + milliseconds);
                    totals.known_failures += 1;
                    known_time += milliseconds;
                }
                None => totals.other_failures += 1,
            }
        }
        Totals { seconds: all_time as f64 / 1e3, known_seconds: known_time as f64 / 1e3, ..totals }
    }
}
