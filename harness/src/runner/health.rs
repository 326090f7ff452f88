//! Keeps an unhealthy GPU from looking like a regression.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::Context;
use super::schedule::Schedule;
use crate::store::record::Event;
use crate::sync::Locked;
use harness_triage::error::Result;
use harness_triage::model::{GapKind, TestId};

/// A failed test, and its GPUs that have not been checked since the failure.
struct Suspect {
    suite: String,
    id: TestId,
    gpus: Vec<usize>,
}

pub struct Health<'a> {
    context: &'a Context<'a>,
    schedule: &'a Schedule,
    suspects: Mutex<Vec<Suspect>>,
}

impl<'a> Health<'a> {
    pub fn new(context: &'a Context<'a>, schedule: &'a Schedule) -> Self {
        Self { context, schedule, suspects: Mutex::default() }
    }

    pub fn suspect(&self, suite: &str, id: &TestId, gpus: &[usize]) {
        if !gpus.is_empty() {
            let suspect = Suspect { suite: suite.to_owned(), id: id.clone(), gpus: gpus.to_vec() };
            self.suspects.locked().push(suspect);
        }
    }

    /// Retires unhealthy GPUs and voids the failures on them. Returns whether all are healthy.
    pub fn check(&self, gpus: &[usize]) -> Result<bool> {
        let Context { node, sink, jobs, .. } = self.context;
        let (mut unhealthy, reasons): (Vec<_>, Vec<_>) =
            node.unhealthy_among(gpus)?.into_iter().unzip();
        if node.is_virtual() && !unhealthy.is_empty() {
            unhealthy = Vec::from_iter(0..node.schedulable_gpus(*jobs));
        }
        unhealthy.iter().for_each(|gpu| self.schedule.retire(*gpu));
        reasons.iter().for_each(|why| sink.transient_problem(None, GapKind::UnhealthyGpu.gap(why)));
        self.suspects.locked().retain_mut(|suspect| {
            if unhealthy.iter().any(|gpu| suspect.gpus.contains(gpu)) {
                let (suite, tests) = (suspect.suite.clone(), vec![suspect.id.clone()]);
                sink.write(Event::Void { suite, tests });
                return false;
            }
            suspect.gpus.retain(|gpu| !gpus.contains(gpu));
            !suspect.gpus.is_empty()
        });
        Ok(unhealthy.is_empty())
    }

    /// Runs after the last test, since a bad GPU can fail tests without crashing them.
    pub fn check_suspects(&self) -> Result<bool> {
        let gpus =
            BTreeSet::from_iter(self.suspects.locked().iter().flat_map(|test| test.gpus.clone()));
        self.check(&Vec::from_iter(gpus))
    }
}
