//! What to do with each key that is in the list already.

use foldhash::{HashMap, HashSet};

use super::edit::{Action, Edit};
use super::evidence::{Evidence, Platforms};
use super::retire::{Narrowing, PASSES_TO_RETIRE, Streak, Threshold, narrowing};
use super::{Options, unused};
use crate::config::Variant;
use harness_triage::error::Result;
use harness_triage::evaluate::Rename;
use harness_triage::history::{StoredOutcome, TestRecord};
use harness_triage::known::{Index, Rule};
use harness_triage::model::{Facts, TestId, VARIANT};

/// A key, with the records of each test that it matches.
pub struct ListedKey<'a> {
    pub key: &'a str,
    pub rules: &'a [Rule],
    pub tests: &'a [(&'a TestId, &'a [TestRecord])],
}

impl<'a> ListedKey<'a> {
    fn edit(&self, action: Action, reason: impl Into<String>) -> Edit {
        Edit { action, key: self.key.to_owned(), reason: reason.into() }
    }

    /// The records of the key's tests in the suites that its entries apply to, oldest first.
    fn records(&self) -> Vec<&'a TestRecord> {
        let all = self.tests.iter().flat_map(|(_, records)| *records);
        let in_suite = |record: &&TestRecord| {
            self.rules.iter().any(|rule| record.suite.may_be_of(rule.entry.suite.as_deref()))
        };
        in_order(all.filter(in_suite))
    }
}

/// For each key, the records of each test that it matches.
pub fn tests_by_key<'a>(
    evidence: &'a Evidence,
    index: &Index<'a>,
) -> HashMap<&'a str, Vec<(&'a TestId, &'a [TestRecord])>> {
    let mut tests: HashMap<_, Vec<_>> = HashMap::default();
    for (id, records) in &evidence.past {
        let rules = index.rules_at(index.rules_for(id)).into_iter();
        for key in rules.map(|rule| rule.key.as_str()).collect::<HashSet<_>>() {
            tests.entry(key).or_default().push((id, records.as_slice()));
        }
    }
    tests
}

/// A test, with some of its records.
type TestWithRecords<'a> = (&'a TestId, Vec<&'a TestRecord>);

fn in_order<'a>(records: impl Iterator<Item = &'a TestRecord>) -> Vec<&'a TestRecord> {
    let mut records: Vec<_> = records.collect();
    records.sort_by_key(|record| (record.suite.order, record.outcome));
    records
}

/// Whether the test failed in the last run that exercised it. `None` if no run did.
fn failed_last(records: &[&TestRecord]) -> Option<bool> {
    records.iter().rfind(|record| record.ran()).map(|last| last.saw_failure())
}

pub struct Planner<'a> {
    pub evidence: &'a Evidence<'a>,
    pub variants: &'a [Variant<'a>],
    /// All the entries that name a test.
    pub rules_for: &'a dyn Fn(&TestId) -> Vec<&'a Rule>,
    pub options: &'a Options,
    pub edits: Vec<Edit>,
    pub proposals: Vec<Edit>,
    pub notes: Vec<String>,
}

