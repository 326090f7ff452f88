//! Proposes an unexpected failure as a stale key's new name. A proposal changes no verdict.

use std::cell::LazyCell;

use foldhash::{HashMap, HashSet};

use super::judgement::Rename;
use super::{JudgedTest, Judgement, Status};
use crate::known::{Index, List, Rule};
use crate::model::TestId;
use crate::past::{Past, Sighting};
use crate::rename::{self, Change, Families, Pair};
use crate::signature::Signature;

/// Stale keys and failures that have close names, and that the keys' entries would excuse.
pub struct Suspects<'j, 'a> {
    judgement: &'j Judgement<'a>,
    list: &'a List,
    index: Index<'a>,
    stale: Vec<&'a [Rule]>,
    failed: Vec<&'j JudgedTest<'a>>,
    pairs: Vec<Pair>,
    keys: HashSet<&'a str>,
    tests: HashSet<&'a TestId>,
}

/// The entry that fits all of a test's failures, whether or not it has expired.
fn fitting<'a>(rules: &'a [Rule], test: &JudgedTest) -> Option<&'a Rule> {
    let fits =
        |rule: &Rule, part| rule.objection(test.suite, part, chrono::NaiveDate::MIN).is_none();
    let mut parts = test.result.outcome.failure()?.parts();
    let first = parts.next().and_then(|first| rules.iter().find(|rule| fits(rule, first)))?;
    parts.all(|part| rules.iter().any(|rule| fits(rule, part))).then_some(first)
}

impl<'j, 'a> Suspects<'j, 'a> {
    /// `None` if there are none, so that the history need not be read.
    pub fn find(judgement: &'j Judgement<'a>, list: &'a List) -> Option<Self> {
        if judgement.stale.is_empty() || judgement.counts.unexpected == 0 {
            return None;
        }
        let (by_key, index) = (list.by_key(), Index::new(&list.rules));
        let stale = judgement.stale.iter().map(|key| by_key[key]);
        let stale: Vec<_> = stale.filter(|rules| rules.iter().all(Rule::is_literal)).collect();
        let failed: Vec<_> = judgement.with(Status::Unexpected).collect();
        let keys: Vec<_> = stale.iter().map(|rules| rules[0].key.as_str()).collect();
        let mut pairs =
            rename::close_pairs(&keys, &failed.iter().map(|test| test.id).collect::<Vec<_>>());
        pairs.retain(|pair| {
            let test = failed[pair.new];
            // A test with a key of its own was there before.
            let is_listed =
                index.rules_for(test.id).iter().any(|rule| list.rules[*rule].is_literal());
            !is_listed
                && !by_key.contains_key(&*pair.to)
                && fitting(stale[pair.old], test).is_some()
        });
        let keys = pairs.iter().map(|pair| keys[pair.old]).collect();
        let tests = pairs.iter().map(|pair| failed[pair.new].id).collect();
        (!pairs.is_empty()).then_some(Self {
            judgement,
            list,
            index,
            stale,
            failed,
            pairs,
            keys,
            tests,
        })
    }

    fn keys_of(&self, id: &TestId) -> impl Iterator<Item = &'a str> {
        let keys =
            self.index.rules_for(id).into_iter().map(|rule| self.list.rules[rule].key.as_str());
        keys.filter(|key| self.keys.contains(key))
    }

    /// Whether this test's past bears on them.
    pub fn concern(&self, id: &TestId) -> bool {
        self.tests.contains(id) || self.keys_of(id).next().is_some()
    }

    pub fn decide(mut self, past: &Past) -> Vec<Rename> {
        let mut by_key: HashMap<&str, Vec<&Sighting>> = HashMap::default();
        for (id, sightings) in past {
            self.keys_of(id).for_each(|key| by_key.entry(key).or_default().extend(sightings));
        }
        let mut pairs = std::mem::take(&mut self.pairs);
        let families =
            LazyCell::new(|| Families::new(self.judgement.tests.iter().map(|test| test.id)));
        let reason = |pair: &Pair| {
            let (rules, test) = (self.stale[pair.old], self.failed[pair.new]);
            let in_suite =
                |sighting: &&Sighting| sighting.visit.may_be_of(test.suite.name.as_deref());
            let old: Vec<_> = by_key
                .get(&*rules[0].key)
                .into_iter()
                .flatten()
                .copied()
                .filter(in_suite)
                .collect();
            let new: Vec<_> = past.get(test.id).into_iter().flatten().filter(in_suite).collect();
            let runs_of_old: HashSet<_> =
                old.iter().map(|sighting| sighting.visit.moment).collect();
            let was_there = |sighting: &&Sighting| match old.is_empty() {
                true => sighting.ran() && !sighting.saw_failure(),
                false => runs_of_old.contains(&sighting.visit.moment),
            };
            let is_new = old.iter().any(|sighting| sighting.visit.lists_all);
            let looks_like_sibling = || match pair.change() {
                Change::Respelled => false,
                Change::OtherWord => families.has_third(pair, test.id),
                Change::OtherValue => true,
            };
            if new.iter().any(was_there) || !is_new && looks_like_sibling() {
                return None;
            }
            let failures = old.iter().filter(|sighting| sighting.signature.is_some());
            let last = failures
                .max_by_key(|sighting| sighting.visit.moment)
                .and_then(|last| last.signature.as_deref());
            match (&fitting(rules, test)?.entry.message, last) {
                (Some(_), _) => Some("it fails with the entry's message"),
                (None, Some(last)) => (*last
                    == Signature::of(test.id, test.result.outcome.failure()?))
                .then_some("it fails as the old name last did"),
                (None, None) => {
                    Some("only the name speaks for it: no message or history can confirm it")
                }
            }
        };
        pairs.retain(|pair| reason(pair).is_some());
        let rename = |pair: Pair| {
            Some(Rename {
                from: self.stale[pair.old][0].key.clone(),
                reason: reason(&pair)?,
                to: pair.to,
            })
        };
        rename::unrivalled(pairs).into_iter().filter_map(rename).collect()
    }
}
