//! The node, process and address of each rank of a communicator.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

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
    pub node: [u8; 8],
    pub process: Process,
    pub address: Address,
    padding: [u8; 2],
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
        let node = *digest(&[format!("{node:?}").as_bytes()]).first_chunk().expect("it is longer");
        Ok(Self { node, process: Process::current()?, address, padding: [0; _] })
    }
}

pub(crate) struct RankTable {
    /// Unique to this communicator, and not secret.
    pub comm_hash: [u8; 16],
    pub secret: Secret,
    pub rank: usize,
    pub nodes: Arc<Partition>,
    addresses: Vec<Address>,
    /// By local rank. What is kept for every rank decides the memory of a large job.
    processes: Vec<Process>,
}

impl RankTable {
    pub fn new(
        comm_hash: [u8; 16],
        secret: Secret,
        rank: usize,
        ranks: impl Iterator<Item = RankInfo> + Clone,
    ) -> Self {
        let nodes = Arc::new(Partition::by(ranks.clone().map(|info| info.node)));
        let locals = ranks
            .clone()
            .enumerate()
            .filter(|(other, _)| nodes.part_of(*other) == nodes.part_of(rank));
        let processes = locals.map(|(_, info)| info.process).collect();
        Self {
            comm_hash,
            secret,
            rank,
            nodes,
            addresses: ranks.map(|info| info.address).collect(),
            processes,
        }
    }

    /// The table of a child communicator of `members`, in that order. All give the same
    /// `split_number`.
    pub fn of(&self, members: &[usize], split_number: u64) -> Self {
        Self {
            comm_hash: digest(&[
                &self.comm_hash,
                &split_number.to_le_bytes(),
                bytemuck::cast_slice(members),
            ]),
            secret: self.secret,
            rank: members.iter().position(|rank| *rank == self.rank).expect("a member"),
            nodes: Partition::by(members.iter().map(|rank| self.nodes.part_of(*rank))).into(),
            addresses: members.iter().map(|rank| self.addresses[*rank]).collect(),
            processes: members.iter().filter_map(|rank| self.process(*rank).copied()).collect(),
        }
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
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

    pub fn rank_without_address(&self) -> Option<usize> {
        self.addresses.iter().position(|address| address.get().is_none())
    }

    /// For a communicator with several nodes.
    pub fn address(&self, rank: usize) -> SocketAddr {
        self.addresses[rank].get().expect("joining checked that every rank has one")
    }

    /// Known for the ranks of this node.
    pub fn process(&self, rank: usize) -> Option<&Process> {
        self.local_rank(rank).map(|local| &self.processes[local])
    }

    fn own_process(&self) -> &Process {
        &self.processes[self.nodes.index(self.rank)]
    }

    /// Whether `/proc` shows the process of `rank`.
    pub fn can_see(&self, rank: usize) -> bool {
        self.process(rank).is_some_and(|process| self.own_process().can_see(process))
    }

    /// This reads `/proc`, so it is slow.
    pub fn sees_dead(&self, rank: usize) -> bool {
        self.process(rank).is_some_and(|process| self.own_process().sees_dead(process))
    }
}

/// How logs and status files name a communicator.
pub(crate) fn short_name(name: [u8; 16]) -> String {
    format!("{:016x}", u128::from_be_bytes(name) >> 64)
}
