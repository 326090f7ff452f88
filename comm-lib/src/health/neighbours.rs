//! Which ranks of a communicator with several nodes watch each other.
//!
//! The ranks of a node form a ring and a tree, and so do the nodes, through their leaders. Those are
//! a node's first two ranks that have not ended, so that one stopped process cuts off no node.
//! The rings close over ranks that have ended, so every
//! other rank stays watched and connected. The trees only make news travel in few hops.

use crate::types::Partition;

const CHILDREN: usize = 4;
const LEADERS: usize = 2;

/// The neighbours of number `own` among `count` members.
fn among(own: usize, count: usize, is_live: impl Fn(usize) -> bool) -> Vec<usize> {
    let others = (1..count).map(|distance| (own + distance) % count);
    let ring = [others.clone().find(|it| is_live(*it)), others.rev().find(|it| is_live(*it))];
    let parent = own.checked_sub(1).map(|before| before / CHILDREN);
    let children = own * CHILDREN + 1..count.min((own + 1) * CHILDREN + 1);
    ring.into_iter().flatten().chain(children.chain(parent).filter(|it| is_live(*it))).collect()
}

/// Ranks that agree on `has_ended` are each other's neighbours or not.
pub(super) fn of(rank: usize, nodes: &Partition, has_ended: impl Fn(usize) -> bool) -> Vec<usize> {
    let node = nodes.part_of(rank);
    // A node's only rank stands in for all its leaders.
    let leader = |node, index| {
        nodes.members(node).filter(|it| *it == rank || !has_ended(*it)).take(index + 1).last()
    };
    let locals =
        among(nodes.index(rank), nodes.size(node), |it| !has_ended(nodes.member(node, it)));
    let mut neighbours = Vec::from_iter(locals.into_iter().map(|index| nodes.member(node, index)));
    for index in (0..LEADERS).filter(|index| leader(node, *index) == Some(rank)) {
        let others = among(node, nodes.len(), |node| leader(node, index).is_some());
        neighbours.extend(others.into_iter().filter_map(|node| leader(node, index)));
    }
    neighbours.sort_unstable();
    neighbours.dedup();
    neighbours
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_live_ranks_are_connected_by_few_mutual_links() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (size, node_count, loss) =
                (random.usize(1..200), random.usize(1..60), random.f32());
            let nodes = Partition::by((0..size).map(|_| random.usize(..node_count)));
            let ended = Vec::from_iter((0..size).map(|_| random.f32() < loss));
            let neighbours = |rank| of(rank, &nodes, |other| ended[other]);
            let live = Vec::from_iter((0..size).filter(|rank| !ended[*rank]));
            let (mut reached, mut next) = (Vec::from_iter(live.first().copied()), 0);
            while let Some(&rank) = reached.get(next) {
                assert!(neighbours(rank).len() <= (1 + LEADERS) * (CHILDREN + 3));
                for other in neighbours(rank) {
                    assert!(other != rank && neighbours(other).contains(&rank));
                    reached.extend((!reached.contains(&other)).then_some(other));
                }
                next += 1;
            }
            reached.sort_unstable();
            assert_eq!(reached, live);
        }
    }
}
