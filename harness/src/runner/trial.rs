//! A run for `blame`. It is not remembered as the latest, and prints no progress.

use std::path::Path;

use super::plan::{RunPlan, SuitePlan};
use super::{Prepared, RunError};
use crate::store::record::{self, Event};
use harness_triage::error::Result;
use harness_triage::model::{Run, TestId, mask_id};

pub struct TrialRun {
    pub run: Run,
    /// The tests that a run of the whole scope would start, in the runner's order, each with its
    /// suite's label.
    pub listed: Vec<(String, TestId)>,
}

impl Prepared<'_> {
    /// `after_setup` is called before the first test starts.
    pub fn trial(mut self, dir: &Path, after_setup: impl FnOnce()) -> Result<TrialRun> {
        if let Some(trial) = self.request.exact_trial() {
            self.selected.variants.retain(|variant| trial.has_suite(&variant.label));
        }
        let unwrap = |(RunError::Refused(error) | RunError::Broken(error))| error;
        let mut context = self.context(dir, None).map_err(unwrap)?;
        let left_out = context.leave_out(&mut self.selected.variants);
        context
            .sink
            .open(record::Writer::create(dir)?, Event::Start(self.header(&context, left_out)));
        let plan = RunPlan::make(&context, &self.selected, &self.timings);
        let mut listed = Vec::new();
        for SuitePlan { session, listing, skips, .. } in &plan.suites {
            let started = listing.tests.iter().zip(skips).filter(|(test, skip)| {
                let is_single = test.covers.is_none() && !test.is_fixture;
                is_single && skip.is_none() && self.selected.is_in_scope(session.variant, test)
            });
            let label = &session.variant.label;
            listed.extend(started.map(|(test, _)| (label.clone(), mask_id(&test.id).into_owned())));
        }
        after_setup();
        Ok(TrialRun { run: self.execute(&context, plan, None).map_err(unwrap)?, listed })
    }
}
