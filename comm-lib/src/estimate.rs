//! What a call should cost, to an order of magnitude. docs/comm-lib/reference/benchmarks.md has the measurements that
//! these numbers are rounded from. Those for separate GPUs and for the relay are guesses.

use std::time::Duration;

use crate::{Call, Communicator, Result};

/// How a rank's data reaches its peers.
#[derive(Clone, Copy)]
pub(crate) enum Medium {
    HostMemory,
    Network,
    ThreadsOnOneGpu,
    ProcessesOnOneGpu,
    SeparateGpus,
    Relay,
}

impl Communicator {
    /// Roughly how long `call` takes once all ranks have made it. Nothing runs.
    pub fn estimate(&self, call: &Call) -> Result<Duration> {
        let medium = match self.admit(call)? {
            Some(engine) => engine.medium(),
            None if self.team.spans_machines() => Medium::Network,
            None => Medium::HostMemory,
        };
        let share = 1.0 / self.size() as f64;
        let (microseconds, gigabytes_a_second) = match medium {
            Medium::HostMemory => (0.5, 10.0),
            Medium::Network => (30.0, 2.0),
            Medium::ThreadsOnOneGpu => (3.0, 2700.0 * share),
            Medium::ProcessesOnOneGpu => (250.0, 300.0 * share),
            Medium::SeparateGpus => (5.0, 100.0),
            Medium::Relay => (100.0, 2.0),
        };
        let (blocks_in, blocks_out) = call.operation.blocks(self.rank(), self.size());
        let moved = (blocks_in + blocks_out) as f64 * call.bytes() as f64;
        Ok(Duration::from_secs_f64(microseconds / 1e6 + moved / (gigabytes_a_second * 1e9)))
    }
}
