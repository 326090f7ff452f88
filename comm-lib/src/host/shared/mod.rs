//! The collectives within one machine, as steps. Each needs a validated call on host memory, which is the safety
//! condition of every function here: offsets stay within the lengths that the call implies, and
//! payloads within [`STEP_BYTES`].

mod all_reduce;
mod all_to_all;
mod broadcast;
mod gather;
mod reduce_scatter;
mod scatter;
mod steps;

use super::reduction::{self, Job};
use crate::team::segment::STEP_BYTES;
use crate::{Operation, ReduceOp, Result};
pub(super) use steps::Steps;

pub(super) async unsafe fn run(steps: &mut Steps<'_>) -> Result<()> {
    // SAFETY: the module's condition.
    unsafe {
        match steps.call.operation {
            Operation::Barrier => steps.step(0).await,
            Operation::AllReduce { op } => all_reduce::run(steps, op, true).await,
            Operation::Reduce { op, root } => all_reduce::run(steps, op, steps.rank == root).await,
            Operation::ReduceScatter { op } => reduce_scatter::run(steps, op).await,
            Operation::Broadcast { root } => broadcast::run(steps, root).await,
            Operation::AllGather => gather::run(steps, true).await,
            Operation::Gather { root } => gather::run(steps, steps.rank == root).await,
            Operation::Scatter { root } => scatter::run(steps, root).await,
            Operation::AllToAll => all_to_all::run(steps).await,
            Operation::Send { .. } | Operation::Recv { .. } => unreachable!("not a collective"),
        }
    }
}

/// The longest piece for each rank in a letter that has one for all: whole cache lines.
fn share_of_step(ranks: usize) -> usize {
    STEP_BYTES / ranks / 64 * 64
}

/// Reduces `bytes` at `offset` of each peer's letter with this rank's `own`, into `target`.
unsafe fn reduce_letters(
    steps: &Steps<'_>,
    op: ReduceOp,
    (offset, bytes): (usize, usize),
    own: *const u8,
    target: *mut u8,
) {
    let source =
        &|rank| if rank == steps.rank { own } else { steps.inbox(rank).wrapping_add(offset) };
    let job = Job::new(steps.call.datatype, op, steps.size, source, target, bytes);
    // SAFETY: the module's condition.
    unsafe { reduction::reduce(&job) }
}

/// Writes a letter with a piece of each block of the send buffer, for the rank of that block.
unsafe fn deal(steps: &Steps<'_>, piece: &std::ops::Range<usize>) {
    let (call, outbox) = (steps.call, steps.outbox(steps.size * piece.len()));
    for peer in (0..steps.size).filter(|peer| *peer != steps.rank) {
        // SAFETY: the module's condition.
        unsafe {
            let from = call.send.add(peer * call.bytes() + piece.start);
            super::copy(from, outbox.add(peer * piece.len()), piece.len());
        }
    }
}
