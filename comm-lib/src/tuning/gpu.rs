//! The protocol and the grid of a call on GPUs, and the kernels' capacities.

use std::num::NonZeroU8;

use smallvec::SmallVec;

use super::pipeline::{LAG, Slots};
use crate::collective::Pattern;
use crate::config::Limits;
use crate::types::Protocol;
use crate::{Config, Operation, Protocols, Thresholds};

/// A GPU has at most 32 hardware queues, and ranks that share a GPU need one each.
pub(crate) const MAX_P2P_RANKS: usize = 32;
pub(crate) const MAX_BLOCKS: usize = 256;
pub(crate) const MAX_THREADS: usize = 512;
/// The threads of a block of Simple, or of sends and receives, with [`Scope::System`]. With more,
/// those kernels would spill registers.
pub(crate) const PIPELINE_THREADS: usize = 384;
/// The threads of a block that move LL or LL128 data. One more warp compares the ranks' calls.
pub(crate) const MAX_DATA_THREADS: usize = MAX_THREADS - 64;
/// The warps of one launch of sends and receives.
pub(crate) const MAX_WARPS: usize = 2048;
/// The chunks that can be in flight from one rank to another.
pub(crate) const SLOTS: usize = 128;
/// The 16-byte lines of LL or LL128 data in one chunk.
pub(crate) const CHUNK_LINES: usize = 128;
/// The Simple data that all rings of a rank hold together.
const RINGS_BYTES: usize = 32 << 20;
/// From this size on, another launch costs a pipelined call under 4% of its time.
const AWAIT_PEERS_BYTES: usize = 32 << 20;
/// A direct copy is long if each thread moves this much.
const LONG_BYTES_PER_THREAD: usize = 1 << 10;
/// What a warp copies of a received message before another warp is worth having.
pub(crate) const RECEIVED_BYTES_PER_WARP: usize = 4 << 10;
/// A rank with its own GPU is bound by the link, and should leave the other multiprocessors to
/// compute. These are NCCL's numbers of blocks for a ring over NVSwitch and over PCIe 5.
const BLOCKS_OVER_DIRECT_LINKS: usize = 24;
const BLOCKS_OVER_PCI: usize = 4;
/// Such a rank also takes no more than a block for this much of a Simple call, like NCCL.
const BYTES_PER_BLOCK_ALONE: usize = 32 << 10;
/// The proxy's kernel waits for PCIe, which these blocks fill.
pub(crate) const PROXY_BLOCKS: usize = 16;
/// Up to this size, a copy is a warp's work, and one command takes several.
pub(crate) const PROXY_ROW_BYTES: usize = 4 << 10;
/// The piece of a send or a receive that passes through the host at a time.
pub(crate) const PROXY_MESSAGE_CHUNK_BYTES: usize = 256 << 10;
/// What a block of the proxy's kernel loads at once.
const PROXY_BYTES_PER_BLOCK: usize = 8 << 10;
const MIN_THREADS: usize = 128;
const MIN_CHUNK_BYTES: usize = 4 << 10;
// Simple's first barrier takes four threads for each rank.
const _: () = assert!(MIN_THREADS >= 4 * MAX_P2P_RANKS);

/// The scope of the kernels' memory ordering. They are compiled for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All ranks share a context, so they can address all of each other's buffers.
    Gpu,
    /// The ranks may be in any process and on any GPU of the node.
    System,
}

/// Where the ranks' kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// On one GPU, in one context, with [`Scope::Gpu`].
    OneContext,
    /// Some run on one GPU at the same time.
    SharedGpu,
    /// Some take turns on one GPU, so they wait on their streams and do not spin.
    TimeSliced,
    SeparateGpus,
}

