//! `--format` and the exit codes.

use crate::output::console::{print, say};
use crate::output::{self, Format, Render};
use harness_triage::error::{Error, Result};
use harness_triage::evaluate::Verdict;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Passed = 0,
    Failed = 1,
    Unusable = 2,
    Incomplete = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Passed,
            Verdict::Failed => Self::Failed,
            Verdict::Incomplete => Self::Incomplete,
        }
    }
}

value_enum!(Format: Text "text", Json "json", Markdown "markdown");

#[derive(clap::Args)]
pub struct Output {
    /// The form of the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Output {
    pub fn show(&self, result: &impl Render) -> Result<()> {
        print(|out| output::print(out, result, self.format))
    }
}

pub fn complain(error: &Error, exit: Exit) -> Exit {
    say(&format!("error: {error}"));
    exit
}
