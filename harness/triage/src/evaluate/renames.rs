//! Proposes an unexpected failure as a stale key's new name. A proposal changes no verdict.

use std::cell::LazyCell;

use chrono::NaiveDate;
use foldhash::{HashMap, HashSet};

use super::report::Rename;
use super::{Findings, Status, TriagedTest};
use crate::history::{TestRecord, TestRecords};
use crate::known::{Excuse, Index, List, Rule, key};
use crate::model::TestId;
use crate::rename::{self, Change, Pair, TestsByName};
use crate::signature::Signature;

/// A test name that fails in more classes than this is never proposed.
const MAX_SAME_NAME: usize = 100;
const UNCONFIRMED: &str =
    "only the names are similar: there is no message or history to confirm the rename";

/// Stale keys and failures that have close names, and that the keys' entries would excuse.
pub struct RenameCandidates<'j, 'a> {
    findings: &'j Findings<'a>,
    index: Index<'a>,
    stale: Vec<&'a [Rule]>,
    failed: Vec<&'j TriagedTest<'a>>,
    pairs: Vec<Pair>,
    keys: HashSet<&'a str>,
    tests: HashSet<&'a TestId>,
}

/// The first of the entries that together excuse all of a test's errors, expired or not.
fn excusing_rule<'a>(rules: &'a [Rule], test: &TriagedTest) -> Option<&'a Rule> {
    let rules = Vec::from_iter(rules);
    let parts = test.result.outcome.failure()?.parts();
    let mut excuses = parts.map(|part| Excuse::of(&rules, test.suite, part, NaiveDate::MIN));
    let first = excuses.next().filter(Excuse::is_whole)?;
    excuses.all(|excuse| excuse.is_whole()).then(|| first.rules[0])
}

impl<'j, 'a> RenameCandidates<'j, 'a> {
    /// `None` if there are none, so that the history need not be read.
    pub fn find(findings: &'j Findings<'a>, list: &'a List) -> Option<Self> {
        if findings.stale.is_empty() || findings.counts.unexpected == 0 {
            return None;
        }
        let (by_key, index) = (list.by_key(), Index::new(&list.rules));
        let stale = findings.stale.iter().map(|key| by_key[key]);
        let stale: Vec<_> = stale.filter(|rules| rules.iter().all(Rule::is_literal)).collect();
        let failed: Vec<_> = findings.with(Status::Unexpected).collect();
        let keys: Vec<_> = stale.iter().map(|rules| rules[0].key.as_str()).collect();
        let mut pairs =
            rename::close_pairs(&keys, &failed.iter().map(|test| test.id).collect::<Vec<_>>());
        pairs.retain(|pair| {
            let test = failed[pair.new];
            // A test that has its own key is not new.
            let is_listed =
                index.rules_for(test.id).iter().any(|rule| list.rules[*rule].is_literal());
            !is_listed
                && !by_key.contains_key(&*pair.to)
                && excusing_rule(stale[pair.old], test).is_some()
        });
        let keys = pairs.iter().map(|pair| keys[pair.old]).collect();
        let tests = pairs.iter().map(|pair| failed[pair.new].id).collect();
        let found = Self { findings, index, stale, failed, pairs, keys, tests };
        (!found.pairs.is_empty()).then_some(found)
    }

