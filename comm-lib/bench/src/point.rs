//! One line of the benchmark's output.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Graph,
    Eager,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Point {
    /// Of this format.
    pub version: u32,
    pub operation: String,
    pub datatype: String,
    pub gpu: String,
    pub ranks: usize,
    pub bytes: usize,
    pub mode: Mode,
    /// The median of the samples.
    pub microseconds: f64,
    /// Microseconds for one call, on the slowest rank.
    pub samples: Vec<f64>,
    /// What a copy within the GPU moves, reads plus writes.
    pub copy_gb_per_second: f64,
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
