//! A suite's current tests, and the coverage that it has lost since an earlier run.

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::StoredOutcome;
use crate::model::{Facts, Outcome, Producer, Run, SuiteRun, TestId};
use crate::rename;
use crate::text::{counted, first_names, shortened};

/// Skipping or deleting a single test is routine.
const MIN_LOST: usize = 2;
const CLASSES_NAMED: usize = 5;
const REASON_CHARACTERS: usize = 120;

pub type StoredOutcomes = IndexMap<TestId, StoredOutcome, foldhash::fast::RandomState>;

/// One suite, from all its shards or raw reports.
#[derive(Default)]
pub struct SuiteTests {
    pub suite: Option<String>,
    pub facts: Facts,
    pub stage: Option<String>,
    pub time: Option<DateTime<Utc>>,
    /// A raw report comes with no listing, so nothing in it shows that tests are missing.
    pub is_raw: bool,
    /// A command has failed, and nothing lists its tests.
    pub may_be_cut_short: bool,
    pub reports: usize,
    outcomes: StoredOutcomes,
    skip_reasons: HashMap<TestId, Box<str>>,
    /// The skip reason by dotted module name. These modules' tests are not listed.
    skipped_modules: HashMap<String, Box<str>>,
    /// The files that could not be imported. The verdict accounts for their tests.
    import_errors: Vec<TestId>,
}

pub fn is_raw(suite: &SuiteRun) -> bool {
    !matches!(suite.producer, Producer::Harness { .. })
}

/// A test's class and name. Jest writes the whole title as both, so the first word, which is from
/// the outermost `describe`, is used as the class.
fn split_id(id: &TestId) -> Option<(&str, &str)> {
    class_and_name(&id.classname, &id.name)
}

pub fn class_and_name<'a>(classname: &'a str, name: &'a str) -> Option<(&'a str, &'a str)> {
    match classname {
        "" => None,
        class if class == name => class.trim_start().split_once(' '),
        class => Some((class, name)),
    }
}

pub fn has_one_class(outcomes: &StoredOutcomes) -> bool {
    let mut classes = outcomes.keys().map(|id| id.classname.split('$').next());
    classes.next().is_some_and(|first| classes.all(|class| class == first))
}

impl SuiteTests {
    pub fn add(&mut self, run: &Run, suite: &SuiteRun) {
        if self.reports == 0 {
            (self.suite, self.facts) = (suite.name.clone(), suite.facts.clone());
            self.stage = run.stage.as_ref().map(|stage| stage.name.clone());
            self.is_raw = is_raw(suite);
        }
        (self.time, self.reports) = (self.time.max(run.time), self.reports + 1);
        for (id, result) in &suite.results {
            let outcome = self.outcomes.entry(id.clone()).or_insert(StoredOutcome::NotRun);
            *outcome = StoredOutcome::of(&result.outcome).max(*outcome);
            match &result.outcome {
                Outcome::Skipped(reason) if result.outcome.is_skipped_module() => {
                    let name = format!("{}.{}", id.classname, id.name);
                    self.skipped_modules.insert(name.trim_matches('.').into(), reason.clone());
                }
                Outcome::Skipped(reason) => {
                    _ = self.skip_reasons.insert(id.clone(), reason.clone())
                }
                failed if failed.is_import_error() => self.import_errors.push(id.clone()),
                _ => {}
            }
        }
    }

    pub fn test_count(&self) -> usize {
        self.outcomes.len()
    }

    /// Whether the test is here, if only as a part of a module that was skipped or not imported.
    pub fn has(&self, id: &TestId) -> bool {
        self.outcomes.contains_key(id)
            || self.skip_reason(id).is_some()
            || self.import_errors.iter().any(|module| id.is_in_module(module))
    }

    fn skip_reason(&self, id: &TestId) -> Option<&str> {
        let class = &*id.classname;
        let mut modules = class.match_indices('.').map(|(end, _)| &class[..end]).chain([class]);
        match self.outcomes.get(id) {
            Some(StoredOutcome::Skipped) => self.skip_reasons.get(id).map(|reason| &**reason),
            Some(_) => None,
            None => modules.find_map(|name| Some(&**self.skipped_modules.get(name)?)),
        }
    }

    pub fn ran(&self) -> usize {
        self.outcomes.values().filter(|outcome| **outcome >= StoredOutcome::Passed).count()
    }

    /// A message if most of the tests that ran `before` are now skipped.
    pub fn mass_skip(&self, before: &StoredOutcomes) -> Option<String> {
        let ran: Vec<_> = that_ran(before).filter(|id| self.has(id)).collect();
        let reasons: Vec<_> = ran.iter().filter_map(|id| self.skip_reason(id)).collect();
        let skipped = reasons.len();
        (skipped >= MIN_LOST && skipped * 2 > ran.len() && skipped > self.ran()).then(|| {
            let (before, now, why) = (ran.len(), self.ran(), commonest(&reasons));
            format!(
                "{skipped} of the {before} tests that ran before are skipped, and {now} ran{why}"
            )
        })
    }

    /// A message if a class is missing, or the last test failed and there are fewer than `before`.
    pub fn cut_short(&self, before: &StoredOutcomes) -> Option<String> {
        self.missing_classes(before).or_else(|| {
            let (last, outcome) = self.outcomes.last()?;
            let (now, then) = (self.outcomes.len(), before.len());
            (*outcome == StoredOutcome::Failed && now < then).then(|| {
                format!("the report ends with the failure of {last}, after {now} of the {then} tests that it had before")
            })
        })
    }

