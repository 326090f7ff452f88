//! Makes the runs of a search, each in a run directory of its own.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::Input;
use super::target::Target;
use super::worktree::Worktree;
use crate::config::Config;
use crate::config::request::{Order, Request, Selection, Trial};
use crate::runner::{self, Prepared, TrialRun};
use crate::supervisor::cancel;
use harness_triage::error::{At, Result};

/// Which tests a trial runs, and how.
#[derive(Clone, Copy)]
pub enum TrialPlan<'a> {
    /// The tests that the user's key names.
    Named,
    InOrder(&'a [Target]),
    Repeated(&'a Target, u32),
    /// The first test runs for as long as the others take, with this many repeats of each.
    SideBySide(&'a [Target], u32),
}

pub struct Tester<'a> {
    input: &'a Input<'a>,
    pub selection: Selection,
    /// Without one, the trials run in the user's checkout.
    pub worktree: Option<Worktree<'a>>,
    /// In place of the user's, for trials in the checkout.
    pub config: Option<Config>,
    /// Whether each trial gets an empty `TMPDIR`.
    pub isolates_temporary_files: bool,
    /// Where the trials' run directories go.
    dir: PathBuf,
    /// The selection whose set-up is in place.
    set_up_for: Option<String>,
    pub runs: usize,
}

impl<'a> Tester<'a> {
    pub fn new(input: &'a Input<'a>, selection: Selection, dir: &Path) -> Self {
        Self {
            input,
            selection,
            worktree: None,
            config: None,
            isolates_temporary_files: false,
            dir: dir.to_owned(),
            set_up_for: None,
            runs: 0,
        }
    }

    /// Call this when the files under test have changed.
    pub fn forget_setup(&mut self) {
        self.set_up_for = None;
    }

    pub fn run(&mut self, plan: TrialPlan) -> Result<TrialRun> {
        cancel::check()?;
        let tests = match plan {
            TrialPlan::Named => &[],
            TrialPlan::InOrder(tests) | TrialPlan::SideBySide(tests, _) => tests,
            TrialPlan::Repeated(test, _) => std::slice::from_ref(test),
        };
        let mut selection = self.selection.clone();
        selection.tests = vec![self.input.options.test.clone()];
        if !tests.is_empty() {
            let suites: IndexSet<_> = tests.iter().map(|test| test.suite.clone()).collect();
            (selection.suites, selection.variants) = (Vec::from_iter(suites), Vec::new());
        }
        let config = self.worktree.as_ref().and_then(Worktree::config).or(self.config.as_ref());
        let config = config.unwrap_or(self.input.config);
        let mut request = Request::new(config, selection, &[])?;
        let side_by_side = matches!(plan, TrialPlan::SideBySide(..));
        request.order = Order { shuffle: None, in_order: !side_by_side, side_by_side };
        request.is_quiet = true;
        if let TrialPlan::Repeated(_, count) | TrialPlan::SideBySide(_, count) = plan {
            request.retry_policy.repeat = Some(count);
        }
        let labels: std::collections::BTreeSet<_> = tests.iter().map(Target::label).collect();
        let setup = Some(serde_json::json!([labels, self.selection]).to_string());
        let mut variables = self.worktree.as_ref().map(Worktree::variables).unwrap_or_default();
        let temporary = self.isolates_temporary_files.then(tempfile::tempdir).transpose();
        let temporary = temporary.at(&std::env::temp_dir())?;
        variables.extend(temporary.iter().map(|dir| ("TMPDIR".into(), dir.path().into())));
        request.trial = Some(Trial {
            tests: tests.iter().map(|test| (test.label(), test.id.clone())).collect(),
            is_set_up: self.set_up_for.take() == setup,
            variables,
        });
        let is_free = |dir: &PathBuf| !dir.exists();
        let dir = (self.runs + 1..).map(|number| self.dir.join(number.to_string())).find(is_free);
        let prepared = Prepared::new(config, &request, self.input.expectations)?;
        let after_setup = || self.worktree.iter().for_each(Worktree::note_files);
        let trial = prepared.trial(&runner::new_dir(dir.as_deref(), &self.dir)?, after_setup)?;
        cancel::check()?;
        self.runs += 1;
        self.set_up_for = setup.filter(|_| trial.run.plan.is_some());
        Ok(trial)
    }
}
