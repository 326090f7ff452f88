//! The harness's model of test results, and the verdict on them. It has no I/O and no clock, so a
//! replay cannot disagree with its run. Start at [`evaluate::evaluate`].

/// Declares regular expressions that are compiled on first use.
macro_rules! regexes {
    ($($(#[$about:meta])* $name:ident = $text:expr;)*) => {$(
        $(#[$about])*
        static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($text).expect("valid"));
    )*};
}

#[macro_use]
pub mod error;

pub mod blame;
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