impl Placement {
    pub fn scope(self) -> Scope {
        if self == Self::OneContext { Scope::Gpu } else { Scope::System }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

/// A number of warps for each queue of sends or receives.
pub(crate) type WarpCounts = SmallVec<[usize; 2 * MAX_P2P_RANKS]>;

#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub placement: Placement,
    pub warp: usize,
    ranks: usize,
    max_blocks: usize,
    slots: Option<Slots>,
    protocols: Protocols,
    collective_thresholds: Thresholds,
    message_thresholds: Thresholds,
}

/// The blocks that a rank may launch when `at_once` ranks run on its GPU at the same time.
///
/// Blocks wait for their peers, so all must be resident together. Two blocks fit on a
/// multiprocessor. A communicator takes one, which leaves room for a second communicator or the
/// next kernel.
pub(crate) fn block_budget(multiprocessors: usize, at_once: usize) -> usize {
    (multiprocessors / at_once).clamp(1, MAX_BLOCKS)
}

/// A further limit for a rank that has a GPU to itself, and peers.
pub(crate) fn blocks_to_fill_links(are_direct: bool) -> usize {
    if are_direct { BLOCKS_OVER_DIRECT_LINKS } else { BLOCKS_OVER_PCI }
}

/// The blocks of the proxy's kernel for a call whose larger buffer has `bytes`.
pub(crate) fn proxy_blocks(bytes: usize, limit: usize) -> usize {
    (bytes / PROXY_BYTES_PER_BLOCK).clamp(1, limit.min(PROXY_BLOCKS))
}

/// The part of a job of `bytes` that one command takes. A command costs a few microseconds.
pub(crate) fn proxy_command_bytes(bytes: usize) -> usize {
    (bytes / PROXY_BLOCKS)
        .clamp(PROXY_BYTES_PER_BLOCK, 128 << 10)
        .next_multiple_of(PROXY_BYTES_PER_BLOCK)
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
        placement: Placement,
        protocols: Protocols,
        config: &Config,
    ) -> Self {
        let Config { collective_thresholds, message_thresholds, .. } = *config;
        let slot_bytes = match placement {
            Placement::OneContext => None,
            // All ranks' slots then stay in the cache that they share.
            Placement::SharedGpu => Some(64 << 10),
            // Each launch costs a switch between processes, so it should move much.
            Placement::TimeSliced => {
                Some(((64 << 20) / (2 * LAG * max_blocks)).next_multiple_of(4096))
            }
            // A round then lasts several times as long as a fence and a signal over a link.
            Placement::SeparateGpus => Some(256 << 10),
        };
        Self {
            placement,
            warp,
            ranks,
            max_blocks,
            slots: slot_bytes.map(|bytes| Slots { ranks, bytes }),
            protocols,
            collective_thresholds,
            message_thresholds,
        }
    }

    /// `None` if no call needs the pipelined path.
    pub fn slots(&self) -> Option<Slots> {
        self.slots
    }

    /// The memory of all slots of a rank's pipeline.
    pub fn pipeline_bytes(&self) -> usize {
        self.slots.map_or(0, |slots| self.max_blocks * 2 * LAG * slots.bytes)
    }

    /// The Simple data that a slot for sends and receives holds.
    pub fn largest_chunk(&self) -> usize {
        let rings_bytes = if self.placement == Placement::OneContext { 0 } else { RINGS_BYTES };
        rings_bytes / self.ranks.next_power_of_two() / SLOTS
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
            let is_over_a_link =
                matches!(self.placement, Placement::SharedGpu | Placement::SeparateGpus);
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
        if protocol != Protocol::Simple {
            let data_threads = self.grid_for(items, MAX_DATA_THREADS);
            return Grid { threads: data_threads.threads + self.warp, ..data_threads };
        }
        let direct = self.grid_for(
            match (pattern.scatters, pattern.gathers) {
                (false, false) => items.div_ceil(self.ranks),
                (true, true) => items.div_ceil(2).next_multiple_of(self.warp) * self.ranks,
                _ => items,
            },
            MAX_THREADS,
        );
        // The ranks launch before they know the path, and the pipeline needs full blocks.
        let blocks = match self.placement {
            Placement::OneContext => return direct,
            Placement::SeparateGpus => (self.larger_buffer(pattern, bytes) / BYTES_PER_BLOCK_ALONE)
                .clamp(1, self.max_blocks),
            _ => direct.blocks,
        };
        Grid { blocks, threads: PIPELINE_THREADS }
    }

    fn larger_buffer(&self, pattern: Pattern, bytes: usize) -> usize {
        if pattern.scatters || pattern.gathers { bytes * self.ranks } else { bytes }
    }

    /// Whether a rank waits for its peers in one warp, before a pipelined call. Ranks that share a GPU
    /// together take all of it, and the early ones would keep other kernels off it while they wait.
    pub fn awaits_peers_first(&self, pattern: Pattern, bytes: usize) -> bool {
        self.placement == Placement::SharedGpu
            && self.larger_buffer(pattern, bytes) >= AWAIT_PEERS_BYTES
    }

