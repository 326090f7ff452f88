//! The collectives within one node, as steps through shared memory.

mod steps;

use std::ops::Range;

use super::reduce::{self, fill_output};
use crate::Result;
use crate::transport::shm::STEP_BYTES;
use crate::tuning::host::one_step_piece;
pub(super) use steps::Steps;

#[inline]
pub(super) async fn run(steps: &mut Steps<'_>) -> Result<()> {
    let call = steps.task.call;
    let longest = one_step_piece(call, steps.size);
    for piece in call.pieces(longest.unwrap_or(STEP_BYTES)) {
        match longest {
            Some(_) => in_one_step(steps, piece).await?,
            None => reduce_in_two_steps(steps, piece).await?,
        }
    }
    Ok(())
}

/// Any collective. Each sender writes its input to shared memory once, and each receiver reads its
/// part from every sender. Input is published before output is written, so this works in place.
#[inline]
async fn in_one_step(steps: &mut Steps<'_>, piece: Range<usize>) -> Result<()> {
    let (task, rank, len) = (steps.task, steps.rank, piece.len());
    let pattern = task.call.operation.pattern();
    let (blocks, own_block) = if pattern.scatters { (steps.size, rank) } else { (1, 0) };
    let (send, stride) = (task.call.input, task.call.bytes());
    let input = |block| send.slice(block * stride + piece.start..block * stride + piece.end);
    if pattern.sends(rank) {
        let outbox = steps.outbox(blocks * len);
        for block in (0..blocks).filter(|block| !pattern.scatters || *block != rank) {
            outbox.block(block, len).copy_from(input(block));
        }
    }
    steps.step(blocks * len).await?;
    fill_output(task, &piece, |sender| match sender == rank {
        true => input(own_block),
        false => steps.inbox(sender).block(own_block, len),
    });
    Ok(())
}

/// All-reduce or reduce, as a reduce-scatter and an all-gather. A rank reads about twice the data
/// from its peers, however many they are.
async fn reduce_in_two_steps(steps: &mut Steps<'_>, piece: Range<usize>) -> Result<()> {
    let (task, rank, len) = (steps.task, steps.rank, piece.len());
    let share = len.div_ceil(steps.size).next_multiple_of(64);
    let part = |rank: usize| len.min(rank * share)..len.min((rank + 1) * share);
    let (send, outbox) = (task.call.input.slice(piece.clone()), steps.outbox(len));
    for others in [0..part(rank).start, part(rank).end..len] {
        outbox.slice(others.clone()).copy_from(send.slice(others));
    }
    steps.step(len).await?;

    let source = |sender| if sender == rank { send } else { steps.inbox(sender) }.slice(part(rank));
    reduce::all_ranks(task, source, steps.outbox(len).slice(part(rank)));
    steps.step(len).await?;

    if task.call.operation.pattern().receives(rank) {
        let recv = task.call.output.slice(piece);
        for owner in 0..steps.size {
            recv.slice(part(owner)).copy_from(steps.inbox(owner).slice(part(owner)));
        }
    }
    Ok(())
}
