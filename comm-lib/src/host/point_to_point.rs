//! Send and receive, through a ring of cells for each ordered pair of ranks. The two copies
//! overlap, and a send that fits in the ring does not wait for its receive.

use std::iter::once;
use std::sync::atomic::Ordering;

use super::steps::copy;
use super::wait::Waiter;
use crate::call::Signature;
use crate::team::segment::{CELL_BYTES, CELLS};
use crate::{Call, Operation, Result};

/// # Safety
/// The call's send buffer is valid, and the caller holds the lane that `sent` belongs to.
pub(super) async unsafe fn send(waiter: &Waiter<'_>, sent: &mut u64, peer: usize) -> Result<()> {
    let (team, call) = (waiter.team, waiter.call);
    let channel = team.segment.channel(team.rank, peer);
    for piece in call.pieces(CELL_BYTES) {
        let has_room = |_| *sent - channel.consumed.0.load(Ordering::Acquire) < CELLS as u64;
        waiter.until(once(peer), has_room).await?;
        *sent += 1;
        let cell = &channel.cells[*sent as usize % CELLS];
        // SAFETY: the piece lies in the buffer, and the receiver has finished with this cell.
        unsafe { copy(call.send.add(piece.start), cell.payload(piece.len()), piece.len()) };
        cell.signature.store(call.signature().0, Ordering::Relaxed);
        cell.sequence.store(*sent, Ordering::Release);
    }
    Ok(())
}

/// # Safety
/// The call's receive buffer is valid, and the caller holds the lane that `taken` belongs to.
pub(super) async unsafe fn recv(waiter: &Waiter<'_>, taken: &mut u64, peer: usize) -> Result<()> {
    let (team, call) = (waiter.team, waiter.call);
    let channel = team.segment.channel(peer, team.rank);
    let expected = Call { operation: Operation::Send { peer: team.rank }, ..*call }.signature();
    for piece in call.pieces(CELL_BYTES) {
        *taken += 1;
        let cell = &channel.cells[*taken as usize % CELLS];
        waiter.until(once(peer), |_| cell.sequence.load(Ordering::Acquire) == *taken).await?;
        let theirs = Signature(cell.signature.load(Ordering::Relaxed));
        if theirs != expected {
            let error = call.signature().disagreement(team.rank, theirs, peer, waiter.number);
            return Err(team.fail(error));
        }
        // SAFETY: the piece lies in the buffer, and the sender leaves the cell alone until it
        // is marked as consumed.
        unsafe { copy(cell.payload(piece.len()), call.recv.add(piece.start), piece.len()) };
        channel.consumed.0.store(*taken, Ordering::Release);
    }
    Ok(())
}
