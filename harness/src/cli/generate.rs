//! `schema` and `completions`. A test checks that `schemas/` is up to date.

use clap::{Command, CommandFactory, ValueEnum};
use schemars::schema_for;

#[derive(Clone, Copy, ValueEnum)]
pub enum Schema {
    /// The list of known failures
    KnownFailures,
    /// harness.toml
    Config,
    /// One line of a run directory's record
    Record,
    /// The JSON output of run, replay, merge, perf and gate
    Verdict,
    /// The JSON output of plan
    Plan,
    /// The JSON output of update
    Update,
    /// The JSON output of import
    Import,
    /// The JSON output of status
    Status,
    /// The JSON output of diff
    Diff,
    /// The JSON output of blame
    Blame,
    /// The JSON output of blame --order
    BlameOrder,
    /// The JSON output of history
    History,
    /// The JSON output of list
    List,
    /// The JSON output of timeouts
    Timeouts,
    /// The JSON output of doctor
    Doctor,
}

impl Schema {
    pub fn generate(self) -> serde_json::Value {
        match self {
            Self::KnownFailures => schema_for!(harness_triage::known::ListFile),
            Self::Config => schema_for!(crate::config::Config),
            Self::Record => schema_for!(crate::store::record::Event),
            Self::Plan => schema_for!(crate::commands::gate::Plan),
            Self::Update => schema_for!(crate::commands::update::Update),
            Self::Import => schema_for!(crate::commands::import::Import),
            Self::Status => schema_for!(crate::commands::status::Status),
            Self::Diff => schema_for!(crate::commands::diff::Diff),
            Self::Blame => schema_for!(crate::commands::blame::Blame),
            Self::BlameOrder => schema_for!(crate::commands::blame::OrderBlame),
            Self::History => schema_for!(crate::commands::history::TestHistories),
            Self::List => schema_for!(crate::runner::TestList),
            Self::Timeouts => schema_for!(crate::commands::timeouts::TimeoutAdvice),
            Self::Doctor => schema_for!(crate::commands::doctor::Diagnosis),
            Self::Verdict => schema_for!(harness_triage::evaluate::Findings),
        }
        .into()
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

impl Shell {
    /// Returns the script, and does not print it, since the generator panics on a write error.
    pub fn completions(self) -> Vec<u8> {
        let shell = match self {
            Self::Bash => clap_complete::Shell::Bash,
            Self::Zsh => clap_complete::Shell::Zsh,
            Self::Fish => clap_complete::Shell::Fish,
        };
        // The generator offers hidden commands too, and clap cannot remove one.
        let (all, name, mut script) = (super::Cli::command(), env!("CARGO_PKG_NAME"), Vec::new());
        let visible = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
        let mut offered =
            Command::new(name).version(env!("CARGO_PKG_VERSION")).subcommands(visible);
        clap_complete::generate(shell, &mut offered, name, &mut script);
        script
    }
}