    /// A message naming the classes that ran `before` and are now entirely skipped.
    pub fn skipped_classes(&self, before: &StoredOutcomes) -> Option<String> {
        let running = classes(that_ran(&self.outcomes));
        let mut lost = classes(that_ran(before).filter(|id| self.skip_reason(id).is_some()));
        lost.retain(|class, tests| tests.len() >= MIN_LOST && !running.contains_key(class));
        let reasons: Vec<_> =
            lost.values().flatten().filter_map(|id| self.skip_reason(id)).collect();
        Some(describe(&lost, "skipped")? + &commonest(&reasons))
    }

    /// A message naming the classes that ran `before`, are missing and were not renamed.
    pub fn missing_classes(&self, before: &StoredOutcomes) -> Option<String> {
        let (now, earlier) = (classes(self.outcomes.keys()), classes(before.keys()));
        let kept =
            earlier.iter().filter_map(|(class, tests)| Some((tests.len(), now.get(class)?.len())));
        let (had, lacks) = kept.fold((0, 0), |(had, lacks), (then, now)| {
            (had + then, lacks + then.saturating_sub(now))
        });
        // A filter, or sharding by test, removes tests from the other classes too.
        if lacks >= MIN_LOST && lacks * 3 >= had {
            return None;
        }
        let new: Vec<_> = self.outcomes.keys().filter(|id| !before.contains_key(*id)).collect();
        // A class that fails to set up or load is reported as a test whose name contains the class.
        let stand_ins: Vec<_> =
            new.iter().filter(|id| self.outcomes[**id] == StoredOutcome::Failed).collect();
        let mut lost = classes(that_ran(before).filter(|id| !self.has(id)));
        lost.retain(|class, _| {
            !now.contains_key(class)
                && !stand_ins.iter().any(|id| id.name.contains(&format!("({class})")))
        });
        let is_in_new_class =
            |id: &&TestId| split_id(id).is_some_and(|(class, _)| !earlier.contains_key(class));
        let renamed =
            renamed(lost.values().flatten().copied(), new.into_iter().filter(is_in_new_class));
        lost.retain(|_, tests| {
            tests.iter().filter(|id| renamed.contains(*id)).count() * 2 < tests.len()
        });
        let is_one_title =
            lost.len() == 1 && matches!(lost[0][..], [id] if *id.classname == *id.name);
        describe(&lost, "missing").filter(|_| !is_one_title)
    }
}

type Classes<'a> = IndexMap<&'a str, Vec<&'a TestId>>;

fn that_ran(outcomes: &StoredOutcomes) -> impl Iterator<Item = &TestId> {
    outcomes.iter().filter(|(_, outcome)| **outcome >= StoredOutcome::Passed).map(|(id, _)| id)
}

fn classes<'a>(tests: impl Iterator<Item = &'a TestId>) -> Classes<'a> {
    let mut classes = Classes::new();
    for (id, (class, _)) in tests.filter_map(|id| Some((id, split_id(id)?))) {
        classes.entry(class).or_default().push(id);
    }
    classes
}

/// The tests of `gone` that have an equal or similar name in `new`. Each new test is used once.
fn renamed<'a>(
    gone: impl Iterator<Item = &'a TestId>,
    new: impl Iterator<Item = &'a TestId>,
) -> HashSet<&'a TestId> {
    let name = |id: &'a TestId| split_id(id).map_or("", |(_, name)| name);
    let mut free: IndexMap<&str, usize> = IndexMap::new();
    new.for_each(|id| *free.entry(name(id)).or_default() += 1);
    let take = |count: &mut usize| count.checked_sub(1).map(|left| *count = left).is_some();
    let (same, others): (Vec<_>, Vec<_>) =
        gone.partition(|id| free.get_mut(name(id)).is_some_and(take));
    let keys: Vec<_> = others.iter().map(|id| name(id)).collect();
    let names: Vec<_> = free.keys().map(|name| TestId::new("", name)).collect();
    let mut renamed = HashSet::from_iter(same);
    for pair in rename::close_pairs(&keys, &Vec::from_iter(&names)) {
        if pair.change() != rename::Change::OtherValue
            && !renamed.contains(others[pair.old])
            && take(&mut free[pair.new])
        {
            renamed.insert(others[pair.old]);
        }
    }
    renamed
}

pub fn class_of(id: &TestId) -> &str {
    split_id(id).map_or(&id.name, |(class, _)| class)
}

fn describe(lost: &Classes, state: &str) -> Option<String> {
    let tests = lost.values().map(Vec::len).sum();
    let verb = if lost.len() == 1 { "is" } else { "are" };
    let (names, count) = (first_names(lost.keys(), CLASSES_NAMED), counted(tests, "test"));
    (tests > 0).then(|| format!("{names}, with {count} that ran before, {verb} {state}"))
}

fn commonest(reasons: &[&str]) -> String {
    let mut counts: IndexMap<&str, usize> = IndexMap::new();
    let first_lines = reasons.iter().filter_map(|reason| reason.trim().lines().next());
    first_lines.for_each(|reason| *counts.entry(reason).or_default() += 1);
    let most = counts.into_iter().max_by_key(|(_, count)| *count);
    most.map_or_else(String::new, |(reason, _)| {
        format!("; the commonest reason is {:?}", shortened(reason, REASON_CHARACTERS))
    })
}
