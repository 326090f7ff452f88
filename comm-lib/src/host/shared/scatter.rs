//! Scatter. In each step the root publishes a piece of every peer's block, and each peer reads
//! its own.

use super::steps::Steps;
use super::{deal, share_of_step};
use crate::Result;
use crate::host::copy;

pub(super) async unsafe fn run(steps: &mut Steps<'_>, root: usize) -> Result<()> {
    let (call, rank) = (steps.call, steps.rank);
    for piece in call.pieces(share_of_step(steps.size)) {
        // SAFETY: the parent module's condition.
        unsafe {
            if rank == root {
                deal(steps, &piece);
            }
            steps.step(steps.size * piece.len()).await?;
            let from = match rank == root {
                true => call.send.add(rank * call.bytes() + piece.start),
                false => steps.inbox(root).add(rank * piece.len()),
            };
            copy(from, call.recv.add(piece.start), piece.len());
        }
    }
    Ok(())
}
