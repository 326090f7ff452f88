//! `harness blame`: finds the commit that broke a test, or the tests that make it fail.

mod answer;
mod commits;
mod concurrent;
mod evidence;
mod journal;
mod last_good;
mod notes;
mod order;
mod order_trials;
mod revisions;
mod target;
mod tester;
mod virtualenv;
mod worktree;

use std::path::PathBuf;

pub use answer::{Answer, Blame, Suspect};
pub use commits::find_culprit;
pub use evidence::TrialOutcome;
pub use order::{OrderAnswer, OrderBlame, find_order};
pub use revisions::Searched;
pub use target::Target;

use crate::config::Config;
use crate::config::request::Selection;
use crate::store::history::History;
use harness_triage::evaluate::Expectations;
use harness_triage::text::counted;

pub struct Options {
    pub test: String,
    pub good: Option<String>,
    pub bad: Option<String>,
    pub source: Option<Option<String>>,
    pub libraries: Vec<PathBuf>,
    pub any_failure: bool,
    pub confidence: f64,
    pub resume: bool,
    pub restart: bool,
    pub order: bool,
    pub from: Option<PathBuf>,
    pub copy: Vec<PathBuf>,
    pub budget: usize,
}

impl Options {
    /// Why no further run may follow this many.
    fn over_budget(&self, runs: usize) -> Option<String> {
        (runs >= self.budget)
            .then(|| format!("the budget of {} is used up", counted(self.budget, "run")))
    }
}

/// What both searches work with.
pub struct Input<'a> {
    pub options: &'a Options,
    /// The options of `run` that the user gave.
    pub selection: Selection,
    pub config: &'a Config,
    pub expectations: &'a Expectations<'a>,
    pub history: Option<&'a History>,
    /// Gets a line of progress for each run.
    pub progress: &'a dyn Fn(&str),
}
