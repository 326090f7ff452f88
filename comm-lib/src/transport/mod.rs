//! Carries messages from one rank to another. A message has its call's signature, and both ends
//! know its length. No function here waits: the caller polls, and watches for failures between polls.
//!
//! # Adding a transport
//!
//! 1. Implement [`Connection`] in a module here, with any bindings to C that it needs. To
//!    exchange its own addresses, it can first send them over a `tcp::TcpEnd`.
//! 2. Choose it in [`Transports::open`], and name it in [`Transports::inter_node_name`].
//! 3. Run the conformance body over it, as `tests/ranks/conformance.rs` does for TCP.

pub(crate) mod shm;
mod tcp;

use std::sync::Arc;

use crate::collective::Signature;
use crate::health::{CommState, Domain};
use crate::net::ConnectionKind;
use crate::os::memory::{Input, Output};
use crate::types::Protocol;
use crate::{Error, Result};

/// One end of a one-way connection. It carries one message at a time.
pub(crate) trait Connection: Send {
    fn send(&mut self, message: &mut Message, data: Input) -> Polled;
    fn receive(&mut self, message: &mut Message, data: Output) -> Polled;

    /// Called after a failed send. It drops a half-open connection, on which the peer would wait.
    fn cancel(&mut self) {}

    /// Whether [`receive`](Self::receive) fails by itself after a lost peer's last data has arrived.
    fn detects_end(&self) -> bool {
        false
    }
}

/// A message in transit.
pub(crate) struct Message {
    /// The signature to send, or the one to expect.
    pub signature: Signature,
    pub protocol: Protocol,
    /// The bytes that the transport has moved. It starts at 0.
    pub done: usize,
}

pub(crate) type Polled = std::result::Result<Progress, TransportError>;

#[derive(PartialEq, Eq)]
pub(crate) enum Progress {
    Blocked,
    Moved,
    Done,
}

pub(crate) enum TransportError {
    /// The peer made another call, with this signature.
    Mismatch(Signature),
    /// The connection has ended, usually because the peer has.
    Closed(std::io::Error),
    /// A fault on this side, which ends the communicator.
    Failed(Error),
}

impl Message {
    fn check(&self, theirs: Signature) -> std::result::Result<(), TransportError> {
        if theirs.agrees_with(self.signature) {
            Ok(())
        } else {
            Err(TransportError::Mismatch(theirs))
        }
    }

    fn advance_to(&mut self, done: usize, total: usize) -> Polled {
        self.done = done;
        Ok(if done == total { Progress::Done } else { Progress::Moved })
    }
}

/// The transports of one communicator and domain.
pub(crate) struct Transports {
    comm: Arc<CommState>,
    domain: Domain,
    pub segment: Arc<shm::Segment>,
}

impl Transports {
    pub fn new(comm: &Arc<CommState>, domain: Domain) -> Result<Self> {
        Ok(Self { comm: comm.clone(), domain, segment: shm::Segment::map(comm, domain)?.into() })
    }

    /// What the log calls the transport between nodes.
    pub fn inter_node_name(&self) -> &'static str {
        "TCP"
    }

    /// This rank's end of the connection from `sender` to `receiver`. The first message connects it.
    pub fn open(
        &self,
        kind: ConnectionKind,
        sender: usize,
        receiver: usize,
    ) -> Box<dyn Connection> {
        let peer = if sender == self.comm.rank { receiver } else { sender };
        match self.comm.local_rank(sender).zip(self.comm.local_rank(receiver)) {
            Some(pair) => Box::new(shm::ChannelEnd::new(self.segment.clone(), kind, pair)),
            None => Box::new(tcp::TcpEnd::new(self.comm.clone(), peer, self.domain, kind)),
        }
    }
}
