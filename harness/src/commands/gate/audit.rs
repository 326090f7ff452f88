//! Holds runs against a plan: is each stage there, whole, on its hardware and of this content?

use chrono::NaiveDate;

use super::plan::{Plan, PlannedStage, short_hash};
use harness_triage::evaluate::{
    Action, Gate, HistoryInput, Policy, Skip, StageVerdict, Verdict, evaluate,
};
use harness_triage::known::{Condition, FactMatcher, List};
use harness_triage::model::{Facts, Gap, GapKind, Run, VIRTUAL_GPUS};
use harness_triage::shard;

/// What the runs must show.
pub struct Requirements<'a> {
    pub plan: &'a Plan,
    pub commit: &'a str,
    pub content: &'a str,
}

impl Requirements<'_> {
    /// Sorts `runs` by stage, and finds what they lack.
    pub fn audit(&self, runs: &mut Vec<Run>, list: &List, today: NaiveDate) -> Gate {
        let Plan { action, message, actor, satisfies_check, .. } = self.plan;
        let (mut gaps, mut stages) = (self.plan_gaps(), Vec::new());
        let mut others = std::mem::take(runs);
        for stage in &self.plan.stages {
            let is_own = |run: &mut Run| run.stage.as_ref().is_some_and(|of| of.name == stage.name);
            let mut own: Vec<_> = others.extract_if(.., is_own).collect();
            stages.push(self.audit_stage(stage, &mut own, &mut gaps, (list, today)));
            runs.extend(own);
        }
        // They stand for no stage, but a failure in them is one all the same.
        shard::require_whole_sets(&mut others);
        runs.extend(others);

        let reason = message.clone().filter(|_| *action == Action::Skip);
        Gate {
            action: *action,
            commit: self.commit.into(),
            satisfies_check: *satisfies_check,
            skip: reason.map(|reason| Skip { reason, by: actor.clone() }),
            stages,
            added_entries: None,
            edits_config: false,
            fewer_tests: Vec::new(),
            uncompared_stages: Vec::new(),
            uncommitted: Vec::new(),
            suites_in_no_stage: Vec::new(),
            gaps,
        }
    }

    fn plan_gaps(&self) -> Vec<Gap> {
        let Plan { action, message, narrowed_by, satisfies_check, stages, .. } = self.plan;
        let message = message.as_deref().unwrap_or_default();
        let other_commit = match self.plan.merge.as_ref().or(self.plan.commit.as_ref()) {
            Some(commit) if commit == self.commit => None,
            Some(commit) => Some(format!(
                "the plan is for commit {}, and this is {}",
                short_hash(commit),
                short_hash(self.commit)
            )),
            None => Some("the plan names no commit".into()),
        };
        let lack = match (action, narrowed_by) {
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
        other_commit.into_iter().chain(lack).map(|text: String| GapKind::Plan.gap(text)).collect()
    }

    fn audit_stage(
        &self,
        stage: &PlannedStage,
        runs: &mut [Run],
        gaps: &mut Vec<Gap>,
        (list, today): (&List, NaiveDate),
    ) -> StageVerdict {
        shard::require_whole_sets(runs);
        let mut lacks = indexmap::IndexSet::new();
        let (mut commits, mut is_outdated) = (indexmap::IndexSet::new(), false);
        lacks.extend(runs.is_empty().then(|| GapKind::MissingStage.gap("it has no run")));
        for run in runs.iter() {
            let Some(tested) = &run.stage else { continue };
            commits.insert(tested.commit.clone());
            if tested.content != self.content {
                is_outdated = true;
                lacks.insert(GapKind::ContentMismatch.gap(format!(
                    "its run, on commit {}, tested other content than this checkout has, \
                     so it cannot be reused",
                    short_hash(&tested.commit)
                )));
            }
            let hardware = run.suites.iter().filter_map(|suite| hardware_lack(stage, &suite.facts));
            lacks.extend(hardware.map(|text| GapKind::Hardware.gap(text)));
        }

        let policy = Policy { today, ..Policy::default() };
        let report = evaluate(runs, list, policy, HistoryInput::default());
        // Among other stages that ran tests, nothing else would tell.
        if !runs.is_empty() && !report.tests.iter().any(|test| test.result.outcome.ran()) {
            lacks.insert(GapKind::TooFewTests.gap("no test ran"));
        }
        let about = |gap: &Gap| gap.clone().prefixed(&format!("stage {}", stage.name));
        gaps.extend(lacks.iter().map(about));
        let (counts, verdict) = (report.counts, report.verdict());
        let verdict =
            if lacks.is_empty() { verdict } else { Verdict::of(verdict == Verdict::Failed, gaps) };
        for problem in runs.iter_mut().flat_map(|run| &mut run.problems) {
            *problem = about(problem);
        }
        let commits = Vec::from_iter(commits);
        StageVerdict { name: stage.name.clone(), verdict, counts, commits, is_outdated }
    }
}

fn hardware_lack(stage: &PlannedStage, facts: &Facts) -> Option<String> {
    let is_on = |wanted: &str| {
        let fits = |fact| {
            Condition::new(fact, &FactMatcher::Text(wanted.into()))
                .is_ok_and(|rule| rule.fits(facts))
        };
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
