//! The protocol and the grid of a call between GPUs with peer access, and the kernels' capacities.

use std::num::NonZeroU8;

use crate::collective::Pattern;
use crate::config::Limits;
use crate::types::Protocol;
use crate::{Config, Operation, Protocols, Thresholds};

/// A GPU has at most 32 hardware queues, and ranks that share a GPU need one each.
pub(crate) const MAX_P2P_RANKS: usize = 32;
pub(crate) const MAX_BLOCKS: usize = 256;
pub(crate) const MAX_THREADS: usize = 512;
/// The threads of a block that move LL or LL128 data. One more warp compares the ranks' calls.
pub(crate) const MAX_DATA_THREADS: usize = MAX_THREADS - 64;
/// The warps of one launch of sends and receives.
pub(crate) const MAX_WARPS: usize = 2048;
/// The chunks that can be in flight from one rank to another.
pub(crate) const SLOTS: usize = 128;
/// The 16-byte lines of LL or LL128 data in one chunk.
pub(crate) const CHUNK_LINES: usize = 128;
/// A longer staged collective goes in pieces. All of a rank's rings together hold as much again.
pub(crate) const STAGING_BYTES: usize = 32 << 20;
/// What a warp copies straight from a sender's buffer before another warp is worth having.
pub(crate) const DIRECT_BYTES_PER_WARP: usize = 4 << 10;
/// A rank with its own GPU is bound by the link, and should leave most multiprocessors to compute.
const BLOCKS_ALONE: usize = 48;
const MIN_THREADS: usize = 128;
const MIN_CHUNK_BYTES: usize = 2 << 10;
// Simple's first barrier takes four threads for each rank.
const _: () = assert!(MIN_THREADS >= 4 * MAX_P2P_RANKS);

/// How the ranks' kernels reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// All ranks share a context, so they can address each other's buffers.
    Direct,
    /// Through the library's own buffers, which can be mapped into any process and GPU.
    Staged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub path: Path,
    pub warp: usize,
    uses_stream_waits: bool,
    ranks: usize,
    max_blocks: usize,
    protocols: Protocols,
    collective_thresholds: Thresholds,
    message_thresholds: Thresholds,
}

/// The blocks that a rank may launch when `at_once` ranks run on its GPU at the same time.
///
/// Blocks wait for their peers, so all must be resident together. Two blocks fit on a
/// multiprocessor. A communicator takes one, which leaves room for a second communicator or the
/// next kernel.
pub(crate) fn block_budget(multiprocessors: usize, at_once: usize, is_alone: bool) -> usize {
    let share = (multiprocessors / at_once).clamp(1, MAX_BLOCKS);
    if is_alone { share.min(BLOCKS_ALONE) } else { share }
}

/// The bytes that `threads` move in one store each.
fn bytes_of(protocol: Protocol, threads: usize) -> usize {
    threads * [8, 15, 16][protocol as usize]
}

impl Planner {
    pub fn new(
        ranks: usize,
        max_blocks: usize,
        warp: usize,
        (path, uses_stream_waits): (Path, bool),
        protocols: Protocols,
        config: &Config,
    ) -> Self {
        let Config { collective_thresholds, message_thresholds, .. } = *config;
        Self {
            path,
            warp,
            uses_stream_waits,
            ranks,
            max_blocks,
            protocols,
            collective_thresholds,
            message_thresholds,
        }
    }

    /// With a call's own limit of blocks, if it has one.
    #[inline]
    pub fn limited_to(&self, blocks: Option<NonZeroU8>) -> Self {
        let max_blocks =
            blocks.map_or(self.max_blocks, |most| self.max_blocks.min(most.get().into()));
        Self { max_blocks, ..*self }
    }

    pub fn describe(&self) -> String {
        format!(
            "collectives {}; send and recv {}",
            self.limits(Operation::AllGather),
            self.limits(Operation::Send { peer: 0 })
        )
    }

    fn limits(&self, operation: Operation) -> Limits {
        if operation.peer().is_some() {
            // Between separate GPUs, Simple costs a fence across the link. That is not measured.
            let is_over_a_link = self.path == Path::Staged && !self.uses_stream_waits;
            let ll128 = if is_over_a_link { 128 << 10 } else { 0 };
            return self.message_thresholds.or(Limits { ll: 64 << 10, ll128 });
        }
        self.collective_thresholds.or(Limits {
            ll: (128 << 10) / self.ranks,
            ll128: self.bytes_per_epoch(Protocol::Ll128),
        })
    }

    #[inline]
    pub fn protocol(&self, operation: Operation, bytes: usize) -> Protocol {
        self.protocols.choose(operation, bytes, self.limits(operation))
    }

    /// The bytes of one block that the whole grid moves in one epoch of LL or LL128.
    pub fn bytes_per_epoch(&self, protocol: Protocol) -> usize {
        bytes_of(protocol, self.max_blocks * MAX_DATA_THREADS)
    }