    /// Whether the warps of a direct copy take tiles from a counter. Each then has several.
    pub fn deals_tiles(&self, pattern: Pattern, bytes: usize, grid: Grid) -> bool {
        let shares = if pattern.scatters || pattern.gathers { 1 } else { self.ranks };
        bytes >= LONG_BYTES_PER_THREAD * shares * grid.blocks * grid.threads
    }

    /// The chunk size of a send or receive, or 0 if a message of any size is one chunk.
    pub fn chunk_bytes(&self, protocol: Protocol, bytes: usize) -> usize {
        match protocol {
            Protocol::Simple => bytes
                .div_ceil(SLOTS)
                .next_multiple_of(MIN_CHUNK_BYTES)
                .max(MIN_CHUNK_BYTES)
                .min(self.largest_chunk()),
            _ => bytes_of(protocol, CHUNK_LINES),
        }
    }

    /// Gives each queue one warp, then up to as many as it `needs` to keep its ring full, and then up
    /// to as many as it `can_use`.
    pub fn allot_warps(&self, needs: &[usize], can_use: &[usize]) -> (WarpCounts, Grid) {
        let threads =
            if self.placement == Placement::OneContext { MAX_THREADS } else { PIPELINE_THREADS };
        let warps_per_block = threads / self.warp;
        let most = (self.max_blocks * warps_per_block).min(MAX_WARPS);
        let mut allotted = WarpCounts::from_elem(1, needs.len());
        for wanted in [needs, can_use] {
            let lacking = |(has, wants): (&usize, &usize)| wants.saturating_sub(*has);
            let total: usize = allotted.iter().zip(wanted).map(lacking).sum();
            let spare = most.saturating_sub(allotted.iter().sum()).min(total);
            for (has, wants) in allotted.iter_mut().zip(wanted) {
                *has += lacking((has, wants)) * spare / total.max(1);
            }
        }
        let warps: usize = allotted.iter().sum();
        let per_block = warps
            .div_ceil(self.max_blocks)
            .clamp(MIN_THREADS / self.warp, warps_per_block)
            .min(warps);
        (allotted, Grid { blocks: warps.div_ceil(per_block), threads: per_block * self.warp })
    }

    /// A thread for each item if the grid allows. More blocks come before larger ones, because
    /// one multiprocessor has only a small part of the memory bandwidth. Over a link that is enough.
    fn grid_for(&self, items: usize, most_threads: usize) -> Grid {
        let threads = items
            .div_ceil(if self.placement == Placement::SeparateGpus { 1 } else { self.max_blocks })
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
            let budget = block_budget(multiprocessors, sharers);
            let placement = [
                Placement::OneContext,
                Placement::SharedGpu,
                Placement::TimeSliced,
                Placement::SeparateGpus,
            ][random.usize(..4)];
            let config = Config::new(Backend::Cuda);
            let planner = Planner::new(ranks, budget, warp, placement, config.protocols, &config);
            let (bytes, protocol) =
                (random.usize(..1 << 34) >> random.usize(..34), Protocol::ALL[random.usize(..3)]);
            let operation = [
                Operation::AllReduce { op: ReduceOp::Sum },
                Operation::AllGather,
                Operation::AllToAll,
                Operation::Broadcast { root: ranks - 1 },
            ][random.usize(..4)];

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
                if let Some(slots) = planner.slots() {
                    let plan = slots.plan(operation.pattern(), bytes, blocks);
                    let places = if plan.owners > 0 { 2 * ranks } else { ranks };
                    let step = blocks * plan.owners.max(1) * plan.piece_bytes;
                    assert!(threads > warp && places * plan.piece_bytes <= slots.bytes);
                    assert_eq!(plan.steps, bytes.div_ceil(step).max(1));
                    assert!(blocks * 2 * LAG * slots.bytes <= planner.pipeline_bytes());
                }
            } else {
                assert!(threads - warp <= MAX_DATA_THREADS);
                assert!(
                    bytes_of(protocol, blocks * (threads - warp))
                        >= bytes.min(planner.bytes_per_epoch(protocol))
                );
            }

            let needs: Vec<_> = (0..random.usize(1..=2 * ranks))
                .map(|_| 1 + (bytes >> random.usize(..34)))
                .collect();
            let can_use = Vec::from_iter(needs.iter().map(|needs| needs << random.usize(..4)));
            let (warps, Grid { blocks, threads }) = planner.allot_warps(&needs, &can_use);
            assert!(warps.iter().zip(&can_use).all(|(has, can_use)| has <= can_use));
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
