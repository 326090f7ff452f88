//! The node, process and address of each rank of a communicator.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::id::digest;
use super::process::{Process, optional};
use crate::Result;
use crate::net::{Address, Listener, Secret};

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
    /// Present if the ranks are on several nodes.
    pub listener: Option<Arc<Listener>>,
}

impl RankTable {
    /// The table of a child communicator of `members`, in that order. All give the same
    /// `split_number`.
    pub fn of(&self, members: &[usize], split_number: u64) -> Self {
        let ranks: Vec<_> = members.iter().map(|rank| self.ranks[*rank]).collect();
        Self {
            comm_hash: digest(&[&self.comm_hash, format!("{split_number} {members:?}").as_bytes()]),
            secret: self.secret,
            rank: members.iter().position(|rank| *rank == self.rank).expect("a member"),
            listener: self.listener.clone().filter(|_| is_multi_node(&ranks)),
            ranks,
        }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The ranks on `rank`'s node.
    pub fn ranks_on_node_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |other| self.ranks[*other].node == self.ranks[rank].node)
    }

    /// Every rank, grouped by node, so that a ring crosses the network as rarely as it can.
    pub fn ordered_by_node(&self) -> Vec<usize> {
        let mut ranks: Vec<_> = (0..self.size()).collect();
        ranks.sort_by_key(|rank| self.ranks_on_node_of(*rank).next());
        ranks
    }

    pub fn node_count(&self) -> usize {
        (0..self.size()).filter(|rank| self.ranks_on_node_of(*rank).next() == Some(*rank)).count()
    }

    /// For a rank of this node. This reads `/proc`, so it is slow.
    pub fn sees_dead(&self, rank: usize) -> bool {
        self.ranks[self.rank].process.sees_dead(&self.ranks[rank].process)
    }
}

impl Drop for RankTable {
    fn drop(&mut self) {
        self.listener.iter().for_each(|listener| listener.forget(self.comm_hash));
    }
}

pub(super) fn is_multi_node(ranks: &[RankInfo]) -> bool {
    ranks.iter().any(|info| info.node != ranks[0].node)
}

/// How logs and status files name a communicator.
pub(crate) fn short_name(name: [u8; 16]) -> String {
    format!("{:016x}", u128::from_be_bytes(name) >> 64)
}