impl Planner<'_> {
    fn edit_or_propose(&mut self, is_asked_for: bool, edit: Edit) {
        if is_asked_for { &mut self.edits } else { &mut self.proposals }.push(edit);
    }

    pub fn retire_on_request(&mut self, listed: &ListedKey) {
        let reason = match failed_last(&listed.records()) {
            Some(false) => "it is known to be fixed, and passed in the last run that exercised it",
            Some(true) => {
                "it is known to be fixed, although it failed in the last run that exercised it"
            }
            None => "it is known to be fixed; no run exercised it",
        };
        self.edits.push(listed.edit(Action::Retire { position: None }, reason));
    }

    /// Returns whether the key is settled. `in_checkout` is false if only other code lacks its
    /// test.
    pub fn settle_stale(
        &mut self,
        listed: &ListedKey,
        in_checkout: bool,
        rename: Option<&Rename>,
    ) -> Result<bool> {
        let key = listed.key;
        if !in_checkout && rename.is_none() {
            let why = "it matches no test only in runs of other commits or of uncommitted edits";
            self.notes.extend(self.options.prune.then(|| format!("{key} stays: {why}")));
            return Ok(false);
        }
        let mut records = listed.records();
        // The old name may live on elsewhere, and a rename is for the last run's platform.
        records
            .retain(|record| rename.is_none() || self.evidence.is_current_platform(&record.suite));
        let platforms = if rename.is_some() { Platforms::Possible } else { Platforms::Proven };
        match (self.evidence.may_still_exist(&records, platforms)?, rename) {
            (Some(suite), _) => {
                let (source, place) = (&suite.source, suite.on_platform());
                if self.options.prune || rename.is_some() {
                    self.notes.push(format!("{key} stays: {source} has it{place}, and no later run is known to be all of that suite there"));
                }
                return Ok(false);
            }
            (None, Some(Rename { to, reason, .. })) => {
                let reason = format!("the old name is gone, and the new one fails; {reason}");
                self.edits.push(listed.edit(Action::Rename { to: to.clone() }, reason));
            }
            (None, None) => {
                let unmet = |rule: &Rule| rule.unmet_platform(self.evidence.complete_runs());
                if let Some(platform) = listed.rules.iter().find_map(unmet) {
                    self.notes.push(format!("{key} stays: no complete run is on {platform}"));
                } else {
                    let prune = listed.edit(Action::Prune, "it matches no test");
                    self.edit_or_propose(self.options.prune, prune);
                }
            }
        }
        Ok(true)
    }

    /// A variant that `rule` applies to and that has not run, although its suite has.
    fn unseen_variant(&self, rule: &Rule, records: &[&TestRecord]) -> Option<String> {
        let is_unseen = |variant: &&Variant| {
            let suite = Some(variant.suite.name());
            let in_suite = || records.iter().filter(|record| record.suite.name.as_deref() == suite);
            let is_own = |facts: &Facts| facts.get(VARIANT) == variant.name.as_ref();
            let would_apply = |facts: &Facts| {
                let facts = facts.clone().into_iter().chain(variant.written_facts()).collect();
                rule.mismatch(suite, &facts).is_none()
            };
            !in_suite().any(|record| record.ran() && is_own(&record.suite.facts))
                && in_suite().any(|record| would_apply(&record.suite.facts))
        };
        self.variants.iter().find(is_unseen).map(|variant| variant.label.clone())
    }

    /// A platform or variant that `rule` is for, and that has no pass among `records`.
    fn platform_without_pass(&self, rule: &Rule, records: &[&TestRecord]) -> Option<String> {
        let passes = records.iter().filter(|record| record.outcome == StoredOutcome::Passed);
        let unmet = rule.unmet_platform(passes.map(|pass| &pass.suite.facts));
        unmet.or_else(|| self.unseen_variant(rule, records))
    }

    /// The tests of `rule` that may still exist, with their records in the runs that it fits.
    fn tests_of<'l>(
        &self,
        rule: &Rule,
        listed: &ListedKey<'l>,
    ) -> Result<Vec<TestWithRecords<'l>>> {
        let fits = |record: &&TestRecord| {
            rule.mismatch(record.suite.name.as_deref(), &record.suite.facts).is_none()
        };
        let mut tests = Vec::new();
        for (id, records) in listed.tests.iter().filter(|(id, _)| rule.names(id)) {
            let records: Vec<_> = records.iter().filter(fits).collect();
            // Ignoring a test whose last result is a failure amounts to pruning it.
            let was_failing =
                failed_last(&self.evidence.counted(records.iter().copied())) == Some(true);
            let platforms = if was_failing { Platforms::Proven } else { Platforms::Possible };
            if was_failing && !self.options.prune
                || self.evidence.may_still_exist(&records, platforms)?.is_some()
            {
                tests.push((*id, records));
            }
        }
        Ok(tests)
    }

    /// Why `rule` can go although its tests fail, if it can.
    fn unused_reason(&self, rule: &Rule, tests: &[TestWithRecords]) -> Option<String> {
        let others = |id: &TestId| {
            let mut rules = (self.rules_for)(id);
            rules.retain(|other| !std::ptr::eq(*other, rule));
            rules
        };
        let is_spared = |(id, _): &TestWithRecords| {
            let failures = self.evidence.given_failures(id);
            let latest = failures.iter().rfind(|given| rule.applies_to(given.suite))?;
            Some(unused::is_spared(rule, &others(id), latest))
        };
        let mut spared = tests.iter().filter_map(is_spared).peekable();
        if spared.peek().is_none() || !spared.all(|is_spared| is_spared) {
            return None;
        }
        let uses = |(id, records): &TestWithRecords| {
            unused::uses(rule, &others(id), records, self.evidence.given_failures(id))
        };
        let uses: Vec<_> = tests.iter().map(uses).collect();
        let uses: Vec<_> = uses.iter().map(|uses| self.evidence.counted(uses.iter())).collect();
        let streak = Streak::of(unused::threshold(rule, &uses), &uses).filter(Streak::is_enough)?;
        let (category, runs) = (&rule.entry.category, streak.passes);
        self.platform_without_pass(rule, &uses.concat()).is_none().then(|| {
            format!(
                "this entry, of the category {category}, excused nothing in the last {runs} runs; \
             other entries excuse the failures"
            )
        })
    }

    pub fn check_passes(&mut self, listed: &ListedKey) -> Result<()> {
        for rule in listed.rules {
            let (key, evidence) = (listed.key, self.evidence);
            let all_tests = self.tests_of(rule, listed)?;
            let each = || all_tests.iter().map(|(_, records)| records.iter().copied());
            let tests: Vec<_> = each().map(|records| evidence.counted(records)).collect();
            let is_flaky = rule.entry.flaky || each().any(|records| evidence.is_flaky(records));
            let threshold = Threshold { least: PASSES_TO_RETIRE, is_flaky };
            let Some(streak) = Streak::of(threshold, &tests) else { continue };
            let all = in_order(tests.iter().flatten().copied());
            let retire =
                Action::Retire { position: (listed.rules.len() > 1).then_some(rule.position) };
            if streak.is_enough() {
                if let Some(platform) = self.platform_without_pass(rule, &all) {
                    let note = format!("{key} stays: it has not been seen to pass on {platform}");
                    self.notes.push(note);
                } else {
                    self.edits.push(listed.edit(retire, streak.describe()));
                }
            } else if let Some(reason) = self.unused_reason(rule, &all_tests) {
                self.edit_or_propose(self.options.prune, listed.edit(retire, reason));
            } else if let Some(Narrowing { fact, wanted, reason }) =
                narrowing(rule, threshold, &all)
            {
                let action = Action::Narrow { position: rule.position, fact, wanted };
                self.edit_or_propose(self.options.narrow, listed.edit(action, reason));
            } else if failed_last(&in_order(each().flatten())) == Some(false) {
                let mut note = format!("{key} stays: {}", streak.describe());
                if is_flaky && !rule.entry.flaky {
                    note += "; it fails intermittently, so mark it `flaky`";
                }
                if all.len() < each().flatten().count() {
                    note += "; passes on other branches, on older commits or with uncommitted edits do not count";
                }
                self.notes.push(note);
            }
        }
        Ok(())
    }
}
