//! Chooses the protocol and the grid for a message. Every rank must choose alike, so the inputs
//! are only what all of them know.

use super::layout::{DATA_LINES, MAX_BLOCKS, MAX_RANKS, MAX_THREADS, Path};

const WARP: usize = 32;
/// With a GPU to itself, a rank is bound by the link, and leaves the rest of the GPU to compute.
const BLOCKS_ALONE: usize = 48;
const FEWEST_THREADS: usize = 128;
/// LL's traffic grows with the square of the ranks. Measured on an H100, it beats the direct path
/// at every size that fits with 2 and 4 ranks, and at none with 8.
const MOST_RANKS_FOR_LL_OVER_DIRECT: usize = 4;
// Simple's first barrier takes four threads for each rank.
const _: () = assert!(FEWEST_THREADS >= 4 * MAX_RANKS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    LowLatency = 0,
    Simple = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub protocol: Protocol,
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Planner {
    ranks: usize,
    pub max_blocks: usize,
    low_latency_bytes: Option<usize>,
}

/// The blocks that a rank may launch when `sharers` ranks run on its GPU at once.
///
/// Blocks wait for their peers, so all must be resident together. Two fit on a multiprocessor and
/// a communicator takes one, which leaves room for a second communicator or the next kernel.
pub(super) fn block_budget(multiprocessors: usize, sharers: usize) -> usize {
    let share = (multiprocessors / sharers).clamp(1, MAX_BLOCKS);
    if sharers == 1 { share.min(BLOCKS_ALONE) } else { share }
}

impl Planner {
    pub fn new(ranks: usize, max_blocks: usize, path: Path, low_latency: bool) -> Self {
        let pays = path == Path::Staged || ranks <= MOST_RANKS_FOR_LL_OVER_DIRECT;
        let low_latency_bytes = (low_latency && pays).then_some(max_blocks * DATA_LINES * 8);
        Self { ranks, max_blocks, low_latency_bytes }
    }

    pub fn all_reduce(&self, bytes: usize) -> Plan {
        if self.low_latency_bytes.is_some_and(|limit| bytes <= limit) {
            let (blocks, movers) = self.spread(bytes.div_ceil(8), DATA_LINES);
            return Plan { protocol: Protocol::LowLatency, blocks, threads: movers + MAX_RANKS };
        }
        let (blocks, threads) = self.spread(bytes.div_ceil(16 * self.ranks), MAX_THREADS);
        Plan { protocol: Protocol::Simple, blocks, threads }
    }

    /// A thread for each item if the grid allows. More blocks come before larger ones, because
    /// one multiprocessor has only a small part of the memory bandwidth.
    fn spread(&self, items: usize, most_threads: usize) -> (usize, usize) {
        let threads = items.div_ceil(self.max_blocks).clamp(FEWEST_THREADS, most_threads);
        let threads = threads.next_multiple_of(WARP);
        (items.div_ceil(threads).clamp(1, self.max_blocks), threads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plan_fits_the_gpu_and_covers_its_message() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let ranks = random.usize(1..=MAX_RANKS);
            let (multiprocessors, sharers) = (random.usize(32..200), random.usize(1..=ranks));
            let planner = Planner::new(
                ranks,
                block_budget(multiprocessors, sharers),
                Path::Staged,
                random.bool(),
            );
            let bytes = random.usize(..1 << 34) >> random.usize(..34);
            let Plan { protocol, blocks, threads } = planner.all_reduce(bytes);
            assert!(blocks >= 1 && blocks * sharers <= multiprocessors && threads <= MAX_THREADS);
            match protocol {
                Protocol::Simple => assert!(threads >= 4 * ranks),
                Protocol::LowLatency => {
                    let movers = threads - MAX_RANKS;
                    assert!(movers <= DATA_LINES && blocks * movers * 8 >= bytes);
                }
            }
        }
    }
}
