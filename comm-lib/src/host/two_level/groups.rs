//! The groups of a two-level collective, and the rails between them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::bootstrap::RankTable;
use crate::tuning::two_level::{MAX_GROUP_SIZE, SMALLEST_SHARE, Shape};
use crate::types::Partition;

pub(crate) struct Groups {
    pub partition: Arc<Partition>,
    /// This rank's group, that group's size, and this rank's index in it.
    pub own: usize,
    pub size: usize,
    pub index: usize,
    /// The size of the smallest group. The other members of a larger one carry nothing.
    pub rails: usize,
    pub largest: usize,
    rail_order: OnceLock<RailOrder>,
}

/// The order of the ranks' blocks in which each rail's are together, group by group. Rail `i`
/// carries the blocks of every member whose index is `i` modulo the number of rails.
pub(super) struct RailOrder {
    pub ranks: Vec<u32>,
    /// Where each rail's blocks for each group start, and then the number of ranks.
    starts: Vec<u32>,
    groups: usize,
}

impl Groups {
    /// A node is one group, or several of nearly equal size. Where `can_share` is false for a rank,
    /// it is alone.
    pub fn new(table: &RankTable, can_share: impl Fn(usize) -> bool) -> Self {
        let nodes = &table.nodes;
        let key = |rank: usize| {
            let (node, size) = (nodes.part_of(rank), nodes.size(nodes.part_of(rank)));
            let group = nodes.index(rank) * size.div_ceil(MAX_GROUP_SIZE) / size;
            if can_share(rank) { (Some(node), group) } else { (None, rank) }
        };
        let ranks = 0..table.size();
        let are_nodes = ranks.clone().all(|rank| key(rank) == (Some(nodes.part_of(rank)), 0));
        let partition =
            if are_nodes { nodes.clone() } else { Partition::by(ranks.map(key)).into() };
        let groups = Self::of(partition, table.rank);
        if groups.shape().fits() {
            groups
        } else {
            Self::of(Partition::by(0..table.size()).into(), table.rank)
        }
    }

    fn of(partition: Arc<Partition>, rank: usize) -> Self {
        let (own, sizes) =
            (partition.part_of(rank), (0..partition.len()).map(|it| partition.size(it)));
        let (rails, largest) = (sizes.clone().min().unwrap_or(1), sizes.max().unwrap_or(1));
        let (size, index) = (partition.size(own), partition.index(rank));
        Self { partition, own, size, index, rails, largest, rail_order: OnceLock::new() }
    }

    pub fn shape(&self) -> Shape {
        let groups = self.count();
        Shape {
            ranks: self.partition.start(groups),
            groups,
            rails: self.rails,
            largest: self.largest,
        }
    }

    pub fn count(&self) -> usize {
        self.partition.len()
    }

    /// Whether every rank is alone, so that there is only one level.
    pub fn is_flat(&self) -> bool {
        self.largest == 1
    }

    pub fn is_on_a_rail(&self) -> bool {
        self.index < self.rails
    }

    /// A rank of this rank's group.
    pub fn member(&self, index: usize) -> usize {
        self.partition.member(self.own, index)
    }

    /// The index of `rank` in this rank's group, if it is a member.
    pub fn index_of(&self, rank: usize) -> Option<usize> {
        (self.partition.part_of(rank) == self.own).then(|| self.partition.index(rank))
    }

    /// The rank of this rank's rail in `group`, which may wrap around.
    pub(super) fn on_rail(&self, group: usize) -> usize {
        self.partition.member(group % self.count(), self.index)
    }

    /// Whether this rank carries a part of `bytes`. The first member always does.
    pub(super) fn carries(&self, bytes: usize) -> bool {
        !self.share(self.index, bytes).is_empty()
    }

    /// The part of `bytes` that `member` carries.
    pub(super) fn share(&self, member: usize, bytes: usize) -> Range<usize> {
        let each = bytes.div_ceil(self.rails).next_multiple_of(64).max(SMALLEST_SHARE);
        bytes.min(member * each)..bytes.min((member + 1) * each)
    }

    pub(super) fn rail_order(&self) -> &RailOrder {
        self.rail_order.get_or_init(|| {
            let (mut ranks, mut starts) = (Vec::new(), vec![0]);
            for rail in 0..self.rails {
                for group in 0..self.count() {
                    let members = self.partition.members(group).skip(rail).step_by(self.rails);
                    ranks.extend(members.map(|rank| rank as u32));
                    starts.push(ranks.len() as u32);
                }
            }
            RailOrder { ranks, starts, groups: self.count() }
        })
    }
}

impl RailOrder {
    /// The positions of a rail's blocks.
    pub fn of_rail(&self, rail: usize) -> Range<usize> {
        self.starts[rail * self.groups] as usize..self.starts[(rail + 1) * self.groups] as usize
    }

    /// How many of a rail's blocks are for the groups before `group`.
    pub fn before(&self, rail: usize, group: usize) -> usize {
        (self.starts[rail * self.groups + group] - self.starts[rail * self.groups]) as usize
    }
}
