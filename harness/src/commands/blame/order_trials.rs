//! The runs of `blame --order`. None of them sees the files that an earlier one left in a worktree.

use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

use super::Input;
use super::evidence::{ErrorSet, Followed, Matching, Observation, TrialOutcome};
use super::target::Target;
use super::tester::{Tester, TrialPlan};
use super::worktree::Worktree;
use crate::config::Config;
use crate::files::display_path;
use harness_triage::error::Result;
use harness_triage::model::{Detail, Tries};
use harness_triage::text::{counted, shell_command};

const BUSY_THREADS: usize = 2;

#[derive(Serialize, JsonSchema)]
pub struct OrderTrial {
    /// How many tests ran before the test, or beside it.
    pub other_tests: usize,
    pub side_by_side: bool,
    pub in_worktree: bool,
    pub outcome: TrialOutcome,
    /// A failure's signature, or why the test has no result.
    pub detail: Option<String>,
    /// The run directory.
    pub run: String,
}

pub struct Trials<'a> {
    input: &'a Input<'a>,
    pub tester: Tester<'a>,
    /// What the worktree has checked out.
    commit: String,
    pub target: Target,
    /// The failure in the earlier run.
    pub recorded: Option<ErrorSet>,
    /// The first failure with other tests. Later trials must have the same type of error.
    pub followed: Option<ErrorSet>,
    /// The tests of the target's suite, in the runner's order.
    pub listed: IndexSet<Target>,
    /// How long each test took when it last ran.
    pub seconds: HashMap<Target, f64>,
    /// The target's tries in the last trial.
    pub tries: Tries,
    /// Whether repeats have shown that it fails at times with no other test.
    pub is_flaky: bool,
    pub all: Vec<OrderTrial>,
    pub notes: Vec<String>,
}

impl<'a> Trials<'a> {
    pub fn new(input: &'a Input<'a>, tester: Tester<'a>, target: Target) -> Self {
        let (commit, recorded, followed, listed, seconds, tries, all, notes) = Default::default();
        Self {
            input,
            tester,
            commit,
            target,
            recorded,
            followed,
            listed,
            seconds,
            tries,
            is_flaky: false,
            all,
            notes,
        }
    }

