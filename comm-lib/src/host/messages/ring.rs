//! Collectives around a ring that visits each node once, a chunk at a time.
//!
//! A connection carries `(n - 1) / n` of the data in a reduce-scatter or an all-gather, and twice
//! that in an all-reduce. In a broadcast or a reduce it carries the data once. No algorithm moves less.

use std::ops::Range;

use super::{CHUNK_BYTES, Partial, Peers};
use crate::os::memory::Output;
use crate::{ReduceOp, Result};

fn next_and_previous(peers: &Peers) -> (usize, usize) {
    (peers.rank_after(peers.rank, 1), peers.rank_after(peers.rank, peers.size - 1))
}

/// Reduces each rank's `part` of the send buffers, and leaves this rank's in `target`. A partial
/// result starts just after its owner, and gains one rank at each hop.
async fn reduce_scatter_parts<'a>(
    peers: &mut Peers<'a>,
    op: ReduceOp,
    part: impl Fn(usize) -> Range<usize>,
    target: Output<'a>,
) -> Result<()> {
    let (send, size, (next, previous)) = (peers.call.input, peers.size, next_and_previous(peers));
    let mut total = send.slice(part(previous));
    for ranks in 1..size {
        let own = send.slice(part(peers.rank_after(peers.rank, size - 1 - ranks)));
        let received = peers.scratch(0, own.len());
        peers.sendrecv((next, total), (previous, received)).await?;
        let parts = [Partial { data: received.input(), ranks }, Partial { data: own, ranks: 1 }];
        let target = if ranks + 1 == size { target } else { peers.scratch(1, own.len()) };
        total = peers.combine(op, parts, target).data;
    }
    Ok(())
}

/// Passes each rank's `part` of the receive buffer on to all others.
async fn all_gather_parts(
    peers: &mut Peers<'_>,
    part: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let (recv, (next, previous)) = (peers.call.output, next_and_previous(peers));
    let mut outgoing = recv.slice(part(peers.rank));
    for step in 1..peers.size {
        let incoming = recv.slice(part(peers.rank_after(peers.rank, peers.size - step)));
        peers.sendrecv((next, outgoing.input()), (previous, incoming)).await?;
        outgoing = incoming;
    }
    Ok(())
}

pub(super) async fn all_reduce(peers: &mut Peers<'_>, op: ReduceOp) -> Result<()> {
    for round in peers.call.pieces(peers.size * CHUNK_BYTES) {
        let share = round.len().div_ceil(peers.size).next_multiple_of(64);
        let boundary = |rank: usize| round.end.min(round.start + rank * share);
        let part = |rank| boundary(rank)..boundary(rank + 1);
        reduce_scatter_parts(peers, op, part, peers.output(0, &part(peers.rank))).await?;
        all_gather_parts(peers, part).await?;
    }
    Ok(())
}

pub(super) async fn reduce_scatter(peers: &mut Peers<'_>, op: ReduceOp) -> Result<()> {
    let bytes = peers.call.bytes();
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        let part = |rank| rank * bytes + chunk.start..rank * bytes + chunk.end;
        reduce_scatter_parts(peers, op, part, peers.output(0, &chunk)).await?;
    }
    Ok(())
}

pub(super) async fn all_gather(peers: &mut Peers<'_>) -> Result<()> {
    let bytes = peers.call.bytes();
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        peers.output(peers.rank, &chunk).copy_from(peers.input(0, &chunk));
        all_gather_parts(peers, |rank| rank * bytes + chunk.start..rank * bytes + chunk.end)
            .await?;
    }
    Ok(())
}

pub(super) async fn broadcast(peers: &mut Peers<'_>, root: usize) -> Result<()> {
    let (next, previous) = next_and_previous(peers);
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        let own = peers.output(0, &chunk);
        match peers.rank == root {
            true => own.copy_from(peers.input(0, &chunk)),
            false => peers.receive(previous, own).await?,
        }
        if next != root {
            peers.send(next, own.input()).await?;
        }
    }
    Ok(())
}

pub(super) async fn reduce(peers: &mut Peers<'_>, op: ReduceOp, root: usize) -> Result<()> {
    let (next, previous) = next_and_previous(peers);
    let earlier_ranks = (peers.distance_from(root) + peers.size - 1) % peers.size;
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        let mut total = Partial { data: peers.input(0, &chunk), ranks: 1 };
        if earlier_ranks > 0 {
            let received = peers.scratch(0, chunk.len());
            peers.receive(previous, received).await?;
            let target = if peers.rank == root { peers.output(0, &chunk) } else { received };
            total = peers.combine(
                op,
                [Partial { data: received.input(), ranks: earlier_ranks }, total],
                target,
            );
        }
        if peers.rank != root {
            peers.send(next, total.data).await?;
        }
    }
    Ok(())
}
