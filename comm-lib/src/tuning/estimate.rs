//! The time of a call, to an order of magnitude. The numbers are rounded from the benchmarks. Those
//! for separate GPUs are guesses.

use std::time::Duration;

use crate::Call;

/// How a rank's data reaches its peers.
#[derive(Clone, Copy)]
pub(crate) enum RouteKind {
    HostMemory,
    Network,
    ThreadsOnOneGpu,
    ProcessesOnOneGpu,
    SeparateGpus,
    Proxy,
}

impl RouteKind {
    pub fn estimate(self, call: &Call, rank: usize, size: usize) -> Duration {
        let share = 1.0 / size as f64;
        let (microseconds, gigabytes_a_second) = match self {
            RouteKind::HostMemory => (0.5, 10.0),
            RouteKind::Network => (30.0, 2.0),
            RouteKind::ThreadsOnOneGpu => (3.0, 2700.0 * share),
            RouteKind::ProcessesOnOneGpu => (250.0, 300.0 * share),
            RouteKind::SeparateGpus => (5.0, 100.0),
            RouteKind::Proxy => (40.0, 5.0),
        };
        let (blocks_in, blocks_out) = call.operation.blocks(rank, size);
        let moved = (blocks_in + blocks_out) as f64 * call.bytes() as f64;
        Duration::from_secs_f64(microseconds / 1e6 + moved / (gigabytes_a_second * 1e9))
    }
}
