//! Runs test suites and gates merges on a list of known failures.
//!
//! `runner` and `input` produce the model of `harness_triage`, which gives the verdict. Each module
//! uses only those after it: `cli`, `output`, `commands`, `runner`, `hang`, `input`, `store`,
//! `git`, and then `config`, `preload` and `supervisor`. The command line is the stable interface.

#[macro_use(bail, error)]
extern crate harness_triage;

mod cli;
mod commands;
mod config;
mod files;
#[cfg(fuzzing)]
pub mod fuzz;
mod git;
mod hang;
mod input;
mod output;
mod preload;
mod runner;
mod secrets;
mod store;
mod supervisor;
mod sync;

pub use cli::main;

/// Quick and seeded property tests.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
