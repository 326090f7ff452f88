//! Accepts connections from the ranks of other nodes. A communicator shares its listener with those
//! that are split or shrunk from it, so they need no new addresses.

use std::collections::HashMap;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::event::PollFlags;

use super::{Acceptor, Secret, raise_file_limit, wait_for, write_short};
use crate::Result;
use crate::os::fork::CloseOnFork;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionKind {
    /// For one lane of the collectives.
    Lane(usize),
    Messages,
    /// Returns a receiver's slots in GPU memory to their sender.
    Credits,
    /// Carries the news of all communicators between two ranks.
    Status,
    /// The listener writes what was [published](Listener::publish), and closes the connection.
    Address,
}

impl ConnectionKind {
    pub const LANES: usize = 4;
    /// The kinds that transports carry have indices below this.
    pub const FOR_DATA: usize = Self::LANES + 2;

    pub const fn index(self) -> usize {
        match self {
            Self::Lane(lane) => lane,
            Self::Messages => Self::LANES,
            Self::Credits => Self::LANES + 1,
            Self::Status => Self::FOR_DATA,
            Self::Address => Self::FOR_DATA + 1,
        }
    }
}

/// Identifies one connection. Data flows only from the rank that connected.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub(crate) struct ConnectionId {
    pub comm: [u8; 16],
    pub from: u16,
    pub domain: u8,
    pub kind: u8,
}

pub(crate) struct Listener {
    pub acceptor: Acceptor,
    secret: Secret,
    /// The data connections that no receiver has taken yet.
    accepted: HashMap<ConnectionId, CloseOnFork>,
    published: Option<Vec<u8>>,
    /// The connections that wait for `published`.
    asking: Vec<CloseOnFork>,
}

impl Listener {
    pub fn new(socket: CloseOnFork, secret: Secret) -> Self {
        // An all-to-all needs sockets for every peer.
        raise_file_limit();
        let acceptor = Acceptor::new(vec![socket]);
        Self { acceptor, secret, accepted: HashMap::new(), published: None, asking: Vec::new() }
    }

    /// Returns the new connections of the kind [`ConnectionKind::Status`], and keeps the others
    /// unless this rank has ended their communicator.
    pub fn accept(&mut self, has_ended: impl Fn(&[u8; 16]) -> bool) -> Vec<CloseOnFork> {
        let mut for_status = Vec::new();
        for (socket, id) in
            self.acceptor.accept_authenticated::<ConnectionId>(|_| Some(self.secret))
        {
            match usize::from(id.kind) {
                kind if kind == ConnectionKind::Status.index() => for_status.push(socket),
                kind if kind == ConnectionKind::Address.index() => self.asking.push(socket),
                _ if has_ended(&id.comm) => {}
                _ => _ = self.accepted.insert(id, socket),
            }
        }
        self.answer();
        for_status
    }

    /// Sets the address of this rank's network transport, for peers that ask.
    pub fn publish(&mut self, address: Vec<u8>) {
        self.published = Some(address);
        self.answer();
    }

    fn answer(&mut self) {
        if let Some(address) = &self.published {
            self.asking.drain(..).for_each(|socket| _ = write_short(&socket, address));
        }
    }

    pub fn take(&mut self, id: &ConnectionId) -> Result<Option<CloseOnFork>> {
        match self.accepted.remove(id) {
            None => self.acceptor.check().map(|()| None),
            socket => Ok(socket),
        }
    }

    /// Closes the connections that `comm` never took.
    pub fn forget(&mut self, comm: [u8; 16]) {
        self.accepted.retain(|id, _| id.comm != comm);
    }

    /// Closes the connections that are left from peers' failed attempts to make `comm`.
    pub fn forget_closed(&mut self, comm: [u8; 16]) {
        let is_closed = |socket: &_| wait_for([(socket, PollFlags::RDHUP)], Duration::ZERO);
        self.accepted.retain(|id, socket| id.comm != comm || !is_closed(socket));
    }
}
