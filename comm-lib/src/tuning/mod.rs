//! Chooses the algorithm, protocol and grid for a call. Every size threshold is here, and
//! docs/comm-lib/reference/benchmarks.md has the measurements behind them.
//!
//! All ranks must choose alike, so a choice may depend only on what all of them know.

mod estimate;
pub(crate) mod gpu;
pub(crate) mod host;
pub(crate) mod pipeline;
pub(crate) mod two_level;

pub(crate) use estimate::RouteKind;