    /// Later trials run in this worktree on this commit, or else in the checkout.
    pub fn move_to(&mut self, place: Option<(Worktree<'a>, String)>) {
        self.say(if place.is_some() {
            "testing in a clean worktree"
        } else {
            "testing in this checkout"
        });
        let (worktree, commit) = place.unzip();
        (self.tester.worktree, self.commit) = (worktree, commit.unwrap_or_default());
        self.tester.forget_setup();
        self.followed = None;
        self.notes.clear();
    }

    pub fn say(&self, text: &str) {
        (self.input.progress)(text);
    }

    pub fn alone(&mut self) -> Result<TrialOutcome> {
        let target = [self.target.clone()];
        self.run(TrialPlan::InOrder(&target), 0)
    }

    /// Keeps the CPU as busy as another test might, which is enough to fail a test with a race.
    pub fn fails_when_repeated(&mut self, count: u32) -> Result<bool> {
        let (target, is_busy) = (self.target.clone(), AtomicBool::new(true));
        let spin = || {
            while is_busy.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
        };
        let outcome = std::thread::scope(|scope| {
            (0..BUSY_THREADS).for_each(|_| drop(scope.spawn(spin)));
            let outcome = self.run(TrialPlan::Repeated(&target, count), 0);
            is_busy.store(false, Ordering::Relaxed);
            outcome
        });
        let has_failed = outcome? == TrialOutcome::Failed;
        if has_failed {
            // Some tests cannot run twice in one process, and then only the first try passes.
            self.is_flaky = self.tries.passes > 1;
            let cause = if self.is_flaky {
                "It is flaky, or depends on timing"
            } else {
                "It may pollute itself"
            };
            self.notes.push(format!("Alone on a busy CPU, {}. {cause}.", self.tries.rate()));
        }
        Ok(has_failed)
    }

    pub fn fails_after(&mut self, earlier: &[Target]) -> Result<bool> {
        let tests = [earlier, std::slice::from_ref(&self.target)].concat();
        Ok(self.run(TrialPlan::InOrder(&tests), earlier.len())? == TrialOutcome::Failed)
    }

    pub fn fails_beside(&mut self, others: &[Target], repeats: u32) -> Result<bool> {
        let tests = [std::slice::from_ref(&self.target), others].concat();
        Ok(self.run(TrialPlan::SideBySide(&tests, repeats), others.len())? == TrialOutcome::Failed)
    }

    fn run(&mut self, plan: TrialPlan, other_tests: usize) -> Result<TrialOutcome> {
        if let Some(why) = self.input.options.over_budget(self.tester.runs) {
            bail!(Cancelled, "{why}");
        }
        if let Some(worktree) = &mut self.tester.worktree {
            worktree.check_out(&self.commit, |_| false)?;
            worktree.apply_edits()?;
        }
        let trial = self.tester.run(plan)?;
        let listed = trial.listed.into_iter().filter(|(label, _)| *label == self.target.label());
        self.listed = listed.map(|(_, id)| Target { id, ..self.target.clone() }).collect();
        for suite in &trial.run.suites {
            // A repeated test's result has its slowest try.
            let mean = |id: &_| {
                let Detail { started, ended, tries, .. } = suite.details.get(id)?;
                Some(((*ended)? - (*started)?) as f64 / 1e3 / f64::from((*tries)?.count()))
            };
            let times = suite.results.iter().map(|(id, result)| {
                (
                    Target::new(suite, id),
                    mean(id).map_or(result.seconds, |mean| mean.min(result.seconds)),
                )
            });
            self.seconds.extend(times);
        }
        let tries =
            self.target.suite_in(&trial.run).and_then(|suite| suite.tries_of(&self.target.id));
        self.tries = tries.unwrap_or_default();

        let seen = Observation::of(&self.target, &trial.run);
        // Another failure alone in the worktree comes from what the worktree lacks.
        let errors = match plan {
            TrialPlan::InOrder([_]) => {
                self.recorded.as_ref().filter(|_| self.tester.worktree.is_some())
            }
            _ => self.followed.as_ref(),
        };
        let outcome = Followed { errors, matching: Matching::FirstWord }.judge(&seen);
        if other_tests > 0 && self.followed.is_none() {
            self.followed = seen.errors().cloned();
        }
        let (side_by_side, in_worktree) =
            (matches!(plan, TrialPlan::SideBySide(..)), self.tester.worktree.is_some());
        let (detail, run) = (seen.detail(), trial.run.source);
        let trial = OrderTrial { other_tests, side_by_side, in_worktree, outcome, detail, run };
        self.say(&format!("  run {}, {}: {}", self.all.len() + 1, trial.setting(), seen.summary()));
        self.all.push(trial);
        Ok(outcome)
    }

    /// A command that runs `tests` with these options, and with those of the trials.
    pub fn command(&self, options: &[&str], tests: &[Target]) -> Option<String> {
        let (file, selection) = (&self.input.config.file, &self.tester.selection);
        let mut own = selection.run_options();
        own.config = (Config::default_path() != Some(file)).then(|| display_path(file));
        own.scope = selection.scope.clone();
        let suites = tests.iter().map(|test| ["--suite".into(), test.suite.clone()]);
        let variants =
            tests.iter().filter_map(|test| Some(["--variant".into(), test.variant.clone()?]));
        let names = tests.iter().map(|test| ["--test".into(), test.id.to_string()]);
        let mut words = [vec!["harness".into(), "run".into()], own.to_words()].concat();
        words.extend(options.iter().map(|word| word.to_string()));
        words.extend(
            IndexSet::<_>::from_iter(suites.chain(variants).chain(names)).into_iter().flatten(),
        );
        shell_command(&words)
    }
}

impl OrderTrial {
    /// Like `after 3 tests`.
    pub fn setting(&self) -> String {
        match (self.other_tests, self.side_by_side) {
            (0, _) => "alone".into(),
            (count, false) => format!("after {}", counted(count, "test")),
            (count, true) => format!("beside {}", counted(count, "test")),
        }
    }
}
