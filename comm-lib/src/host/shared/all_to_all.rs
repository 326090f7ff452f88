//! All-to-all. In each step a rank publishes a piece of every peer's block, and collects the
//! pieces meant for it. A piece is published before its place is overwritten, so this also works
//! in place.

use super::steps::Steps;
use super::{deal, share_of_step};
use crate::Result;
use crate::host::copy;

pub(super) async unsafe fn run(steps: &mut Steps<'_>) -> Result<()> {
    let (call, rank) = (steps.call, steps.rank);
    for piece in call.pieces(share_of_step(steps.size)) {
        // SAFETY: the parent module's condition.
        unsafe {
            deal(steps, &piece);
            steps.step(steps.size * piece.len()).await?;
            for peer in 0..steps.size {
                let place = peer * call.bytes() + piece.start;
                let from = match peer == rank {
                    true => call.send.add(place),
                    false => steps.inbox(peer).add(rank * piece.len()),
                };
                copy(from, call.recv.add(place), piece.len());
            }
        }
    }
    Ok(())
}
