//! Carries messages from one rank to another. A message has its call's signature, and both ends
//! know its length. No function here waits: the caller polls, and watches for failures between polls.
//!
//! # Adding a transport
//!
//! 1. Implement [`Transport`] and [`Connection`] in a module here, with any bindings to C that they
//!    need. They have the calls of NCCL's net plug-in.
//! 2. Give it a variant of [`Network`](crate::Network), and open it in [`open_network`].
//! 3. Run the conformance body over it, as `tests/ranks/conformance.rs` does for TCP.

mod libfabric;
pub(crate) mod shm;
mod tcp;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::PollFlags;

use crate::collective::Signature;
use crate::health::{CommState, Domain};
use crate::net::ConnectionKind;
use crate::os::fork::CloseOnFork;
use crate::os::memory::{Input, Mapping, Output};
use crate::types::Protocol;
use crate::{Config, Error, Result, log};

pub(crate) trait Transport: Send + Sync {
    /// What the log calls it.
    fn name(&self) -> &str;
    /// The receiving end of a connection. Neither end connects before its first message.
    fn listen(&self, link: Link) -> Box<dyn Connection>;
    /// The sending end.
    fn connect(&self, link: Link) -> Box<dyn Connection>;

    /// Prepares memory that many messages will use. Messages may use any other memory too.
    fn register(&self, _memory: &Arc<Mapping>) -> Result<MemoryRegistration> {
        Ok(Box::new(()))
    }
}

/// Dropping it ends the registration.
pub(crate) type MemoryRegistration = Box<dyn Send + Sync>;

/// Names a connection, as one of its ends sees it.
pub(crate) struct Link {
    pub comm: Arc<CommState>,
    pub peer: usize,
    pub domain: Domain,
    pub kind: ConnectionKind,
}

/// One end of a one-way connection. It has one request at a time, which starts at its first
/// [`test`](Self::test) at the latest. A request may be dropped before it is done, so a transport
/// touches memory that is not registered only inside these calls.
pub(crate) trait Connection: Send {
    fn send<'a>(&mut self, header: Header, data: Input<'a>) -> Request<'a> {
        Request { header, data: Data::Send(data), done: 0 }
    }

    /// `header` is the one to expect.
    fn receive<'a>(&mut self, header: Header, data: Output<'a>) -> Request<'a> {
        Request { header, data: Data::Receive(data), done: 0 }
    }

    /// Moves what can move. A send is done when its data would arrive even if this process ended.
    fn test(&mut self, request: &mut Request) -> Polled;

    /// Called after a failed request. It drops a half-open connection, on which the peer would wait.
    fn cancel(&mut self) {}

    /// A socket and its event without which a blocked request cannot move, if there is one.
    fn awaited(&self) -> Option<(&CloseOnFork, PollFlags)> {
        None
    }

    /// Whether a receive fails by itself after a lost peer's last data has arrived.
    fn detects_end(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub signature: Signature,
    /// It applies only to shared memory.
    pub protocol: Protocol,
}

#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    Send(Input<'a>),
    Receive(Output<'a>),
}

/// A message in transit.
pub(crate) struct Request<'a> {
    header: Header,
    data: Data<'a>,
    /// The bytes that the transport has moved.
    done: usize,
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

impl Request<'_> {
    fn check(&self, theirs: Signature) -> std::result::Result<(), TransportError> {
        if theirs.agrees_with(self.header.signature) {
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

/// Opens the transport between nodes. The communicators that are split or shrunk from `comm` use
/// it too.
pub(crate) fn open_network(comm: &CommState, config: &Config) -> Result<Arc<dyn Transport>> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if let Some(name) =
        config.unknown_network.as_ref().filter(|_| comm.is_multi_node() && comm.rank == 0)
        && !HAS_WARNED.swap(true, Ordering::Relaxed)
    {
        log::warn_always(format_args!(
            "NCCL_NET={name:?} is neither Socket nor Libfabric, so nodes use TCP"
        ));
    }
    if config.network == crate::Network::Libfabric && comm.is_multi_node() {
        return Ok(Arc::new(libfabric::Libfabric::open(comm, config)?));
    }
    Ok(Arc::new(tcp::Tcp))
}

/// The route to each peer, for one communicator and domain.
pub(crate) struct Transports {
    comm: Arc<CommState>,
    domain: Domain,
    pub network: Arc<dyn Transport>,
}

impl Transports {
    pub fn new(comm: &Arc<CommState>, domain: Domain, network: Arc<dyn Transport>) -> Self {
        Self { comm: comm.clone(), domain, network }
    }

    pub fn to(&self, peer: usize) -> &dyn Transport {
        if self.comm.local_rank(peer).is_some() { &shm::SharedMemory } else { &*self.network }
    }

    /// This rank's end of the connection to `peer`, or else of the one from it.
    pub fn open(&self, kind: ConnectionKind, peer: usize, is_sender: bool) -> Box<dyn Connection> {
        let link = Link { comm: self.comm.clone(), peer, domain: self.domain, kind };
        if is_sender { self.to(peer).connect(link) } else { self.to(peer).listen(link) }
    }
}
