//! A link through a ring of cells in shared memory. The two copies overlap, and a message that
//! fits in the ring does not wait for its receiver.

use std::slice;
use std::sync::atomic::Ordering;

use crate::Result;
use crate::call::pieces;
use crate::host::copy;
use crate::host::task::Task;
use crate::team::segment::{CELLS, Cell, Channel};

pub(super) async unsafe fn send(
    task: &Task<'_>,
    peer: usize,
    channel: &Channel,
    sent: &mut u64,
    data: *const u8,
    bytes: usize,
) -> Result<()> {
    for piece in pieces(bytes, Cell::capacity(task.protocol)) {
        task.until(peer, || *sent - channel.consumed.0.load(Ordering::Acquire) < CELLS as u64)
            .await?;
        *sent += 1;
        let (cell, from) = (&channel.cells[*sent as usize % CELLS], data.wrapping_add(piece.start));
        let plain = cell.plain(task.protocol, piece.len());
        // SAFETY: the piece lies in the buffer, and the receiver has finished with this cell.
        unsafe {
            if let Some(to) = plain {
                copy(from, to, piece.len());
            }
            cell.publish(*sent, task.signature);
            if plain.is_none() {
                cell.encode(*sent, task.protocol, slice::from_raw_parts(from, piece.len()));
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn receive(
    task: &Task<'_>,
    peer: usize,
    channel: &Channel,
    taken: &mut u64,
    data: *mut u8,
    bytes: usize,
) -> Result<()> {
    for piece in pieces(bytes, Cell::capacity(task.protocol)) {
        *taken += 1;
        let (cell, to) = (&channel.cells[*taken as usize % CELLS], data.wrapping_add(piece.start));
        let mut theirs = None;
        task.until(peer, || {
            theirs = cell.peek(*taken);
            theirs.is_some()
        })
        .await?;
        theirs.map_or(Ok(()), |theirs| task.compare(peer, theirs))?;
        // SAFETY: the piece lies in the buffer, and the sender leaves the cell alone until it is
        // marked as consumed.
        unsafe {
            match cell.plain(task.protocol, piece.len()) {
                Some(from) => copy(from, to, piece.len()),
                None => {
                    let (payload, mut done) = (slice::from_raw_parts_mut(to, piece.len()), 0);
                    task.until(peer, || cell.decode(*taken, task.protocol, payload, &mut done))
                        .await?;
                }
            }
        }
        channel.consumed.0.store(*taken, Ordering::Release);
    }
    Ok(())
}
