//! Runs test suites and gates merges on a list of known failures.
//!
//! `run` and `report` turn runners and their reports into the `model`. `triage` judges that
//! against a `known` list, with no clock, file or process, and `render` prints the judgement.
//! The command line is the stable interface.

mod cli;
mod config;
mod diff;
mod error;
#[cfg(fuzzing)]
pub mod fuzz;
mod history;
mod known;
mod model;
mod past;
mod record;
mod rename;
mod render;
mod repeats;
mod report;
mod run;
mod schemas;
mod signature;
mod text;
mod triage;
mod update;

pub use cli::main;
