//! The trees along which a broadcast or a reduce crosses a rail.
//!
//! In a chain, each rank passes each byte on once, but a piece takes `g - 1` hops. In a binomial
//! tree it takes `log2 g`, but the root sends it as many times.

use smallvec::SmallVec;

use super::Lane;
use crate::tuning::two_level::Algorithm;

pub(super) struct Place {
    pub parent: Option<usize>,
    /// From the smallest subtree up, each with the number of groups in it.
    pub children: SmallVec<[(usize, usize); 16]>,
}

/// This rank's neighbours on its rail, in the tree that starts at the group of `root`.
pub(super) fn place(lane: &Lane, root: usize) -> Place {
    let (groups, count) = (lane.groups, lane.groups.count());
    let first = groups.partition.part_of(root);
    let (distance, rank_at) =
        ((groups.own + count - first) % count, |distance| groups.on_rail(first + distance));
    if lane.plan.algorithm == Algorithm::Chain {
        let after = count - 1 - distance;
        let children = (after > 0).then(|| (rank_at(distance + 1), after)).into_iter().collect();
        return Place { parent: distance.checked_sub(1).map(rank_at), children };
    }
    // A parent's distance is its child's with the lowest bit cleared.
    let spans = (0..distance.trailing_zeros()).map(|bit| 1usize << bit);
    let children = spans.take_while(|span| distance + span < count);
    Place {
        parent: (distance > 0).then(|| rank_at(distance & (distance - 1))),
        children: children
            .map(|span| (rank_at(distance + span), span.min(count - distance - span)))
            .collect(),
    }
}
