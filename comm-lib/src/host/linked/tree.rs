//! Broadcast, reduce and all-reduce on a binomial tree: `log2 n` steps each way, in each of which
//! the whole message crosses a link. A rank's parent is at its distance from the root with the
//! lowest bit cleared.

use super::{CHUNK_BYTES, Links, Partial};
use crate::host::copy;
use crate::{ReduceOp, Result};

/// This rank's parent, and its children from the smallest subtree up, with their subtrees' sizes.
fn family(links: &Links<'_>, root: usize) -> (Option<usize>, Vec<(usize, usize)>) {
    let distance = links.distance_from(root);
    let spans = (0..distance.trailing_zeros())
        .map(|bit| 1usize << bit)
        .take_while(|span| distance + span < links.size);
    let child = |span: usize| {
        (links.rank_after(root, distance + span), span.min(links.size - distance - span))
    };
    (
        (distance > 0).then(|| links.rank_after(root, distance & (distance - 1))),
        spans.map(child).collect(),
    )
}

/// `source` is the root's data.
pub(super) async unsafe fn broadcast(
    links: &mut Links<'_>,
    source: *const u8,
    root: usize,
) -> Result<()> {
    let (call, (parent, children)) = (links.call, family(links, root));
    for chunk in call.pieces(CHUNK_BYTES) {
        // SAFETY: the parent module's condition.
        unsafe {
            let own = call.recv.add(chunk.start);
            match parent {
                Some(parent) => links.receive(parent, own, chunk.len()).await?,
                None => copy(source.add(chunk.start), own, chunk.len()),
            }
            for (child, _) in children.iter().rev() {
                links.send(*child, own, chunk.len()).await?;
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn reduce(links: &mut Links<'_>, op: ReduceOp, root: usize) -> Result<()> {
    let (call, (parent, children)) = (links.call, family(links, root));
    let arrived = links.scratch(2 * CHUNK_BYTES);
    for chunk in call.pieces(CHUNK_BYTES) {
        // SAFETY: the parent module's condition.
        unsafe {
            let target = if parent.is_some() {
                arrived.add(CHUNK_BYTES)
            } else {
                call.recv.add(chunk.start)
            };
            let mut total = Partial { data: call.send.add(chunk.start), ranks: 1 };
            for &(child, ranks) in &children {
                links.receive(child, arrived, chunk.len()).await?;
                total = links.combine(
                    op,
                    [total, Partial { data: arrived, ranks }],
                    target,
                    chunk.len(),
                );
            }
            if let Some(parent) = parent {
                links.send(parent, total.data, chunk.len()).await?;
            }
        }
    }
    Ok(())
}

pub(super) async unsafe fn all_reduce(links: &mut Links<'_>, op: ReduceOp) -> Result<()> {
    // SAFETY: the parent module's condition.
    unsafe {
        reduce(links, op, 0).await?;
        broadcast(links, links.call.recv, 0).await
    }
}
