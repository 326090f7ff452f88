//! The node, process and address of each rank of a communicator.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};

use super::id::digest;
use super::process::{Process, optional};
use crate::Result;
use crate::net::{Address, Secret};
use crate::types::Partition;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct RankInfo {
    /// The same for ranks that can share memory.
    pub node: [u8; 16],
    pub process: Process,
    pub address: Address,
    padding: [u8; 6],
}

impl RankInfo {
    pub fn here(host_id: Option<&str>, address: Address) -> Result<Self> {
        // The segment is passed through an abstract socket, which only one network namespace can
        // reach.
        let node = (
            optional(std::fs::read_to_string("/proc/sys/kernel/random/boot_id"))?,
            rustix::system::uname().nodename().to_owned(),
            std::fs::metadata("/proc/thread-self/ns/net").map(|link| link.ino()).ok(),
            rustix::process::geteuid(),
            host_id,
        );
        let node = digest(&[format!("{node:?}").as_bytes()]);
        Ok(Self { node, process: Process::current()?, address, padding: [0; _] })
    }
}

pub(crate) struct RankTable {
    /// Unique to this communicator, and not secret.
    pub comm_hash: [u8; 16],
    pub secret: Secret,
    pub rank: usize,
    pub ranks: Vec<RankInfo>,
    pub nodes: Partition,
}

impl RankTable {
    pub fn new(comm_hash: [u8; 16], secret: Secret, rank: usize, ranks: Vec<RankInfo>) -> Self {
        let nodes = Partition::by(ranks.iter().map(|info| info.node));
        Self { comm_hash, secret, rank, ranks, nodes }
    }

    /// The table of a child communicator of `members`, in that order. All give the same
    /// `split_number`.
    pub fn of(&self, members: &[usize], split_number: u64) -> Self {
        Self::new(
            digest(&[&self.comm_hash, &split_number.to_le_bytes(), bytemuck::cast_slice(members)]),
            self.secret,
            members.iter().position(|rank| *rank == self.rank).expect("a member"),
            members.iter().map(|rank| self.ranks[*rank]).collect(),
        )
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn is_multi_node(&self) -> bool {
        self.nodes.len() > 1
    }

    /// The ranks on this rank's node.
    pub fn locals(&self) -> impl Iterator<Item = usize> + Clone {
        self.nodes.members(self.nodes.part_of(self.rank))
    }

    /// The index of `rank` among this node's ranks, if it is on this node.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> Option<usize> {
        (self.nodes.part_of(rank) == self.nodes.part_of(self.rank)).then(|| self.nodes.index(rank))
    }

    /// For a communicator with several nodes.
    pub fn address(&self, rank: usize) -> SocketAddr {
        self.ranks[rank].address.get().expect("joining checked that every rank has one")
    }

    /// For a rank of this node. This reads `/proc`, so it is slow.
    pub fn sees_dead(&self, rank: usize) -> bool {
        self.ranks[self.rank].process.sees_dead(&self.ranks[rank].process)
    }
}

/// How logs and status files name a communicator.
pub(crate) fn short_name(name: [u8; 16]) -> String {
    format!("{:016x}", u128::from_be_bytes(name) >> 64)
}
