//! Runs test suites and gates merges on a list of known failures.
//!
//! `run` and `report` turn runners and their reports into the `model`. `triage` judges that
//! against a `known` list, with no clock, file or process, and `render` prints the judgement.
//! The command line is the stable interface.

mod cli;
mod config;
mod diff;
mod doctor;
mod edits;
mod error;
#[cfg(fuzzing)]
pub mod fuzz;
mod gate;
mod git;
mod gpu;
mod history;
mod html;
mod init;
mod known;
mod lock;
mod model;
mod past;
mod perf;
mod preload;
mod process;
mod record;
mod rename;
mod render;
mod repeats;
mod report;
mod run;
mod schemas;
mod secrets;
mod shard;
mod signature;
mod sync;
mod text;
mod timeouts;
mod triage;
mod update;

pub use cli::main;

/// Quick and seeded property tests.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
