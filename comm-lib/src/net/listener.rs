//! Accepts connections from the ranks of other nodes. A communicator shares its listener with those
//! that are split or shrunk from it, so they need no new addresses.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Acceptor, Secret};
use crate::os::fork::CloseOnFork;
use crate::os::lock;
use crate::os::thread::BackgroundThread;
use crate::types::Context;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionKind {
    /// For one lane of the collectives.
    Lane(usize),
    Messages,
    /// Returns a receiver's slots in GPU memory to their sender.
    Credits,
    Heartbeats,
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
            Self::Heartbeats => Self::FOR_DATA,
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

#[derive(Default)]
struct Accepted {
    sockets: HashMap<ConnectionId, CloseOnFork>,
    /// Why no more connections can be accepted for now.
    error: Option<Error>,
    published: Option<Vec<u8>>,
    asking: Vec<CloseOnFork>,
}

impl Accepted {
    fn answer(&mut self) {
        if let Some(address) = &self.published {
            self.asking.drain(..).for_each(|socket| _ = super::write_short(&socket, address));
        }
    }
}

pub(crate) struct Listener {
    accepted: Arc<Mutex<Accepted>>,
    listener: CloseOnFork,
    thread: BackgroundThread,
}

impl Listener {
    pub fn open(listener: CloseOnFork, secret: Secret) -> Result<Self> {
        // A rank holds up to ten sockets for each peer. If this fails, a later error says so.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let copy =
            CloseOnFork::open(|| listener.try_clone()).context("listening for other ranks")?;
        let mut acceptor = Acceptor::new(vec![copy]);
        let accepted = Arc::<Mutex<Accepted>>::default();
        let shared = accepted.clone();
        let thread = BackgroundThread::start(c"comm-listener", move || {
            acceptor.wait(Duration::from_secs(1));
            // Locked before the handshake ends, so that `take` finds a connection as soon as its
            // client can use it.
            let mut accepted = lock(&shared);
            let new = acceptor.accept_authenticated::<ConnectionId>(|_| Some(secret));
            for (socket, key) in new {
                match usize::from(key.kind) == ConnectionKind::Address.index() {
                    true => accepted.asking.push(socket),
                    false => _ = accepted.sockets.insert(key, socket),
                }
            }
            accepted.answer();
            accepted.error = acceptor.check().err();
            Duration::ZERO
        })?;
        Ok(Self { accepted, listener, thread })
    }

    /// Sets the address of this rank's network transport, for peers that ask.
    pub fn publish(&self, address: Vec<u8>) {
        let mut accepted = lock(&self.accepted);
        accepted.published = Some(address);
        accepted.answer();
    }

    pub fn take(&self, key: &ConnectionId) -> Result<Option<CloseOnFork>> {
        let mut accepted = lock(&self.accepted);
        match (accepted.sockets.remove(key), &accepted.error) {
            (None, Some(error)) => Err(error.clone()),
            (socket, _) => Ok(socket),
        }
    }

    /// Closes the connections that `comm` never took.
    pub fn forget(&self, comm: [u8; 16]) {
        lock(&self.accepted).sockets.retain(|key, _| key.comm != comm);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.thread.request_stop();
        // This wakes the thread from its poll.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
