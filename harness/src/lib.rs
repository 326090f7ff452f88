//! Runs test suites and gates merges on a list of known failures.
//!
//! `run` and `report` turn runners and their reports into the `model`. `triage` judges that
//! against a `known` list, with no clock, file or process, and `render` prints the judgement.
//! The command line is the stable interface.

mod cli;
mod config;
mod error;
mod known;
mod model;
mod record;
mod render;
mod report;
mod run;
mod schemas;
mod text;
mod triage;

pub use cli::main;
