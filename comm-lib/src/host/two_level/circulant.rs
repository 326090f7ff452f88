//! Reduce-scatter and all-gather along a rail, on a circulant graph. They work for any number of
//! groups `g`, take `log g` rounds, and move `(g - 1) / g` of the data. No algorithm moves less.
//!
//! The data has a block for each group. In a reduce-scatter, a rank holds partial results for the
//! blocks from its own onwards. In each round it keeps the first `1 / radix` of them, and sends each
//! other run to the rank that owns the run's first block. An all-gather has the same rounds
//! backwards.
//!
//! With no more groups than the radix there is one round, and each block is summed at once, in order. So
//! narrow floats are rounded only once on a rail.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Lane, Partial};
use crate::Result;
use crate::host::device::Buffer;
use crate::tuning::two_level::RADIX;

/// Where each group's block is in a buffer.
pub(super) struct Blocks<F> {
    pub count: usize,
    /// The index of this rank's block. If it is 0 on all ranks, each has its own order of blocks.
    pub own: usize,
    /// The offset of the block with an index, or of the end.
    pub boundary: F,
}

impl<F: Fn(usize) -> usize> Blocks<F> {
    pub fn own_range(&self) -> Range<usize> {
        (self.boundary)(self.own)..(self.boundary)(self.own + 1)
    }

    /// The bytes of a run of blocks, counted from this rank's. If the run wraps, they have two parts.
    fn ranges(&self, run: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first = (self.own + run.start) % self.count;
        let end = first + run.len();
        let parts = [first..end.min(self.count), 0..end.saturating_sub(self.count)];
        let parts = parts.into_iter().filter(|blocks| !blocks.is_empty());
        parts.map(|blocks| (self.boundary)(blocks.start)..(self.boundary)(blocks.end))
    }
}

/// A round of a reduce-scatter, in which a rank goes from `held` blocks to `kept`.
#[derive(Clone, Copy)]
struct Round {
    held: usize,
    kept: usize,
}

impl Round {
    fn all(count: usize, radix: usize) -> SmallVec<[Self; 16]> {
        let from = |held: usize| Self { held, kept: held.div_ceil(radix) };
        std::iter::successors(Some(from(count)), |last| (last.kept > 1).then(|| from(last.kept)))
            .collect()
    }

    /// The runs that are sent. Each goes to the rank as many groups ahead as its start.
    fn runs(self) -> impl Iterator<Item = Range<usize>> {
        (self.kept..self.held)
            .step_by(self.kept)
            .map(move |start| start..self.held.min(start + self.kept))
    }
}

/// Leaves the finished reduction of this rank's block in `targets`. If there is only one round,
/// that block of `partial` may be in `own` instead.
pub(super) async fn reduce_scatter<'a>(
    lane: &mut Lane<'a>,
    blocks: &Blocks<impl Fn(usize) -> usize>,
    mut partial: Partial<'a>,
    own: Option<Buffer<'a>>,
    targets: &[Buffer<'a>],
) -> Result<()> {
    let groups = lane.groups;
    for round in Round::all(blocks.count, RADIX) {
        let kept_bytes = blocks.ranges(0..round.kept).map(|range| range.len()).sum();
        let incoming = lane.incoming;
        for run in round.runs() {
            let to = groups.on_rail(groups.own + run.start);
            blocks.ranges(run).for_each(|range| lane.send(to, partial.data.slice(range)));
        }
        for (index, run) in round.runs().enumerate() {
            let (from, mut at) =
                (groups.on_rail(groups.own + blocks.count - run.start), index * kept_bytes);
            for range in blocks.ranges(0..run.len()) {
                lane.receive(from, incoming.slice(at..at + range.len()));
                at += range.len();
            }
        }
        lane.exchange().await?;

        // The last run may be shorter, and then the blocks after its end have one term less.
        let (peers, short) = round
            .runs()
            .enumerate()
            .last()
            .map_or((0, round.kept), |(index, run)| (index + 1, run.len()));
        let (scales, scale, mut at) =
            ([partial.scale; 2], lane.scale_for(partial.scale * (peers + 1)), 0);
        for (run, peers) in [(0..short, peers), (short..round.kept, peers.saturating_sub(1))] {
            for range in blocks.ranges(run) {
                let received = (0..peers)
                    .map(|index| incoming.block(index, kept_bytes).slice(at..at + range.len()));
                let own = own.unwrap_or(partial.data.slice(range.clone()));
                let mut sources: SmallVec<[_; RADIX]> = received.rev().chain([own]).collect();
                if round.held == blocks.count && round.kept == 1 {
                    // The only round then sums in the order of the groups.
                    sources.rotate_right(groups.own + 1);
                }
                at += range.len();
                match round.kept {
                    1 => lane.finish_reduction(&sources, scales, targets),
                    _ => lane.reduce(
                        &sources,
                        scales,
                        Partial { data: lane.work.slice(range), scale },
                    ),
                }
            }
        }
        partial = Partial { data: lane.work, scale };
    }
    Ok(())
}

/// `buffer` is in host memory, and holds this rank's block.
pub(super) async fn all_gather<'a>(
    lane: &mut Lane<'a>,
    blocks: &Blocks<impl Fn(usize) -> usize>,
    buffer: Buffer<'a>,
    radix: usize,
) -> Result<()> {
    let groups = lane.groups;
    for round in Round::all(blocks.count, radix).into_iter().rev() {
        for run in round.runs() {
            let to = groups.on_rail(groups.own + blocks.count - run.start);
            blocks.ranges(0..run.len()).for_each(|range| lane.send(to, buffer.slice(range)));
        }
        for run in round.runs() {
            let from = groups.on_rail(groups.own + run.start);
            blocks.ranges(run).for_each(|range| lane.receive(from, buffer.slice(range)));
        }
        lane.exchange().await?;
    }
    Ok(())
}
