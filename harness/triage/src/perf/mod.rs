//! Compares a benchmark's times on two libraries. `run` takes the measurements.

pub mod first_slow;
pub mod interval;
mod samples;

pub use first_slow::{FirstSlow, first_slow};
pub use interval::MOST_ROUNDS;
pub use samples::{FEWEST_ROUNDS, Samples, Times};
