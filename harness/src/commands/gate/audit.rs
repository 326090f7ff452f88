//! Checks runs against a plan: is each stage complete, on its hardware and of this content?

use indexmap::IndexSet;

use super::plan::{Plan, PlannedStage, short_hash};
use crate::git::checkout::Checkout;
use harness_triage::error::Result;
use harness_triage::evaluate::{
    Action, DenyKind, Gate, HistoryInput, Policy, Skip, StageVerdict, evaluate,
};
use harness_triage::known::{Condition, FactMatcher, List};
use harness_triage::model::{Facts, Gap, GapKind, Outcome, Run, SuiteRun, VIRTUAL_GPUS};
use harness_triage::shard;

/// The index of the run's stage in the plan. Other runs come last: they stand for no stage, but
/// their failures count.
fn stage_index(plan: &Plan, run: &Run) -> usize {
    let name = run.stage.as_ref().map(|stage| &stage.name);
    plan.stages.iter().position(|stage| Some(&stage.name) == name).unwrap_or(usize::MAX)
}

/// Sorts `runs` by stage, and adds a gap to each set of shards that is incomplete.
pub fn group_by_stage(plan: &Plan, runs: &mut [Run]) {
    runs.sort_by_key(|run| stage_index(plan, run));
    let stages = runs.chunk_by_mut(|a, b| stage_index(plan, a) == stage_index(plan, b));
    stages.for_each(shard::require_whole_sets);
}

pub struct Audit<'a> {
    pub plan: &'a Plan,
    pub checkout: &'a Checkout<'a>,
    pub list: &'a List,
    /// The gate's own policy, which judges each stage too.
    pub policy: &'a Policy<'a>,
}

