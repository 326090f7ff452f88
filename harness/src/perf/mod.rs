//! Compares a benchmark's times on two libraries. `run` takes the measurements.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a benchmark times.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    /// What sizes have in common, like `all_reduce.float32.2_ranks`.
    pub series: String,
    pub mode: Mode,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Eager,
    Graph,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// Not slower than the tolerance allows.
    Within,
    Slower,
    /// The interval is too wide to tell.
    Noisy,
}

/// One point on both libraries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    #[serde(flatten)]
    pub point: Point,
    /// The median, in microseconds.
    pub baseline: f64,
    /// The median, in microseconds.
    pub candidate: f64,
    /// The candidate's time over the baseline's.
    pub ratio: f64,
    /// The ratio's confidence interval.
    pub low: f64,
    pub high: f64,
    /// The greatest ratio that passes.
    pub limit: f64,
    /// How often each library was measured.
    pub rounds: usize,
    pub finding: Finding,
}
