//! One piece of an all-reduce, a reduce or a reduce-scatter.
//!
//! A group first reduces its members' inputs, and each member on a rail gets the result for its
//! share. So each byte of the result leaves a node once. One rank computes each element of the
//! final result, so all ranks get the same bits.

use std::ops::Range;

use smallvec::SmallVec;

use super::circulant::{self, Blocks};
use super::shares::{Share, around, collect_shares};
use super::{Lane, Partial, tree};
use crate::Result;
use crate::host::device::Buffer;
use crate::tuning::two_level::RADIX;

/// Reduces a range of the outboxes of the last step into `data`. `own` stands in for this rank's.
fn reduce_outboxes<'a>(
    lane: &mut Lane<'a>,
    range: Range<usize>,
    own: Option<Buffer<'a>>,
    data: Buffer<'a>,
) -> Partial<'a> {
    let groups = lane.groups;
    let source = |member| {
        own.filter(|_| member == groups.index).unwrap_or(lane.inbox(member)).slice(range.clone())
    };
    let sources = SmallVec::<[_; 8]>::from_iter((0..groups.size).map(source));
    let partial = Partial { data, scale: lane.scale_for(groups.largest) };
    lane.reduce(&sources, [1; 2], partial);
    partial
}

/// The group's reduction of this rank's share of `piece`. The `unsent` part of that share need not
/// be in host memory, and is returned by itself.
async fn reduce_in_group<'a>(
    lane: &mut Lane<'a>,
    piece: &Range<usize>,
    unsent: Range<usize>,
) -> Result<(Partial<'a>, Buffer<'a>)> {
    let (input, groups) = (lane.input.slice(piece.clone()), lane.groups);
    let share = groups.share(groups.index, piece.len());
    // Where no other rank reads the input, it need not be copied.
    let (copy, private) = match groups.is_flat() {
        true => (Lane::on_host(input, lane.work), unsent.clone()),
        false => (lane.outbox(), share.clone()),
    };
    let (own, private) = if lane.multiplies() { (copy, 0..0) } else { (input, private) };
    if !(groups.is_flat() && input.is_on_host()) {
        around(&private, piece.len())
            .for_each(|range| lane.load(input.slice(range.clone()), copy.slice(range)));
    }
    if groups.is_flat() {
        return Ok((Partial { data: copy, scale: 1 }, own.slice(unsent)));
    }
    lane.step().await?;
    let (data, in_piece) = (lane.work.slice(0..share.len()), |range: &Range<usize>| {
        share.start + range.start..share.start + range.end
    });
    for range in around(&unsent, share.len()) {
        reduce_outboxes(lane, in_piece(&range), Some(own), data.slice(range));
    }
    let kept =
        reduce_outboxes(lane, in_piece(&unsent), Some(own), lane.outbox().slice(in_piece(&unsent)));
    Ok((Partial { data, ..kept }, kept.data))
}

pub(super) async fn all_reduce(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    let groups = lane.groups;
    let len = groups.share(groups.index, piece.len()).len();
    let each = len.div_ceil(groups.count()).next_multiple_of(64);
    let blocks = Blocks {
        count: groups.count(),
        own: groups.own,
        boundary: |group: usize| len.min(group * each),
    };
    // With one round, this rank's block crosses PCIe only as a result.
    let has_one_round = groups.count() <= RADIX;
    let unsent = if has_one_round { blocks.own_range() } else { 0..0 };
    let (partial, unsent) = reduce_in_group(lane, &piece, unsent).await?;
    let share = Share::of(lane, &piece);
    if groups.carries(piece.len()) {
        let places = share.places(blocks.own_range());
        circulant::reduce_scatter(lane, &blocks, partial, has_one_round.then_some(unsent), &places)
            .await?;
        circulant::all_gather(lane, &blocks, share.landing, RADIX).await?;
    }
    share.spread(lane, &piece, blocks.own_range()).await
}

pub(super) async fn reduce(lane: &mut Lane<'_>, piece: Range<usize>, root: usize) -> Result<()> {
    let (groups, (mut partial, _)) = (lane.groups, reduce_in_group(lane, &piece, 0..0).await?);
    let (has_root, len) = (groups.index_of(root).is_some(), partial.data.len());
    if groups.carries(piece.len()) {
        let tree::Place { parent, children } = tree::place(lane, root);
        let (received, mut last_child, mut summed_groups) = (lane.incoming.slice(0..len), None, 1);
        for (index, &(child, below)) in children.iter().enumerate() {
            lane.receive(child, received);
            lane.exchange().await?;
            let scales = [partial.scale, lane.scale_for(below * groups.largest)];
            if has_root && index + 1 == children.len() {
                last_child = Some(scales);
                break;
            }
            summed_groups += below;
            let scale = lane.scale_for(summed_groups * groups.largest);
            let sum = Partial { data: lane.work.slice(0..len), scale };
            lane.reduce(&[partial.data, received], scales, sum);
            partial = sum;
        }
        if let Some(parent) = parent {
            lane.send(parent, partial.data);
            return lane.exchange().await;
        }
        let target = match groups.is_flat() {
            true => lane.output.slice(piece.clone()),
            false => lane.outbox().slice(groups.share(groups.index, piece.len())),
        };
        lane.finish_jobs().await?;
        match last_child {
            Some(scales) => lane.finish_reduction(&[partial.data, received], scales, &[target]),
            None => lane.finish_reduction(&[partial.data], [partial.scale; 2], &[target]),
        }
    }
    if has_root && !groups.is_flat() {
        lane.step().await?;
        if lane.rank == root {
            collect_shares(lane, &piece, 0..groups.rails);
        }
    }
    Ok(())
}

pub(super) async fn reduce_scatter(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    let (groups, len, rail) = (lane.groups, piece.len(), lane.groups.index);
    let (order, output) = (groups.rail_order(), lane.output.slice(piece.clone()));
    let packed = if groups.is_flat() { lane.work } else { lane.outbox() };
    for (position, rank) in order.ranks.iter().enumerate() {
        let block = lane.input.block(*rank as usize, lane.call.bytes());
        lane.load(block.slice(piece.clone()), packed.block(position, len));
    }
    let share = if groups.is_on_a_rail() { order.of_rail(rail) } else { 0..0 };
    let partial = match groups.is_flat() {
        true => Partial { data: packed, scale: 1 },
        false => {
            lane.step().await?;
            reduce_outboxes(
                lane,
                share.start * len..share.end * len,
                None,
                lane.work.slice(0..share.len() * len),
            )
        }
    };
    let carries_only_its_own = groups.size == groups.rails;
    if groups.is_on_a_rail() {
        let boundary = |group| order.before(rail, group) * len;
        let blocks = Blocks { count: groups.count(), own: groups.own, boundary };
        let target = if carries_only_its_own {
            output
        } else {
            lane.outbox().slice(0..blocks.own_range().len())
        };
        circulant::reduce_scatter(lane, &blocks, partial, None, &[target]).await?;
    }
    if !carries_only_its_own {
        lane.step().await?;
        lane.copy(
            lane.inbox(groups.index % groups.rails).block(groups.index / groups.rails, len),
            &[output],
        );
    }
    Ok(())
}
