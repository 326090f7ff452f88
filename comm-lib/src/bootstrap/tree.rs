//! The tree through which ranks join.
//!
//! The root keeps the first ranks that arrive as its children, and sends each later one to a rank
//! that came before. Requests and deaths travel up, and the rank table or an error travels down. So
//! nobody holds more than a few dozen sockets, or sends more copies of the table.
//!
//! With several ids, each further root places its own share of the ranks in a subtree. Only that
//! subtree's top rank asks the first root.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::PollFlags;

use super::died_during_init;
use super::id::BootstrapHandle;
use super::rank_table::RankInfo;
use crate::Result;
use crate::net::{self, Address, Framed};
use crate::os::fork::CloseOnFork;
use crate::types::Context;

pub(super) const FAN_OUT: usize = 32;
/// For how long the last message waits for a child that does not read it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// From a root: the [`Contact`] of the rank's parent, or nothing if the rank is to be at the top.
pub(super) const PARENT: u8 = 0;
/// Upwards: a [`JoinRequest`].
pub(super) const JOINED: u8 = 1;
/// Downwards: text that names the ranks that have not joined.
pub(super) const MISSING: u8 = 2;
/// Downwards: the communicator's hash, and each rank's `RankInfo`.
pub(super) const RANK_TABLE: u8 = 3;
/// Both ways: an error, as [`Error::to_bytes`](crate::Error::to_bytes) writes it.
pub(super) const FAILED: u8 = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct JoinRequest {
    pub info: RankInfo,
    pub rank: u32,
    pub size: u32,
    pub timeout_ms: u64,
    pub settings: [u8; 16],
}

/// Where a rank, or a root, listens for children.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Contact {
    /// The name of a Unix socket.
    pub socket: [u8; 16],
    pub address: Address,
    pub padding: [u8; 2],
    pub rank: u32,
}

impl Contact {
    pub fn of_root(handle: &BootstrapHandle) -> Self {
        Self { socket: handle.socket, address: handle.address, ..Self::zeroed() }
    }

    /// Opens the listening sockets, and fills in their addresses.
    pub fn listen(&mut self, ip: Option<IpAddr>) -> Result<Vec<CloseOnFork>> {
        net::raise_file_limit();
        self.socket = net::random()?;
        let local = net::listen(&net::local_address(self.socket)).context("listening for ranks")?;
        let remote = ip.map(net::listen_on_free_port).transpose()?;
        self.address = remote.as_deref().and_then(net::address_of).into();
        Ok([local].into_iter().chain(remote).collect())
    }
}

/// Why a rank connects.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// To become the listener's child.
    Attach,
    /// To be told its [`PARENT`].
    Place,
    PlaceAtSecondaryRoot,
}

/// The body of a rank's handshake.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hello {
    pub name: [u8; 16],
    pub contact: Contact,
    pub purpose: u32,
    /// For a secondary root: how many ranks it serves.
    pub ranks: u32,
    process: u32,
}

impl Hello {
    pub fn new(handle: &BootstrapHandle, purpose: Purpose, contact: Contact, ranks: usize) -> Self {
        let (name, process) = (handle.name, std::process::id());
        Self { name, contact, purpose: purpose as u32, ranks: ranks as u32, process }
    }

    pub fn may_be_from_this_process(&self) -> bool {
        self.process == std::process::id()
    }
}

/// A root's choice of parents, which fills the tree level by level.
#[derive(Default)]
pub(super) struct Placement {
    pub placed: usize,
    /// The ranks that have room for children.
    parents: VecDeque<Contact>,
}

impl Placement {
    /// The first `at_top` ranks get no parent.
    pub fn place(&mut self, rank: Contact, at_top: usize) -> Option<Contact> {
        let below_top = self.placed.checked_sub(at_top);
        self.placed += 1;
        self.parents.push_back(rank);
        match below_top? % FAN_OUT == FAN_OUT - 1 {
            true => self.parents.pop_front(),
            false => self.parents.front().copied(),
        }
    }
}

struct Child {
    stream: Framed,
    rank: usize,
    is_told_last: bool,
}

/// The ranks that are attached to a rank or a root.
#[derive(Default)]
pub(super) struct Children {
    children: Vec<Child>,
    /// The latest [`MISSING`].
    pub missing: Option<String>,
}

pub(super) fn events_of(stream: &Framed) -> (&CloseOnFork, PollFlags) {
    let output = if stream.has_unsent() { PollFlags::OUT } else { PollFlags::empty() };
    (&stream.socket, PollFlags::IN | output)
}

impl Children {
    pub fn add(&mut self, mut stream: Framed, rank: usize, is_told_last: bool) {
        self.missing.iter().for_each(|names| stream.push(MISSING, &[names.as_bytes()]));
        self.children.push(Child { stream, rank, is_told_last });
    }

    pub fn sockets(&self) -> impl Iterator<Item = (&CloseOnFork, PollFlags)> {
        self.children.iter().map(|child| events_of(&child.stream))
    }

    /// The messages for the root. A child that has gone adds a [`FAILED`].
    pub fn receive(&mut self) -> Vec<(u8, Vec<u8>)> {
        let mut messages = Vec::new();
        self.children.retain_mut(|child| {
            child.stream.flush();
            loop {
                match child.stream.receive() {
                    Ok(Some(message)) => messages.push(message),
                    Ok(None) => return true,
                    Err(_) => {
                        messages.push((FAILED, died_during_init(child.rank).to_bytes()));
                        return false;
                    }
                }
            }
        });
        messages
    }

    pub fn tell_missing(&mut self, names: String) {
        for child in &mut self.children {
            child.stream.push(MISSING, &[names.as_bytes()]);
            child.stream.flush();
        }
        self.missing = Some(names);
    }

    /// Sends the last message. A child that has died is left to the other ranks to detect.
    pub fn finish(mut self, kind: u8, payload: &[u8]) {
        self.children.sort_by_key(|child| child.is_told_last);
        // One after another, so that only one copy of a long table exists.
        for Child { mut stream, .. } in self.children {
            let started = Instant::now();
            stream.push(kind, &[payload]);
            stream.flush();
            while stream.has_unsent() && started.elapsed() < FLUSH_TIMEOUT {
                net::wait_for([(&stream.socket, PollFlags::OUT)], Duration::from_secs(1));
                stream.flush();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_tree_is_narrow_and_shallow() {
        let (mut placement, mut depths) = (Placement::default(), Vec::new());
        let mut children = vec![0; crate::bootstrap::MAX_RANKS];
        for rank in 0..children.len() as u32 {
            let parent = placement.place(Contact { rank, ..Contact::zeroed() }, FAN_OUT);
            let parent = parent.map(|parent| parent.rank as usize);
            depths.push(parent.map_or(1, |parent| depths[parent] + 1));
            parent.inspect(|parent| children[*parent] += 1);
        }
        assert_eq!(depths.iter().filter(|depth| **depth == 1).count(), FAN_OUT);
        assert_eq!((depths.iter().max(), children.iter().max()), (Some(&4), Some(&FAN_OUT)));
    }
}
