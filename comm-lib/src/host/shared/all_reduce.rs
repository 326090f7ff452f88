//! All-reduce, and reduce, in which only the root keeps the result.
//!
//! A small message takes one step: each rank publishes it whole and reduces all `n` copies. A
//! large one takes two steps a chunk, a reduce-scatter and an all-gather, so a rank reads about
//! twice the message from its peers however many they are. For a pair that saves no reading.

use std::ops::Range;

use super::steps::Steps;
use super::{STEP_BYTES, reduce_letters};
use crate::host::copy;
use crate::{Operation, ReduceOp, Result};

/// Up to this many bytes read from peers, the second step costs more than it saves.
const ONE_STEP_BYTES: usize = 16 << 10;
/// Two of these and the letters stay in a core's cache.
const PAIR_CHUNK_BYTES: usize = 128 << 10;

pub(super) async unsafe fn run(steps: &mut Steps<'_>, op: ReduceOp, keep: bool) -> Result<()> {
    let (call, bytes) = (steps.call, steps.call.bytes());
    // Narrow floats are bound by arithmetic, which two steps share out.
    let is_pair = steps.size == 2
        && matches!(call.operation, Operation::AllReduce { .. })
        && call.datatype.size() >= 4;
    // SAFETY: the parent module's condition.
    unsafe {
        if is_pair || bytes * (steps.size - 1).max(1) <= ONE_STEP_BYTES {
            for chunk in call.pieces(PAIR_CHUNK_BYTES) {
                let (send, length) = (call.send.add(chunk.start), chunk.len());
                copy(send, steps.outbox(length), length);
                steps.step(length).await?;
                if keep {
                    reduce_letters(steps, op, (0, length), send, call.recv.add(chunk.start));
                }
            }
            return Ok(());
        }
        for chunk in call.pieces(STEP_BYTES) {
            let recv = keep.then(|| call.recv.add(chunk.start));
            in_two_steps(steps, op, call.send.add(chunk.start), recv, chunk.len()).await?;
        }
    }
    Ok(())
}

async unsafe fn in_two_steps(
    steps: &mut Steps<'_>,
    op: ReduceOp,
    send: *const u8,
    recv: Option<*mut u8>,
    bytes: usize,
) -> Result<()> {
    let share = bytes.div_ceil(steps.size).next_multiple_of(64);
    let slice =
        |rank: usize| -> Range<usize> { bytes.min(rank * share)..bytes.min((rank + 1) * share) };
    let mine = slice(steps.rank);
    // SAFETY: the parent module's condition.
    unsafe {
        let outbox = steps.outbox(bytes);
        copy(send, outbox, mine.start);
        copy(send.add(mine.end), outbox.add(mine.end), bytes - mine.end);
        steps.step(bytes).await?;

        let result = steps.outbox(bytes).add(mine.start);
        reduce_letters(steps, op, (mine.start, mine.len()), send.add(mine.start), result);
        steps.step(bytes).await?;

        if let Some(recv) = recv {
            for rank in 0..steps.size {
                let slice = slice(rank);
                copy(steps.inbox(rank).add(slice.start), recv.add(slice.start), slice.len());
            }
        }
    }
    Ok(())
}
