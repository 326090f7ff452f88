//! One piece of an all-reduce, a reduce or a reduce-scatter.
//!
//! A group first reduces its members' inputs, and each member on a rail gets the result for its
//! share. So each byte of the result leaves a node once. One rank computes each element of the
//! final result, so all ranks get the same bits.

use std::ops::Range;

use smallvec::SmallVec;

use super::circulant::{self, Blocks};
use super::copies::{collect_shares, landing, spread_shares};
use super::{Lane, Partial, tree};
use crate::Result;
use crate::host::device::Buffer;
use crate::tuning::two_level::RADIX;

/// Publishes the outbox, and reduces `share` of all members'. `own` stands in for this rank's.
async fn reduce_outboxes<'a>(
    lane: &mut Lane<'a>,
    share: Range<usize>,
    own: Option<Buffer<'a>>,
) -> Result<Partial<'a>> {
    lane.step().await?;
    let groups = lane.groups;
    let source = |member| {
        own.filter(|_| member == groups.index).unwrap_or(lane.inbox(member)).slice(share.clone())
    };
    let sources = SmallVec::<[_; 8]>::from_iter((0..groups.size).map(source));
    let partial =
        Partial { data: lane.work.slice(0..share.len()), scale: lane.scale_for(groups.largest) };
    lane.reduce(&sources, [1; 2], partial);
    Ok(partial)
}

/// The group's reduction of this rank's share of `piece`.
async fn reduce_in_group<'a>(lane: &mut Lane<'a>, piece: &Range<usize>) -> Result<Partial<'a>> {
    let (input, groups) = (lane.input.slice(piece.clone()), lane.groups);
    if groups.is_flat() {
        return Ok(Partial { data: lane.stage(input, lane.work), scale: 1 });
    }
    let (share, outbox) = (groups.share(groups.index, piece.len()), lane.outbox());
    // Only this rank reads its share, so that need not be copied.
    let kept = if lane.multiplies() { 0..0 } else { share.clone() };
    for range in [0..kept.start, kept.end..piece.len()] {
        lane.load(input.slice(range.clone()), outbox.slice(range));
    }
    let own = (!lane.multiplies()).then_some(input);
    reduce_outboxes(lane, share, own).await
}

pub(super) async fn all_reduce(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    let (groups, partial) = (lane.groups, reduce_in_group(lane, &piece).await?);
    let result = landing(lane, &piece);
    if groups.is_on_a_rail() {
        let each = result.len().div_ceil(groups.count()).next_multiple_of(64);
        let boundary = |group: usize| result.len().min(group * each);
        let blocks = Blocks { count: groups.count(), own: groups.own, boundary };
        circulant::reduce_scatter(lane, &blocks, partial, result.slice(blocks.own_range())).await?;
        circulant::all_gather(lane, &blocks, result, RADIX).await?;
    }
    spread_shares(lane, &piece, result).await
}

pub(super) async fn reduce(lane: &mut Lane<'_>, piece: Range<usize>, root: usize) -> Result<()> {
    let (groups, mut partial) = (lane.groups, reduce_in_group(lane, &piece).await?);
    let (has_root, len) = (groups.index_of(root).is_some(), partial.data.len());
    if groups.is_on_a_rail() {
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
            Some(scales) => lane.finish_reduction(&[partial.data, received], scales, target),
            None => lane.finish_reduction(&[partial.data], [partial.scale; 2], target),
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
        false => reduce_outboxes(lane, share.start * len..share.end * len, None).await?,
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
        circulant::reduce_scatter(lane, &blocks, partial, target).await?;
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
