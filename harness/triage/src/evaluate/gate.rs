//! The merge gate's findings, and the entries that a change adds to the list.

use foldhash::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Counts, Findings, Status, Verdict};
use crate::known::{List, Rule};
use crate::model::Gap;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Run the matrix, and then the gate.
    Run,
    /// Give the gate an earlier run of the stages.
    Reuse,
    /// The gate passes with nothing tested.
    Skip,
    /// Stop the pull request's runs.
    Kill,
    /// Answer with the message.
    Help,
    /// A fork's commit lacks its approval.
    Wait,
    /// The command is wrong, its author may not give it, or the change conflicts with its target.
    Refuse,
    /// The event does not concern the gate.
    Ignore,
}

/// What `harness gate` adds to a verdict.
#[derive(Serialize, JsonSchema)]
pub struct Gate {
    pub action: Action,
    pub commit: String,
    /// False if only selected stages ran. The verdict is then never `passed`.
    pub satisfies_check: bool,
    /// Present if the check passes with nothing tested.
    pub skip: Option<Skip>,
    pub stages: Vec<StageVerdict>,
    /// The entries that the change adds or alters. Null without a list to compare with.
    pub added_entries: Option<Vec<AddedEntry>>,
    /// Whether the change edits the config, and so perhaps what is tested.
    pub edits_config: bool,
    pub fewer_tests: Vec<FewerTests>,
    /// Stages with no complete run on the target branch, so a loss of tests would go unnoticed.
    pub uncompared_stages: Vec<String>,
    /// Content files that differ from the commit. The verdict is for the edited files.
    pub uncommitted: Vec<String>,
    /// Suites that no stage runs, although a stage has their scope.
    pub suites_in_no_stage: Vec<String>,
    /// Planned work that the runs lack. These gaps go into the verdict, so no list can excuse them.
    #[serde(skip)]
    pub gaps: Vec<Gap>,
}

#[derive(Serialize, JsonSchema)]
pub struct Skip {
    pub reason: String,
    pub by: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct StageVerdict {
    pub name: String,
    pub verdict: Verdict,
    pub counts: Counts,
    /// The commits that the stage's runs tested. A commit other than the gate's means a reused run.
    pub commits: Vec<String>,
    /// Whether a run tested other content than the gate's checkout has.
    pub is_outdated: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct AddedEntry {
    pub key: String,
    pub category: String,
    /// False if the key already existed, with other entries.
    pub is_new_key: bool,
    /// False if an earlier entry surely excused all that this one does.
    pub widens: bool,
    /// How many tests the entry keeps from failing this gate.
    pub excuses: usize,
    /// How many tests the entry keeps from starting.
    pub skips: usize,
}

/// A stage that ran fewer tests than it did on the change's target.
#[derive(Serialize, JsonSchema)]
pub struct FewerTests {
    pub stage: String,
    pub ran: usize,
    pub ran_on_base: usize,
    /// The tests that ran only on the target.
    pub dropped: Vec<String>,
}

pub fn added_entries(findings: &Findings, list: &List, earlier: &List) -> Vec<AddedEntry> {
    let mut before = HashMap::<&str, Vec<&Rule>>::default();
    earlier.rules.iter().for_each(|rule| before.entry(&rule.key).or_default().push(rule));
    let mut excused = HashMap::<*const Rule, usize>::default();
    for rule in findings.with(Status::Known).filter_map(|test| test.rule) {
        *excused.entry(rule).or_default() += 1;
    }
    let mut skipped = HashMap::<*const Rule, usize>::default();
    let unstarted = findings.with(Status::Skipped).filter(|test| test.is_skipped_by_list());
    unstarted.filter_map(|test| test.rule).for_each(|rule| *skipped.entry(rule).or_default() += 1);
    let added = |rule: &Rule| {
        let old = before.get(&*rule.key).map_or(&[][..], Vec::as_slice);
        let is_same = |old: &&Rule| old.entry == rule.entry && old.suites() == rule.suites();
        (!old.iter().any(is_same)).then(|| AddedEntry {
            key: rule.key.clone(),
            category: rule.entry.category.clone(),
            is_new_key: old.is_empty(),
            widens: !old.iter().any(|old| covers(old, rule)),
            excuses: excused.get(&std::ptr::from_ref(rule)).copied().unwrap_or(0),
            skips: skipped.get(&std::ptr::from_ref(rule)).copied().unwrap_or(0),
        })
    };
    list.rules.iter().filter_map(added).collect()
}

/// Whether `old` excuses all that `new` does. A different pattern counts as broader.
fn covers(old: &Rule, new: &Rule) -> bool {
    fn keeps<T: PartialEq>(old: Option<T>, new: Option<T>) -> bool {
        old.is_none() || old == new
    }
    let (was, is) = (&old.entry, &new.entry);
    keeps(old.suites(), new.suites())
        && keeps(was.kind, is.kind)
        && keeps(was.message.as_ref(), is.message.as_ref())
        && was.when.iter().all(|(fact, wanted)| is.when.get(fact) == Some(wanted))
        && was.expires.is_none_or(|last| is.expires.is_some_and(|day| day <= last))
        && (was.flaky || !is.flaky)
        && (was.skip || !is.skip)
        && was.blocks >= is.blocks
        && keeps(is.timeout.as_ref(), was.timeout.as_ref())
        && was.matching == is.matching
}
