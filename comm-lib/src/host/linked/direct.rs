//! All-to-all, gather and scatter: each block crosses one link, to the rank that needs it.

use super::{CHUNK_BYTES, Links};
use crate::Result;
use crate::host::copy;

/// In round `r`, the ranks whose numbers add up to `r` trade blocks.
pub(super) async unsafe fn all_to_all(links: &mut Links<'_>) -> Result<()> {
    let (call, rank, size) = (links.call, links.rank, links.size);
    let spare = (call.send == call.recv).then(|| links.scratch(CHUNK_BYTES));
    for partner in (0..size).map(|round| (round + size - rank) % size) {
        for chunk in call.pieces(CHUNK_BYTES) {
            let place = partner * call.bytes() + chunk.start;
            let (from, to) = (call.send.wrapping_add(place), call.recv.wrapping_add(place));
            // SAFETY: the parent module's condition.
            unsafe {
                if partner == rank {
                    copy(from, to, chunk.len());
                    continue;
                }
                let landing = spare.unwrap_or(to);
                links.trade((partner, from, chunk.len()), (partner, landing, chunk.len())).await?;
                copy(landing, to, chunk.len());
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn gather(links: &mut Links<'_>, root: usize) -> Result<()> {
    let call = links.call;
    // A chunk from each in turn, so that no rank waits for all of the others' blocks.
    for chunk in call.pieces(CHUNK_BYTES) {
        let own = call.send.wrapping_add(chunk.start);
        let block = |rank: usize| call.recv.wrapping_add(rank * call.bytes() + chunk.start);
        // SAFETY: the parent module's condition.
        unsafe {
            if links.rank != root {
                links.send(root, own, chunk.len()).await?;
                continue;
            }
            copy(own, block(root), chunk.len());
            for peer in links.task.team.peers() {
                links.receive(peer, block(peer), chunk.len()).await?;
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn scatter(links: &mut Links<'_>, root: usize) -> Result<()> {
    let call = links.call;
    for chunk in call.pieces(CHUNK_BYTES) {
        let own = call.recv.wrapping_add(chunk.start);
        let block = |rank: usize| call.send.wrapping_add(rank * call.bytes() + chunk.start);
        // SAFETY: the parent module's condition.
        unsafe {
            if links.rank != root {
                links.receive(root, own, chunk.len()).await?;
                continue;
            }
            for peer in links.task.team.peers() {
                links.send(peer, block(peer), chunk.len()).await?;
            }
            copy(block(root), own, chunk.len());
        }
    }
    Ok(())
}
