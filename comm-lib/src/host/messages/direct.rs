//! All-to-all, gather and scatter: each block is sent once, to the rank that needs it.

use super::{CHUNK_BYTES, Peers};
use crate::Result;

/// In round `r`, the ranks whose numbers add up to `r` exchange blocks.
pub(super) async fn all_to_all(peers: &mut Peers<'_>) -> Result<()> {
    let (rank, size) = (peers.rank, peers.size);
    for partner in (0..size).map(|round| (round + size - rank) % size) {
        for chunk in peers.call.pieces(CHUNK_BYTES) {
            let (from, to) = (peers.input(partner, &chunk), peers.output(partner, &chunk));
            if partner == rank {
                to.copy_from(from);
                continue;
            }
            // In place, the chunk that arrives must not overwrite the one that is being sent.
            let received = if to.starts_at(from) { peers.scratch(0, chunk.len()) } else { to };
            peers.sendrecv((partner, from), (partner, received)).await?;
            to.copy_from(received.input());
        }
    }
    Ok(())
}

pub(super) async fn gather(peers: &mut Peers<'_>, root: usize) -> Result<()> {
    // One chunk from each rank in turn, so that no rank waits for all of the others' blocks.
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        if peers.rank != root {
            peers.send(root, peers.input(0, &chunk)).await?;
            continue;
        }
        peers.output(root, &chunk).copy_from(peers.input(0, &chunk));
        for peer in peers.task.comm.peers() {
            peers.receive(peer, peers.output(peer, &chunk)).await?;
        }
    }
    Ok(())
}

pub(super) async fn scatter(peers: &mut Peers<'_>, root: usize) -> Result<()> {
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        if peers.rank != root {
            peers.receive(root, peers.output(0, &chunk)).await?;
            continue;
        }
        for peer in peers.task.comm.peers() {
            peers.send(peer, peers.input(peer, &chunk)).await?;
        }
        peers.output(0, &chunk).copy_from(peers.input(root, &chunk));
    }
    Ok(())
}
