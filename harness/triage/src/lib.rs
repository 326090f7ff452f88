//! The harness's model of test results, and the verdict on them. It has no I/O and no clock, so a
//! replay cannot disagree with its run. Start at [`evaluate::evaluate`].

#[macro_use]
pub mod error;

pub mod duration;
pub mod evaluate;
pub mod history;
pub mod known;
pub mod model;
pub mod perf;
pub mod rename;
pub mod repeats;
pub mod secrets;
pub mod shard;
pub mod signature;
pub mod text;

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
