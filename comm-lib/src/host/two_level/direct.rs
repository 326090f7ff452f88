//! One piece of an all-to-all, a gather or a scatter. Each block goes once to the rank that needs
//! it: through a step within a group, and as a message between groups.

use std::ops::Range;

use smallvec::SmallVec;

use super::Lane;
use crate::Result;
use crate::host::device::Buffer;

/// The piece that this rank gives `receiver`, if any.
fn input_for<'a>(lane: &Lane<'a>, receiver: usize, piece: &Range<usize>) -> Option<Buffer<'a>> {
    let pattern = lane.call.operation.pattern();
    let block = if pattern.scatters { receiver } else { 0 };
    (pattern.sends(lane.rank) && pattern.receives(receiver))
        .then(|| lane.input.block(block, lane.call.bytes()).slice(piece.clone()))
}

/// The place of the piece that this rank gets from `sender`, if any.
fn output_for<'a>(lane: &Lane<'a>, sender: usize, piece: &Range<usize>) -> Option<Buffer<'a>> {
    let pattern = lane.call.operation.pattern();
    let block = if pattern.gathers { sender } else { 0 };
    (pattern.sends(sender) && pattern.receives(lane.rank))
        .then(|| lane.output.block(block, lane.call.bytes()).slice(piece.clone()))
}

async fn within_group(lane: &mut Lane<'_>, piece: &Range<usize>) -> Result<()> {
    let (groups, len) = (lane.groups, piece.len());
    if let Some((from, to)) =
        input_for(lane, lane.rank, piece).zip(output_for(lane, lane.rank, piece))
    {
        lane.copy(from, &[to]);
    }
    let others = (0..groups.size).filter(|member| *member != groups.index);
    for member in others.clone() {
        if let Some(block) = input_for(lane, groups.member(member), piece) {
            lane.copy(block, &[lane.outbox().block(member, len)]);
        }
    }
    lane.step().await?;
    for member in others {
        if let Some(block) = output_for(lane, groups.member(member), piece) {
            lane.copy(lane.inbox(member).block(groups.index, len), &[block]);
        }
    }
    Ok(())
}

async fn with_partners(
    lane: &mut Lane<'_>,
    partners: impl Iterator<Item = usize>,
    piece: &Range<usize>,
) -> Result<()> {
    let (groups, len, mut arrivals) = (lane.groups, piece.len(), SmallVec::<[_; 8]>::new());
    for (index, partner) in partners.filter(|rank| groups.index_of(*rank).is_none()).enumerate() {
        let input = input_for(lane, partner, piece);
        if let Some(input) = input {
            let staged = lane.stage(input, lane.work.block(index, len));
            lane.send(partner, staged);
        }
        if let Some(output) = output_for(lane, partner, piece) {
            // In place, the piece that arrives must not overwrite the one that is being sent.
            let is_usable = output.is_on_host()
                && input.is_none_or(|it| !output.output().starts_at(it.input()));
            let landing = if is_usable { output } else { lane.incoming.block(index, len) };
            lane.receive(partner, landing);
            arrivals.push((landing, output));
        }
    }
    lane.exchange().await?;
    arrivals.into_iter().for_each(|(landing, output)| lane.copy(landing, &[output]));
    Ok(())
}

pub(super) async fn run(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    let (pattern, rank, ranks) = (lane.call.operation.pattern(), lane.rank, lane.ranks());
    let root = pattern.only_sender.or(pattern.only_receiver);
    if root.is_none_or(|root| lane.groups.index_of(root).is_some()) {
        within_group(lane, &piece).await?;
    }
    if root.is_some_and(|root| root != rank) {
        return with_partners(lane, root.into_iter(), &piece).await;
    }
    // In round `r`, the ranks whose numbers add up to `r` are partners.
    for first in (0..ranks).step_by(lane.plan.partners) {
        let rounds = first..ranks.min(first + lane.plan.partners);
        with_partners(lane, rounds.map(|round| (round + ranks - rank) % ranks), &piece).await?;
    }
    Ok(())
}
