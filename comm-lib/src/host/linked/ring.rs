//! Collectives around a ring that visits each machine once, a chunk at a time.
//!
//! A link carries `(n - 1) / n` of the data in a reduce-scatter or an all-gather, and twice that in
//! an all-reduce. In a broadcast or a reduce it carries the data once. No algorithm moves less.

use std::ops::Range;

use super::{CHUNK_BYTES, Links, Partial};
use crate::host::copy;
use crate::{ReduceOp, Result};

/// Reduces each rank's `slice` of the send buffers, and leaves this rank's in `target`. A partial
/// result starts just after its owner, and grows on its way round.
async unsafe fn reduce_around(
    links: &mut Links<'_>,
    op: ReduceOp,
    slice: impl Fn(usize) -> Range<usize>,
    target: *mut u8,
) -> Result<()> {
    let (send, rank, size) = (links.call.send, links.rank, links.size);
    let (next, previous) = (links.rank_after(rank, 1), links.rank_after(rank, size - 1));
    let arrived = links.scratch(2 * CHUNK_BYTES);
    let (mut total, mut bytes) = (send.wrapping_add(slice(previous).start), slice(previous).len());
    for ranks in 1..size {
        let coming = slice(links.rank_after(rank, size - 1 - ranks));
        // SAFETY: the parent module's condition.
        unsafe {
            links.trade((next, total, bytes), (previous, arrived, coming.len())).await?;
            let parts = [
                Partial { data: arrived, ranks },
                Partial { data: send.wrapping_add(coming.start), ranks: 1 },
            ];
            let target = if ranks + 1 == size { target } else { arrived.add(CHUNK_BYTES) };
            (total, bytes) = (links.combine(op, parts, target, coming.len()).data, coming.len());
        }
    }
    Ok(())
}

/// Passes each rank's `slice` of the receive buffer on to all others.
async unsafe fn pass_around(
    links: &mut Links<'_>,
    slice: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let (recv, rank, size) = (links.call.recv, links.rank, links.size);
    let (next, previous) = (links.rank_after(rank, 1), links.rank_after(rank, size - 1));
    let mut going = slice(rank);
    for step in 1..size {
        let coming = slice(links.rank_after(rank, size - step));
        let out = (next, recv.wrapping_add(going.start).cast_const(), going.len());
        // SAFETY: the parent module's condition.
        unsafe {
            links.trade(out, (previous, recv.wrapping_add(coming.start), coming.len())).await?
        };
        going = coming;
    }
    Ok(())
}

pub(super) async unsafe fn all_reduce(links: &mut Links<'_>, op: ReduceOp) -> Result<()> {
    let (call, rank, size) = (links.call, links.rank, links.size);
    for round in call.pieces(size * CHUNK_BYTES) {
        let share = round.len().div_ceil(size).next_multiple_of(64);
        let boundary = |rank: usize| round.end.min(round.start + rank * share);
        let slice = |rank| boundary(rank)..boundary(rank + 1);
        // SAFETY: the parent module's condition.
        unsafe {
            reduce_around(links, op, slice, call.recv.wrapping_add(boundary(rank))).await?;
            pass_around(links, slice).await?;
        }
    }
    Ok(())
}

pub(super) async unsafe fn reduce_scatter(links: &mut Links<'_>, op: ReduceOp) -> Result<()> {
    let call = links.call;
    for chunk in call.pieces(CHUNK_BYTES) {
        let slice = |rank| rank * call.bytes() + chunk.start..rank * call.bytes() + chunk.end;
        // SAFETY: the parent module's condition.
        unsafe { reduce_around(links, op, slice, call.recv.wrapping_add(chunk.start)).await? };
    }
    Ok(())
}

pub(super) async unsafe fn all_gather(links: &mut Links<'_>) -> Result<()> {
    let (call, rank) = (links.call, links.rank);
    for chunk in call.pieces(CHUNK_BYTES) {
        let slice = |rank| rank * call.bytes() + chunk.start..rank * call.bytes() + chunk.end;
        // SAFETY: the parent module's condition.
        unsafe {
            copy(
                call.send.wrapping_add(chunk.start),
                call.recv.wrapping_add(slice(rank).start),
                chunk.len(),
            );
            pass_around(links, slice).await?;
        }
    }
    Ok(())
}

pub(super) async unsafe fn broadcast(links: &mut Links<'_>, root: usize) -> Result<()> {
    let (call, rank, size) = (links.call, links.rank, links.size);
    let (next, previous) = (links.rank_after(rank, 1), links.rank_after(rank, size - 1));
    for chunk in call.pieces(CHUNK_BYTES) {
        let own = call.recv.wrapping_add(chunk.start);
        // SAFETY: the parent module's condition.
        unsafe {
            match rank == root {
                true => copy(call.send.wrapping_add(chunk.start), own, chunk.len()),
                false => links.receive(previous, own, chunk.len()).await?,
            }
            if next != root {
                links.send(next, own, chunk.len()).await?;
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn reduce(links: &mut Links<'_>, op: ReduceOp, root: usize) -> Result<()> {
    let (call, rank, size) = (links.call, links.rank, links.size);
    let (next, previous) = (links.rank_after(rank, 1), links.rank_after(rank, size - 1));
    let earlier = (links.distance_from(root) + size - 1) % size;
    let arrived = links.scratch(CHUNK_BYTES);
    for chunk in call.pieces(CHUNK_BYTES) {
        let mut total = Partial { data: call.send.wrapping_add(chunk.start), ranks: 1 };
        // SAFETY: the parent module's condition.
        unsafe {
            if earlier > 0 {
                links.receive(previous, arrived, chunk.len()).await?;
                let target =
                    if rank == root { call.recv.wrapping_add(chunk.start) } else { arrived };
                total = links.combine(
                    op,
                    [Partial { data: arrived, ranks: earlier }, total],
                    target,
                    chunk.len(),
                );
            }
            if rank != root {
                links.send(next, total.data, chunk.len()).await?;
            }
        }
    }
    Ok(())
}
