//! Reduce-scatter. In each step a rank publishes a piece of every peer's block, and reduces the
//! pieces of its own. It writes and reads `n - 1` blocks of shared memory.

use super::steps::Steps;
use super::{deal, reduce_letters, share_of_step};
use crate::{ReduceOp, Result};

pub(super) async unsafe fn run(steps: &mut Steps<'_>, op: ReduceOp) -> Result<()> {
    let (call, rank) = (steps.call, steps.rank);
    for piece in call.pieces(share_of_step(steps.size)) {
        // SAFETY: the parent module's condition.
        unsafe {
            deal(steps, &piece);
            steps.step(steps.size * piece.len()).await?;
            let own = call.send.add(rank * call.bytes() + piece.start);
            let part = (rank * piece.len(), piece.len());
            reduce_letters(steps, op, part, own, call.recv.add(piece.start));
        }
    }
    Ok(())
}