    fn keys_of(&self, id: &TestId) -> impl Iterator<Item = &'a str> {
        let rules = self.index.rules_at(self.index.rules_for(id)).into_iter();
        rules.map(|rule| rule.key.as_str()).filter(|key| self.keys.contains(key))
    }

    /// Whether `decide` needs this test's history.
    pub fn includes(&self, id: &TestId) -> bool {
        self.tests.contains(id) || self.keys_of(id).next().is_some()
    }

    pub fn decide(mut self, past: &TestRecords) -> Vec<Rename> {
        let mut by_key: HashMap<&str, Vec<&TestRecord>> = HashMap::default();
        for (id, records) in past {
            self.keys_of(id).for_each(|key| by_key.entry(key).or_default().extend(records));
        }
        let mut pairs = std::mem::take(&mut self.pairs);
        let by_name =
            LazyCell::new(|| TestsByName::new(self.findings.tests.iter().map(|test| test.id)));
        let judge = |pair: &Pair, test: &TriagedTest| {
            let rules = self.stale[pair.old];
            let old = by_key.get(&*rules[0].key).map_or(&[][..], Vec::as_slice);
            let looks_like_sibling = || match pair.change() {
                Change::Respelled => false,
                Change::OtherWord => by_name.has_third_sibling(pair, test.id),
                Change::OtherValue => true,
            };
            let new = past.get(test.id).map_or(&[][..], Vec::as_slice);
            reason(excusing_rule(rules, test)?, test, (old, new), looks_like_sibling)
        };
        let mut same_name: HashMap<&str, Vec<&TriagedTest>> =
            pairs.iter().map(|pair| (&*self.failed[pair.new].id.name, Vec::new())).collect();
        for test in &self.failed {
            same_name.entry(&test.id.name).and_modify(|tests| tests.push(test));
        }
        pairs.retain_mut(|pair| {
            let test = self.failed[pair.new];
            let same_name = &same_name[&*test.id.name];
            if judge(pair, test).is_none() || same_name.len() > MAX_SAME_NAME {
                return false;
            }
            // The new key must not excuse another class's failure along with this one.
            let others = same_name.iter().filter(|other| {
                !std::ptr::eq(**other, test) && key::matches_name(&pair.to, other.id)
            });
            let unrelated: Vec<_> = others
                .filter(|other| signature(other) != signature(test) || judge(pair, other).is_none())
                .collect();
            let mut keys = std::iter::once(pair.to.clone()).chain(key::spellings(test.id, "."));
            let own = keys.find(|key| {
                key.len() >= pair.to.len()
                    && !unrelated.iter().any(|other| key::matches_name(key, other.id))
            });
            own.map(|own| pair.to = own).is_some()
        });
        let rename = |pair: Pair| {
            let reason = judge(&pair, self.failed[pair.new])?;
            Some(Rename { from: self.stale[pair.old][0].key.clone(), to: pair.to, reason })
        };
        let mut taken: HashSet<_> = self.index.rules.iter().map(|rule| rule.key.clone()).collect();
        let best = rename::unique_best_matches(pairs).into_iter();
        best.filter(|pair| taken.insert(pair.to.clone())).filter_map(rename).collect()
    }
}

fn signature(test: &TriagedTest) -> Option<Signature> {
    Some(Signature::of(test.id, test.result.outcome.failure()?))
}

/// The evidence that `test` is the test of `rule` under a new name, or `None` if anything
/// contradicts that. `old` and `new` are the history records of the two names.
fn reason(
    rule: &Rule,
    test: &TriagedTest,
    (old, new): (&[&TestRecord], &[TestRecord]),
    looks_like_sibling: impl Fn() -> bool,
) -> Option<&'static str> {
    let in_suite = |record: &&TestRecord| record.suite.may_be_of(test.suite.name.as_deref());
    let is_known_anywhere = !old.is_empty();
    let old: Vec<_> = old.iter().copied().filter(in_suite).collect();
    let runs_of_old: HashSet<_> = old.iter().map(|record| record.suite.order).collect();
    let was_there = new.iter().filter(in_suite).any(|record| match old.is_empty() {
        true => record.ran() && !record.saw_failure(),
        false => runs_of_old.contains(&record.suite.order),
    });
    let is_new = old.iter().any(|record| record.suite.lists_all);
    let is_of_another_suite = is_known_anywhere && old.is_empty() && rule.entry.suite.is_none();
    if was_there || is_of_another_suite || !is_new && looks_like_sibling() {
        return None;
    }
    // A flaky test's passes do not show that its failure is gone.
    let conclusive =
        old.iter().filter(|record| record.saw_failure() || record.ran() && !rule.entry.flaky);
    match (
        &rule.entry.message,
        conclusive.max_by_key(|record| (record.suite.order, record.outcome)),
    ) {
        (Some(_), _) => Some("it fails with the entry's message"),
        (None, Some(last)) => {
            match last.cause.as_ref()?.is_of(test.id, test.result.outcome.failure()?) {
                Some(is_same) => {
                    is_same.then_some("it fails with the same error as the old test last did")
                }
                None => Some(UNCONFIRMED),
            }
        }
        (None, None) => Some(UNCONFIRMED),
    }
}
