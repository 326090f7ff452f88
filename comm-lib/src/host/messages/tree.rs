//! Broadcast and reduce on a binomial tree: `log2 n` steps, in each of which the whole message is
//! sent. A rank's parent is at its distance from the root with the lowest bit cleared.

use super::{CHUNK_BYTES, Partial, Peers};
use crate::os::memory::Input;
use crate::{ReduceOp, Result};

/// The children come from the smallest subtree up, each with its subtree's size.
fn parent_and_children(peers: &Peers, root: usize) -> (Option<usize>, Vec<(usize, usize)>) {
    let distance = peers.distance_from(root);
    let spans = (0..distance.trailing_zeros()).map(|bit| 1usize << bit);
    let children = spans.take_while(|span| distance + span < peers.size).map(|span| {
        (peers.rank_after(root, distance + span), span.min(peers.size - distance - span))
    });
    ((distance > 0).then(|| peers.rank_after(root, distance & (distance - 1))), children.collect())
}

/// `source` is the root's data.
pub(super) async fn broadcast(peers: &mut Peers<'_>, source: Input<'_>, root: usize) -> Result<()> {
    let (parent, children) = parent_and_children(peers, root);
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        let own = peers.output(0, &chunk);
        match parent {
            Some(parent) => peers.receive(parent, own).await?,
            None => own.copy_from(source.slice(chunk)),
        }
        for (child, _) in children.iter().rev() {
            peers.send(*child, own.input()).await?;
        }
    }
    Ok(())
}

pub(super) async fn reduce(peers: &mut Peers<'_>, op: ReduceOp, root: usize) -> Result<()> {
    let (parent, children) = parent_and_children(peers, root);
    for chunk in peers.call.pieces(CHUNK_BYTES) {
        let received = peers.scratch(0, chunk.len());
        let target =
            if parent.is_some() { peers.scratch(1, chunk.len()) } else { peers.output(0, &chunk) };
        let mut total = Partial { data: peers.input(0, &chunk), ranks: 1 };
        for &(child, ranks) in &children {
            peers.receive(child, received).await?;
            total = peers.combine(op, [total, Partial { data: received.input(), ranks }], target);
        }
        if let Some(parent) = parent {
            peers.send(parent, total.data).await?;
        }
    }
    Ok(())
}
