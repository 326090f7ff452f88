//! Chooses the protocol and the grid for a call. Every rank must choose alike, so the inputs are
//! only what all of them know.

use std::num::NonZeroU8;

use super::collectives::Pattern;
use crate::config::choices::{Limits, Protocol, Protocols, Thresholds};
use crate::gpu::driver::Grid;
use crate::gpu::layout::{
    CHUNK_LINES, MAX_BLOCKS, MAX_MOVERS, MAX_RANKS, MAX_THREADS, MAX_WORKERS, Path, SLOTS,
};
use crate::{Config, Operation};

/// With a GPU to itself, a rank is bound by the link, and leaves the rest of the GPU to compute.
const BLOCKS_ALONE: usize = 48;
const FEWEST_THREADS: usize = 128;
const SHORTEST_CHUNK: usize = 2 << 10;
// Simple's first barrier takes four threads for each rank.
const _: () = assert!(FEWEST_THREADS >= 4 * MAX_RANKS);

#[derive(Clone, Copy)]
pub(super) struct Planner {
    pub path: Path,
    pub warp: usize,
    is_gated: bool,
    ranks: usize,
    max_blocks: usize,
    protocols: Protocols,
    collective_thresholds: Thresholds,
    message_thresholds: Thresholds,
}

/// The blocks that a rank may launch when `at_once` ranks run on its GPU at the same time.
///
/// Blocks wait for their peers, so all must be resident together. Two fit on a multiprocessor and
/// a communicator takes one, which leaves room for a second communicator or the next kernel.
pub(super) fn block_budget(multiprocessors: usize, at_once: usize, is_alone: bool) -> usize {
    let share = (multiprocessors / at_once).clamp(1, MAX_BLOCKS);
    if is_alone { share.min(BLOCKS_ALONE) } else { share }
}

/// The data that `threads` move at once.
fn bytes_of(protocol: Protocol, threads: usize) -> usize {
    threads * [8, 15, 16][protocol as usize]
}

impl Planner {
    pub fn new(
        ranks: usize,
        max_blocks: usize,
        warp: usize,
        (path, is_gated): (Path, bool),
        protocols: Protocols,
        config: &Config,
    ) -> Self {
        let Config { collective_thresholds, message_thresholds, .. } = *config;
        Self {
            path,
            warp,
            is_gated,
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

    /// docs/comm-lib/reference/benchmarks.md has the measurements.
    fn limits(&self, operation: Operation) -> Limits {
        if operation.peer().is_some() {
            // Between separate GPUs, Simple costs a fence across the link. That is not measured.
            let is_over_a_link = self.path == Path::Staged && !self.is_gated;
            let ll128 = if is_over_a_link { 128 << 10 } else { 0 };
            return self.message_thresholds.or(Limits { ll: 64 << 10, ll128 });
        }
        self.collective_thresholds.or(Limits {
            ll: (128 << 10) / self.ranks,
            ll128: self.bytes_in_a_turn(Protocol::Ll128),
        })
    }

    #[inline]
    pub fn protocol(&self, operation: Operation, bytes: usize) -> Protocol {
        self.protocols.choose(operation, bytes, self.limits(operation))
    }

    /// The most of a block that the whole grid moves in one turn of LL or LL128.
    pub fn bytes_in_a_turn(&self, protocol: Protocol) -> usize {
        bytes_of(protocol, self.max_blocks * MAX_MOVERS)
    }

    pub fn collective_grid(&self, protocol: Protocol, pattern: Pattern, bytes: usize) -> Grid {
        let items = bytes.div_ceil(bytes_of(protocol, 1));
        match (protocol, pattern.deals, pattern.collects) {
            (Protocol::Simple, false, false) => {
                self.spread(items.div_ceil(self.ranks), MAX_THREADS)
            }
            (Protocol::Simple, true, true) => {
                self.spread(items.div_ceil(2).next_multiple_of(self.warp) * self.ranks, MAX_THREADS)
            }
            (Protocol::Simple, ..) => self.spread(items, MAX_THREADS),
            _ => {
                let movers = self.spread(items, MAX_MOVERS);
                Grid { threads: movers.threads + self.warp, ..movers }
            }
        }
    }

    /// A copy within a GPU waits for nobody, so it may have more than the budget.
    pub fn copy_grid(&self, bytes: usize) -> Grid {
        Grid { blocks: bytes.div_ceil(32 * MAX_THREADS).clamp(1, MAX_BLOCKS), threads: MAX_THREADS }
    }

    /// How a message is cut. `most` is the Simple data that a slot holds, which may be none.
    pub fn chunk_bytes(&self, protocol: Protocol, bytes: usize, most: usize) -> usize {
        match protocol {
            Protocol::Simple => {
                bytes.div_ceil(SLOTS).next_multiple_of(SHORTEST_CHUNK).max(SHORTEST_CHUNK).min(most)
            }
            _ => bytes_of(protocol, CHUNK_LINES),
        }
    }

    /// Cuts the lanes' wishes for warps down to what the GPU has. Each keeps at least one.
    pub fn share_warps(&self, wishes: &mut [usize]) -> Grid {
        let warps_per_block = MAX_THREADS / self.warp;
        let spare =
            (self.max_blocks * warps_per_block).min(MAX_WORKERS).saturating_sub(wishes.len());
        let wanted: usize = wishes.iter().map(|wish| wish - 1).sum();
        if wanted > spare {
            wishes.iter_mut().for_each(|wish| *wish = 1 + (*wish - 1) * spare / wanted);
        }
        let warps: usize = wishes.iter().sum();
        let per_block = warps
            .div_ceil(self.max_blocks)
            .clamp(FEWEST_THREADS / self.warp, warps_per_block)
            .min(warps);
        Grid { blocks: warps.div_ceil(per_block), threads: per_block * self.warp }
    }

    /// A thread for each item if the grid allows. More blocks come before larger ones, because
    /// one multiprocessor has only a small part of the memory bandwidth.
    fn spread(&self, items: usize, most_threads: usize) -> Grid {
        let threads = items
            .div_ceil(self.max_blocks)
            .clamp(FEWEST_THREADS, most_threads)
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
            let (ranks, warp) = (random.usize(1..=MAX_RANKS), 32 << random.usize(..2));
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
                planner.collective_grid(protocol, Pattern::of(operation), bytes);
            assert!(
                blocks >= 1
                    && blocks * sharers <= multiprocessors
                    && threads <= MAX_THREADS
                    && threads % warp == 0
            );
            if protocol == Protocol::Simple {
                assert!(threads >= 4 * ranks);
            } else {
                assert!(threads - warp <= MAX_MOVERS);
                assert!(
                    bytes_of(protocol, blocks * (threads - warp))
                        >= bytes.min(planner.bytes_in_a_turn(protocol))
                );
            }

            let mut warps: Vec<_> = (0..random.usize(1..=2 * ranks))
                .map(|_| 1 + (bytes >> random.usize(..34)))
                .collect();
            let Grid { blocks, threads } = planner.share_warps(&mut warps);
            let total: usize = warps.iter().sum();
            assert!(
                !warps.contains(&0)
                    && total <= MAX_WORKERS
                    && total * warp <= blocks * threads
                    && threads <= MAX_THREADS
            );
            assert!(blocks <= budget || total == warps.len());
        }
    }
}
