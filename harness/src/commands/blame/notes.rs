//! What the user should know of a search's answer, and what to try next.

use std::path::PathBuf;

use super::answer::{Answer, Blame};
use super::evidence::{ErrorSet, TrialOutcome};
use super::last_good::Past;
use super::revisions::Revisions;
use super::worktree::{ADVICE, Worktree};
use harness_triage::text::first_names;

const FILES_SHOWN: usize = 5;

const ABSENT: &str = "Before the culprit, the test is skipped or does not exist under this name.";
const ALWAYS_FAILED: &str = "It fails on the good revision too. The break is earlier, or in \
    something that is not built from these revisions.";
const ALWAYS_FLAKY: &str =
    "It was as flaky on the good revision. An older one may show when that began.";
const GOOD_IS_UNTESTABLE: &str =
    "The good revision is untestable too, so the break may be earlier.";
const OTHER_FAILURE: &str = "If the other failure has the same cause, --any-failure counts it too.";
const RAN_ALONE: &str = "It ran alone. If it fails only with other tests, --order finds them.";
const VARYING: &str =
    "The failure's text varies between runs of one revision, so similar failures count too.";

pub struct Notes<'a> {
    pub revisions: &'a Revisions,
    pub past: &'a Past<'a>,
    pub worktree: Option<&'a Worktree<'a>>,
    pub why_stopped: Option<String>,
    /// The earlier run's failure, if no trial has shown it.
    pub unseen: Option<&'a ErrorSet>,
}

impl Notes<'_> {
    pub fn on(&self, blame: &Blame) -> Vec<String> {
        let mut notes = self.on_answer(blame);
        match (&blame.signature, self.unseen) {
            _ if blame.answer == Answer::NotReproduced => {}
            _ if blame.is_signature_varying => notes.push(VARYING.into()),
            (Some(followed), Some(ErrorSet { signature, .. })) => notes.push(format!(
                "The search followed {followed:?}, but the earlier run has {signature:?}."
            )),
            _ => {}
        }
        if let Some(named) =
            self.revisions.named_good.as_ref().filter(|named| **named != blame.good)
        {
            let [named, used] = [named, &blame.good].map(|commit| blame.searched.short(commit));
            notes.push(format!(
                "{named} is not a first parent of the bad commit. The search starts at {used}, the last \
                 first parent that it contains."
            ));
        }
        let copied = self.worktree.and_then(|worktree| file_names(&worktree.copied));
        notes.extend(copied.map(|names| format!("Each commit got your copy of {names}.")));
        let untracked = self.worktree.and_then(|worktree| file_names(&worktree.untracked));
        let describe =
            |names| format!("Each commit that lacks them got these untracked files: {names}.");
        notes.into_iter().chain(untracked.map(describe)).collect()
    }

    fn on_answer(&self, blame: &Blame) -> Vec<String> {
        let has = |outcome| blame.trials.iter().any(|trial| trial.outcome == outcome);
        let when = |applies: bool, note: &str| applies.then(|| note.to_owned());
        let nothing_ran_before = blame.before.is_none();
        let notes = match blame.answer {
            Answer::Culprit => {
                vec![
                    self.on_merge(blame),
                    when(nothing_ran_before && has(TrialOutcome::Absent), ABSENT),
                ]
            }
            Answer::NoCommit => {
                let changes = self.past.changed_facts().join("; ");
                let always_failed = blame.after.is_some_and(|rate| rate.failures == rate.tries);
                vec![
                    when(
                        !changes.is_empty(),
                        &format!("Since its last pass, these changed: {changes}."),
                    ),
                    Some(if always_failed { ALWAYS_FAILED } else { ALWAYS_FLAKY }.into()),
                ]
            }
            Answer::Untestable => vec![
                when(nothing_ran_before && !has(TrialOutcome::Absent), GOOD_IS_UNTESTABLE),
                when(has(TrialOutcome::OtherFailure), OTHER_FAILURE),
            ],
            Answer::NotReproduced => {
                vec![
                    self.worktree.and_then(on_edits),
                    when(has(TrialOutcome::Passed), RAN_ALONE),
                    when(has(TrialOutcome::OtherFailure), OTHER_FAILURE),
                    when(!has(TrialOutcome::Passed) && self.worktree.is_some(), ADVICE),
                ]
            }
            Answer::Undecided => vec![self.why_stopped.as_ref().map(|why| {
                format!("The search has stopped, since {why}. The same command goes on from here.")
            })],
        };
        notes.into_iter().flatten().collect()
    }

    fn on_merge(&self, blame: &Blame) -> Option<String> {
        let culprit = blame.culprit.as_ref()?;
        let [merge, merged] = [culprit, &self.revisions.merged_by(culprit)?]
            .map(|commit| blame.searched.short(commit));
        let range = format!("--good {merge}^ --bad {merged}");
        Some(format!("The culprit is a merge. {range} searches the commits that it merged."))
    }
}

pub fn on_edits(worktree: &Worktree) -> Option<String> {
    let left_out = worktree.edited.iter().filter(|name| !worktree.copied.contains(name));
    let names = file_names(&Vec::from_iter(left_out.cloned()))?;
    Some(format!("Uncommitted edits are not tested, unless --copy names them: {names}."))
}

pub fn file_names(files: &[PathBuf]) -> Option<String> {
    (!files.is_empty()).then(|| first_names(files.iter().map(|name| name.display()), FILES_SHOWN))
}