    pub fn collective_grid(&self, protocol: Protocol, pattern: Pattern, bytes: usize) -> Grid {
        let items = bytes.div_ceil(bytes_of(protocol, 1));
        match (protocol, pattern.scatters, pattern.gathers) {
            (Protocol::Simple, false, false) => {
                self.grid_for(items.div_ceil(self.ranks), MAX_THREADS)
            }
            (Protocol::Simple, true, true) => self
                .grid_for(items.div_ceil(2).next_multiple_of(self.warp) * self.ranks, MAX_THREADS),
            (Protocol::Simple, ..) => self.grid_for(items, MAX_THREADS),
            _ => {
                let data_threads = self.grid_for(items, MAX_DATA_THREADS);
                Grid { threads: data_threads.threads + self.warp, ..data_threads }
            }
        }
    }

    /// A copy within a GPU waits for no peer, so its grid may exceed the block budget.
    pub fn copy_grid(&self, bytes: usize) -> Grid {
        Grid { blocks: bytes.div_ceil(32 * MAX_THREADS).clamp(1, MAX_BLOCKS), threads: MAX_THREADS }
    }

    /// The chunk size of a send or receive. `most` is the Simple data that a slot holds, which may
    /// be 0.
    pub fn chunk_bytes(&self, protocol: Protocol, bytes: usize, most: usize) -> usize {
        match protocol {
            Protocol::Simple => bytes
                .div_ceil(SLOTS)
                .next_multiple_of(MIN_CHUNK_BYTES)
                .max(MIN_CHUNK_BYTES)
                .min(most),
            _ => bytes_of(protocol, CHUNK_LINES),
        }
    }

    /// Scales the warps that each queue wants down to what the GPU has. Each queue keeps at least
    /// one.
    pub fn allot_warps(&self, wanted_warps: &mut [usize]) -> Grid {
        let warps_per_block = MAX_THREADS / self.warp;
        let spare =
            (self.max_blocks * warps_per_block).min(MAX_WARPS).saturating_sub(wanted_warps.len());
        let extra: usize = wanted_warps.iter().map(|wanted| wanted - 1).sum();
        if extra > spare {
            wanted_warps.iter_mut().for_each(|wanted| *wanted = 1 + (*wanted - 1) * spare / extra);
        }
        let warps: usize = wanted_warps.iter().sum();
        let per_block = warps
            .div_ceil(self.max_blocks)
            .clamp(MIN_THREADS / self.warp, warps_per_block)
            .min(warps);
        Grid { blocks: warps.div_ceil(per_block), threads: per_block * self.warp }
    }

    /// A thread for each item if the grid allows. More blocks come before larger ones, because
    /// one multiprocessor has only a small part of the memory bandwidth.
    fn grid_for(&self, items: usize, most_threads: usize) -> Grid {
        let threads = items
            .div_ceil(self.max_blocks)
            .clamp(MIN_THREADS, most_threads)
            .next_multiple_of(self.warp);
        Grid { blocks: items.div_ceil(threads).clamp(1, self.max_blocks), threads }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, ReduceOp};

    #[test]
    fn every_plan_fits_the_gpu_and_covers_its_message() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (ranks, warp) = (random.usize(1..=MAX_P2P_RANKS), 32 << random.usize(..2));
            let (multiprocessors, sharers) = (random.usize(32..320), random.usize(1..=ranks));
            let budget = block_budget(multiprocessors, sharers, sharers == 1);
            let config = Config::new(Backend::Cuda);
            let planner =
                Planner::new(ranks, budget, warp, (Path::Staged, false), config.protocols, &config);
            let (bytes, protocol) =
                (random.usize(..1 << 34) >> random.usize(..34), Protocol::ALL[random.usize(..3)]);
            let operation = [
                Operation::AllReduce { op: ReduceOp::Sum },
                Operation::AllGather,
                Operation::AllToAll,
            ][random.usize(..3)];

            let Grid { blocks, threads } =
                planner.collective_grid(protocol, operation.pattern(), bytes);
            assert!(
                blocks >= 1
                    && blocks * sharers <= multiprocessors
                    && threads <= MAX_THREADS
                    && threads % warp == 0
            );
            if protocol == Protocol::Simple {
                assert!(threads >= 4 * ranks);
            } else {
                assert!(threads - warp <= MAX_DATA_THREADS);
                assert!(
                    bytes_of(protocol, blocks * (threads - warp))
                        >= bytes.min(planner.bytes_per_epoch(protocol))
                );
            }

            let mut warps: Vec<_> = (0..random.usize(1..=2 * ranks))
                .map(|_| 1 + (bytes >> random.usize(..34)))
                .collect();
            let Grid { blocks, threads } = planner.allot_warps(&mut warps);
            let total: usize = warps.iter().sum();
            assert!(
                !warps.contains(&0)
                    && total <= MAX_WARPS
                    && total * warp <= blocks * threads
                    && threads <= MAX_THREADS
            );
            assert!(blocks <= budget || total == warps.len());
        }
    }
}
