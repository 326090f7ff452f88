//! The settings of a `perf` suite.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use harness_triage::error::{Error, Result};
use harness_triage::perf::{FEWEST_ROUNDS, MOST_ROUNDS};

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Perf {
    /// The library that the suite's `library` is compared with.
    pub baseline: Option<String>,
    /// The slowdown allowed at each benchmark point. The default is `5%`.
    #[schemars(with = "String")]
    pub tolerance: Tolerance,
    /// The maximum number of measurements of each library, from 6 to 60.
    #[serde(deserialize_with = "rounds")]
    pub rounds: usize,
    /// The benchmark starts a second time with these further arguments, for graph mode.
    /// For nccl-tests the default is `-G 10`.
    pub graph_args: Option<Vec<String>>,
    /// False if other runs of the suite measure other points, whose entries are then not stale.
    #[serde(rename = "whole")]
    pub is_whole: bool,
}

impl Default for Perf {
    fn default() -> Self {
        let tolerance = Tolerance(0.05);
        Self { baseline: None, tolerance, rounds: 40, graph_args: None, is_whole: true }
    }
}

fn rounds<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    parse_rounds(&usize::deserialize(input)?.to_string()).map_err(serde::de::Error::custom)
}

pub fn parse_rounds(text: &str) -> Result<usize> {
    let rounds = text.parse().ok().filter(|rounds| (FEWEST_ROUNDS..=MOST_ROUNDS).contains(rounds));
    rounds.ok_or_else(|| error!(Usage, "rounds must be from {FEWEST_ROUNDS} to {MOST_ROUNDS}"))
}

/// A fraction, which is written as a percentage.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Tolerance(pub f64);

impl std::str::FromStr for Tolerance {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok()) {
            Some(percent) if percent > 0.0 && percent.is_finite() => Ok(Self(percent / 100.0)),
            _ => Err(error!(Usage, "{text:?} is not a percentage above zero, such as 5%")),
        }
    }
}

impl TryFrom<String> for Tolerance {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
