//! One piece of a broadcast or an all-gather. Each byte enters a node once, on one of the rails, and
//! the group's members then read it from each other.

use std::ops::Range;

use super::circulant::{self, Blocks};
use super::shares::Share;
use super::{Lane, tree};
use crate::Result;
use crate::host::device::Buffer;
use crate::tuning::two_level::RADIX;

async fn pass_down<'a>(lane: &mut Lane<'a>, share: Buffer<'a>, root: usize) -> Result<()> {
    let tree::Place { parent, children } = tree::place(lane, root);
    if let Some(parent) = parent {
        lane.receive(parent, share);
        lane.exchange().await?;
    }
    children.iter().rev().for_each(|(child, _)| lane.send(*child, share));
    lane.exchange().await
}

pub(super) async fn broadcast(lane: &mut Lane<'_>, piece: Range<usize>, root: usize) -> Result<()> {
    let groups = lane.groups;
    let Some(root_index) = groups.index_of(root) else {
        let share = Share::of(lane, &piece);
        if groups.carries(piece.len()) {
            pass_down(lane, share.landing, root).await?;
        }
        return share.spread(lane, &piece, 0..0).await;
    };
    if !groups.is_flat() {
        if lane.rank == root {
            lane.copy(lane.input.slice(piece.clone()), &[lane.outbox().slice(0..piece.len())]);
        }
        lane.step().await?;
    }
    let data = match lane.rank == root {
        true => lane.input.slice(piece.clone()),
        false => lane.inbox(root_index).slice(0..piece.len()),
    };
    if groups.carries(piece.len()) {
        let share = lane.stage(data.slice(groups.share(groups.index, piece.len())), lane.work);
        pass_down(lane, share, root).await?;
    }
    lane.copy(data, &[lane.output.slice(piece)]);
    Ok(())
}

pub(super) async fn all_gather(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    let (groups, len, rail) = (lane.groups, piece.len(), lane.groups.index);
    let (order, input) = (groups.rail_order(), lane.input.slice(piece.clone()));
    if !groups.is_flat() {
        lane.copy(input, &[lane.outbox().slice(0..len)]);
        lane.step().await?;
    }
    if groups.is_on_a_rail() {
        let home = if groups.is_flat() { lane.work } else { lane.outbox() };
        let home = home.slice(0..order.of_rail(rail).len() * len);
        let gathered = Lane::on_host(home, lane.work);
        for (index, member) in (rail..groups.size).step_by(groups.rails).enumerate() {
            let block =
                if member == groups.index { input } else { lane.inbox(member).slice(0..len) };
            lane.copy(block, &[gathered.block(order.before(rail, groups.own) + index, len)]);
        }
        let boundary = |group| order.before(rail, group) * len;
        let blocks = Blocks { count: groups.count(), own: groups.own, boundary };
        circulant::all_gather(lane, &blocks, gathered, RADIX).await?;
        if !home.is_on_host() {
            lane.copy(gathered, &[home]);
        }
    }
    if !groups.is_flat() {
        lane.step().await?;
    }
    for rail in 0..groups.rails {
        let gathered = if groups.is_flat() { lane.work } else { lane.inbox(rail) };
        for (index, rank) in order.ranks[order.of_rail(rail)].iter().enumerate() {
            let block = lane.output.block(*rank as usize, lane.call.bytes());
            lane.copy(gathered.block(index, len), &[block.slice(piece.clone())]);
        }
    }
    Ok(())
}
