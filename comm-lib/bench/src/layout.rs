//! Spreads ranks over pretended nodes, by giving them different values of `NCCL_HOSTID`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use crate::comm::Comm;
use crate::library::{Library, UniqueId};

const HOST_ID: &str = "NCCL_HOSTID";

/// Nodes of equal size, each with consecutive ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub nodes: usize,
    pub ranks_per_node: usize,
}

impl Layout {
    pub fn ranks(self) -> usize {
        self.nodes * self.ranks_per_node
    }

    fn host_id(self, rank: usize) -> String {
        format!("node-{}", rank / self.ranks_per_node)
    }

    /// Puts this process on the node of `rank`, for the communicators that it makes next.
    ///
    /// # Safety
    /// The first call comes before the process has a second thread. Later calls only swap a
    /// pointer, and glibc keeps the old string, so other threads may read the environment then.
    pub unsafe fn enter_node_of(self, rank: usize) {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(HOST_ID, self.host_id(rank)) };
    }

    /// Makes every rank of a communicator in this process. comm-lib reads its settings in each
    /// call of a group. NCCL reads them once, so its nodes must be processes.
    pub fn join_all(self, library: &Library, id: UniqueId) -> Result<Vec<Comm<'_>>> {
        ensure!(std::env::var_os(HOST_ID).is_some(), "this process has not entered a node");
        // SAFETY: the variable is set already, so this is not the first call.
        Comm::all(library, id, self.ranks(), |rank| unsafe { self.enter_node_of(rank) })
    }
}

impl FromStr for Layout {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (nodes, ranks) = text.split_once('x').context("it is not NODESxRANKS, such as 2x2")?;
        let (nodes, ranks_per_node): (usize, usize) = (nodes.parse()?, ranks.parse()?);
        let ranks = nodes.saturating_mul(ranks_per_node);
        ensure!((1..=32).contains(&ranks), "there must be from 1 to 32 ranks in all");
        Ok(Self { nodes, ranks_per_node })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}x{}", self.nodes, self.ranks_per_node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_ranks_share_a_node() {
        let layout: Layout = "2x3".parse().unwrap();
        assert_eq!([2, 3].map(|rank| layout.host_id(rank)), ["node-0", "node-1"]);
        assert_eq!(layout.to_string(), "2x3");
        for text in ["4", "0x2", "2x", "8x8"] {
            assert!(text.parse::<Layout>().is_err(), "{text}");
        }
    }
}
