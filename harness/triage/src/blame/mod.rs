//! The searches of `harness blame`. They choose runs and weigh the results, and run nothing.

mod culprit;
mod polluters;
#[cfg(test)]
mod simulation;

pub use culprit::{DEFAULT_BUDGET, Posterior, Sample, Step, Suspects, next_step};
pub use polluters::find_polluters;
