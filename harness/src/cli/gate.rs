//! `plan` and `gate`.

use std::path::PathBuf;

use chrono::{DateTime, Utc};
use clap::Args;

use super::options::{ConfigArgs, Output};
use super::triage::TriageArgs;
use super::{Exit, bot};
use crate::commands::gate::{
    Audit, EventContext, Permission, Plan, Trigger, compare_tests, full_hash, group_by_stage,
};
use crate::config::StageTiming;
use crate::git::checkout::Checkout;
use crate::input;
use crate::output::console::warn;
use harness_triage::error::{At, Result};
use harness_triage::evaluate::Action;

value_enum!(StageTiming: PreMerge "pre-merge" ("Before a merge, and after it too"),
    PostMerge "post-merge" ("Only after a merge"));
value_enum!(Permission: None "none", Read "read", Triage "triage", Write "write",
    Maintain "maintain", Admin "admin");

#[derive(Args)]
pub struct PlanCommand {
    /// Plan the pre-merge or post-merge stages, without an event
    #[arg(long, value_enum, default_value_t, conflicts_with_all = ["comment", "event"])]
    when: StageTiming,
    /// Plan for this comment, such as "/bot run --post-merge", with no event
    #[arg(long, value_name = "TEXT", conflicts_with = "event")]
    comment: Option<String>,
    /// Write the plan as JSON too, for `gate --plan`
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
    /// The event's payload: $GITHUB_EVENT_PATH
    #[arg(long, value_name = "FILE", requires = "event_name", help_heading = "On GitHub")]
    event: Option<PathBuf>,
    /// $GITHUB_EVENT_NAME
    #[arg(long, value_name = "NAME", requires = "event", help_heading = "On GitHub")]
    event_name: Option<String>,
    /// For a comment: its pull request, as the API gives it
    #[arg(long, value_name = "FILE", requires = "event", help_heading = "On GitHub")]
    pull_request: Option<PathBuf>,
    /// For a comment or a label: the role of its author
    #[arg(long, value_name = "ROLE", help_heading = "On GitHub")]
    permission: Option<Permission>,
    /// A fork's commit that is already approved
    #[arg(long, value_name = "COMMIT", requires = "event", help_heading = "On GitHub")]
    approved: Option<String>,
    /// For a comment: when the head was pushed [default: its repository's latest push]
    #[arg(long, value_name = "TIME", requires = "event", help_heading = "On GitHub")]
    pushed: Option<DateTime<Utc>>,
    /// The tip of the pull request's target [default: the event's, which can be old]
    #[arg(long, value_name = "COMMIT", value_parser = full_hash, help_heading = "On GitHub")]
    base: Option<String>,
    /// Test this merge of the head and the base, in place of the head
    #[arg(long, value_name = "COMMIT", value_parser = full_hash, requires = "base")]
    #[arg(help_heading = "On GitHub")]
    merge: Option<String>,
    /// A file in which the head and the base conflict
    #[arg(long, value_name = "FILE", conflicts_with = "merge", help_heading = "On GitHub")]
    conflict: Vec<String>,
    /// For the merge queue: the reason with which the pull request was skipped
    #[arg(long, value_name = "REASON", requires = "skipped_by", help_heading = "On GitHub")]
    skipped: Option<String>,
    /// Who skipped it
    #[arg(long, value_name = "LOGIN", requires = "skipped", help_heading = "On GitHub")]
    skipped_by: Option<String>,
}

impl PlanCommand {
    pub fn execute(self) -> Result<Exit> {
        let config = self.config.load()?;
        let mut event = match self.event.as_deref().zip(self.event_name.as_deref()) {
            Some((path, name)) => EventContext::read(name, path, self.pull_request.as_deref())?,
            None => EventContext::local(self.comment, self.when),
        };
        let may_write = self.permission.map(|role| role >= Permission::Write);
        event.may_write = may_write.or(event.may_write);
        event.approved = self.approved;
        event.pushed = self.pushed.or(event.pushed);
        event.base = self.base.or(event.base);
        (event.merge, event.conflicts) = (self.merge, self.conflict);
        if let Some(reason) = self.skipped {
            if self.event_name.as_deref() != Some("merge_group") {
                bail!(Usage, "--skipped is only for a merge_group event");
            }
            (event.trigger, event.actor) = (Trigger::Skipped(reason), self.skipped_by);
        }
        event.commit = event.commit.or_else(|| Some(Checkout::of(config).ok()?.commit));
        let plan = Plan::make(config, &event, bot::parse)?;
        if let Some(path) = &self.out {
            std::fs::write(path, format!("{:#}\n", serde_json::json!(plan))).at(path)?;
        }
        self.output.show(&plan)?;
        Ok(if plan.action == Action::Refuse { Exit::Unusable } else { Exit::Passed })
    }
}

#[derive(Args)]
pub struct GateCommand {
    /// The stages' run directories, or directories and archives that contain them
    #[arg(value_name = "RUN")]
    paths: Vec<PathBuf>,
    /// What `plan --out` wrote [default: the pre-merge stages]
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// The stages' runs on the plan's base, to tell if the change runs fewer tests
    #[arg(long, value_name = "RUN", requires = "plan")]
    base_runs: Option<PathBuf>,
    #[command(flatten)]
    triage: TriageArgs,
}

impl GateCommand {
    pub fn execute(mut self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        // Judge as of today, and not of a reused run's date: an entry may have expired since.
        self.triage.as_of.as_of = Some(self.triage.as_of.day());
        let config = self.triage.config.load()?;
        let checkout = Checkout::of(config)?;
        let plan = match &self.plan {
            Some(path) => Plan::load(path)?,
            None => {
                let mut event = EventContext::local(None, StageTiming::PreMerge);
                event.commit = Some(checkout.commit.clone());
                Plan::make(config, &event, bot::parse)?
            }
        };
        if let (None, Some(base)) = (&self.triage.against, &plan.base) {
            self.triage.against = Some(checkout.fork_point(base)?);
        }
        let mut references = self.triage.references()?;
        // Without the base's runs a verdict can only be stricter, so an error is only a warning.
        let base_runs = self.base_runs.as_deref().and_then(|path| {
            let unusable = |error: &_| warn("the target's runs are unusable", error);
            input::load(path).inspect_err(unusable).ok()
        });
        let base_runs = base_runs.unwrap_or_default();
        references.base.iter_mut().for_each(|base| base.add_runs_of_revision(&base_runs));
        let mut runs = Vec::new();
        // An empty directory means that no job delivered, which is a gap and not an input error.
        let is_empty = |path: &PathBuf| path.read_dir().is_ok_and(|mut all| all.next().is_none());
        for path in self.paths.iter().filter(|path| plan.action != Action::Skip && !is_empty(path))
        {
            runs.extend(input::load(path)?);
        }
        group_by_stage(&plan, &mut runs);
        self.triage.as_of.apply_to(&mut runs);
        // The stages' nodes may have had no history, and a shard cannot be compared alone.
        self.triage.mark_skips(&mut runs);
        let base = self.triage.base_of(&runs, &references);
        let (list, policy) = (&references.list, &self.triage.policy(base.as_ref()));
        let mut gate = Audit { plan: &plan, checkout: &checkout, list, policy }.gate(&mut runs)?;
        gate.edits_config =
            self.triage.against.as_ref().is_some_and(|old| checkout.has_other_config_than(old));
        if let Some(base) = &plan.base {
            compare_tests(&mut gate, &runs, base_runs, base);
        }
        gate.suites_in_no_stage = config.suites_in_no_stage();
        self.triage.judge(runs, &references, Some(gate), Vec::new())
    }
}