impl Audit<'_> {
    /// Judges each stage, and finds what the runs lack. `runs` must be [grouped](group_by_stage).
    pub fn gate(&self, runs: &mut [Run]) -> Result<Gate> {
        let Plan { action, message, actor, satisfies_check, .. } = self.plan;
        let content = self.checkout.content()?;
        let (mut gaps, mut stages) = (self.plan_gaps(), Vec::new());
        for (index, stage) in self.plan.stages.iter().enumerate() {
            let start = runs.partition_point(|run| stage_index(self.plan, run) < index);
            let end = runs.partition_point(|run| stage_index(self.plan, run) <= index);
            stages.push(self.judge_stage(stage, &mut runs[start..end], &content, &mut gaps));
        }
        let reason = message.clone().filter(|_| *action == Action::Skip);
        Ok(Gate {
            action: *action,
            commit: self.checkout.commit.clone(),
            satisfies_check: *satisfies_check,
            skip: reason.map(|reason| Skip { reason, by: actor.clone() }),
            stages,
            added_entries: None,
            edits_config: false,
            fewer_tests: Vec::new(),
            uncompared_stages: Vec::new(),
            uncommitted: self.checkout.edited_files()?,
            suites_in_no_stage: Vec::new(),
            gaps,
        })
    }

    fn plan_gaps(&self) -> Vec<Gap> {
        let Plan { action, message, narrowed_by, satisfies_check, stages, .. } = self.plan;
        let message = message.as_deref().unwrap_or_default();
        let other_commit = match self.plan.merge.as_ref().or(self.plan.commit.as_ref()) {
            Some(commit) if *commit == self.checkout.commit => None,
            Some(commit) => {
                let (planned, actual) = (short_hash(commit), short_hash(&self.checkout.commit));
                Some(format!("the plan is for commit {planned}, and this is {actual}"))
            }
            None => Some("the plan names no commit".into()),
        };
        let problem = match (action, narrowed_by) {
            (Action::Skip, _) if message.trim().is_empty() => Some("a skip needs a reason".into()),
            (Action::Skip, _) => None,
            (Action::Run | Action::Reuse, Some(flag)) => {
                Some(format!("a run with {flag} does not satisfy the check; `/bot run` does"))
            }
            (Action::Run | Action::Reuse, None) => (stages.is_empty() || !satisfies_check)
                .then(|| "this plan does not satisfy the check".into()),
            (Action::Kill, _) => Some("the run was stopped".into()),
            (Action::Help, _) => Some("the plan runs nothing".into()),
            _ => Some(format!("the plan runs nothing: {message}")),
        };
        let problems: [Option<String>; 2] = [other_commit, problem];
        problems.into_iter().flatten().map(|text| GapKind::Plan.gap(text)).collect()
    }

    fn judge_stage(
        &self,
        stage: &PlannedStage,
        runs: &mut [Run],
        content: &str,
        gate_gaps: &mut Vec<Gap>,
    ) -> StageVerdict {
        let (mut stage_gaps, mut commits, mut is_outdated) =
            (IndexSet::new(), IndexSet::new(), false);
        stage_gaps.extend(runs.is_empty().then(|| GapKind::MissingStage.gap("it has no run")));
        for run in runs.iter() {
            let Some(tested) = &run.stage else { continue };
            commits.insert(tested.commit.clone());
            if tested.content != content {
                is_outdated = true;
                stage_gaps.insert(GapKind::ContentMismatch.gap(format!(
                    "its run, on commit {}, tested files that differ from this checkout, \
                     so it cannot be reused",
                    short_hash(&tested.commit)
                )));
            }
            let hardware =
                run.suites.iter().filter_map(|suite| hardware_mismatch(stage, &suite.facts));
            stage_gaps.extend(hardware.map(|text| GapKind::Hardware.gap(text)));
        }
        let suites = || runs.iter().flat_map(|run| &run.suites);
        // The gate's verdict would not notice this if other stages ran tests.
        if !runs.is_empty() && !suites().flat_map(SuiteRun::outcomes).any(Outcome::ran) {
            stage_gaps.insert(GapKind::TooFewTests.gap("no test ran"));
        }
        let of_stage = |gap: &Gap| gap.clone().prefixed(&format!("stage {}", stage.name));
        let gaps: Vec<_> = stage_gaps.iter().map(of_stage).collect();
        gate_gaps.extend(gaps.clone());
        runs.iter_mut().flat_map(|run| &mut run.problems).for_each(|gap| *gap = of_stage(gap));

        // One stage cannot show that an entry or a category is unused.
        let is_list_wide = |kind: &DenyKind| matches!(kind, DenyKind::Stale | DenyKind::Orphan);
        let deny =
            &Vec::from_iter(self.policy.deny.iter().copied().filter(|kind| !is_list_wide(kind)));
        let Policy { today, base, allow, .. } = *self.policy;
        let policy = Policy { deny, today, base, allow, ..Policy::default() };
        let report = evaluate(runs, self.list, policy, HistoryInput { gaps, lookup: None });
        let (verdict, counts) = (report.verdict(), report.counts);
        let commits = Vec::from_iter(commits);
        StageVerdict { name: stage.name.clone(), verdict, counts, commits, is_outdated }
    }
}

fn hardware_mismatch(stage: &PlannedStage, facts: &Facts) -> Option<String> {
    let is_on = |wanted: &str| {
        let wanted = FactMatcher::Text(wanted.into());
        let fits = |fact| Condition::new(fact, &wanted).is_ok_and(|rule| rule.fits(facts));
        fits("gpu") || fits("arch")
    };
    let count: usize = facts.get("gpus").and_then(|count| count.parse().ok()).unwrap_or(0);
    match &stage.gpu {
        Some(wanted) if !is_on(wanted) => {
            let had = facts.get("gpu").map_or("no GPU", String::as_str);
            Some(format!("it is for {wanted}, and ran on {had}"))
        }
        _ if stage.multi_gpu && count < 2 => {
            Some(format!("it is for several GPUs, and ran on {count}"))
        }
        _ if facts.contains_key(VIRTUAL_GPUS) && stage.virtual_gpus.is_none() => {
            Some("it is for real GPUs, and ran on virtual ones".into())
        }
        _ => None,
    }
}
