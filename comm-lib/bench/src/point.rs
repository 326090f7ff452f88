//! The lines of JSON that a measuring process prints.

use serde::{Deserialize, Serialize};

use crate::operation::Operation;
use crate::setup::{BufferKind, Datatype, Setup};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Graph,
    Eager,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Point {
    /// The version of this format.
    pub version: u32,
    pub operation: Operation,
    pub datatype: Datatype,
    #[serde(default)]
    pub buffers: BufferKind,
    pub gpu: String,
    pub ranks: usize,
    /// Whether the ranks were processes rather than threads.
    pub processes: bool,
    /// The size of a rank's larger buffer.
    pub bytes: usize,
    pub mode: Mode,
    /// The median of the samples.
    pub microseconds: f64,
    /// Microseconds for one call, on the slowest rank.
    pub samples: Vec<f64>,
    /// The number of calls in each sample.
    pub calls: usize,
    /// The least that a call must read and write, over all ranks.
    pub traffic_bytes: usize,
    /// The bandwidth of a copy within the GPU, reads plus writes.
    pub copy_gb_per_second: f64,
}

impl Point {
    pub fn setup(&self) -> Setup {
        Setup { processes: self.processes, buffers: self.buffers, datatype: self.datatype }
    }
}

/// The time from asking for an id until every rank had its communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InitTime {
    pub ranks: usize,
    pub init_milliseconds: f64,
}

/// A matrix product beside an all-reduce of `bytes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProductTimes {
    pub gpu: String,
    pub ranks: usize,
    pub bytes: usize,
    pub product_samples: Vec<ProductSample>,
}

/// Microseconds from the common start.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProductSample {
    /// Until the product ends, with no all-reduce.
    pub alone: f64,
    /// Until the product ends, beside the all-reduce.
    pub beside: f64,
    /// Until the product and every rank's all-reduce have ended.
    pub both: f64,
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
