//! Where the ranks of other machines call this one. A communicator shares its door with those that
//! are split or shrunk from it, so they need no new addresses.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::Socket;

use super::{Reception, Secret, Uninherited};
use crate::Result;
use crate::background::Background;
use crate::error::Doing;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Collectives,
    Messages,
    Control,
}

/// Names one connection. Data flows one way only, from the rank that called.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub(crate) struct Key {
    pub team: [u8; 16],
    pub from: u8,
    pub plane: u8,
    pub purpose: u8,
}

type Waiting = Mutex<HashMap<Key, Socket>>;

pub(crate) struct Door {
    waiting: Arc<Waiting>,
    listener: Uninherited,
    thread: Background,
    owner: u32,
}

fn lock(waiting: &Waiting) -> MutexGuard<'_, HashMap<Key, Socket>> {
    waiting.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Door {
    pub fn open(listener: Socket, secret: Secret) -> Result<Self> {
        // A rank holds up to ten sockets for each peer. If this fails, a later error says so.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let mut reception =
            Reception::new(vec![listener.try_clone().doing("listening for other ranks")?], secret);
        let waiting = Arc::<Waiting>::default();
        let shared = waiting.clone();
        let thread = Background::start("comm-door", move || {
            let admitted = reception.admit::<Key>(Duration::from_secs(1));
            lock(&shared).extend(admitted.into_iter().map(|(socket, key)| (key, socket)));
            Duration::ZERO
        })?;
        Ok(Self {
            waiting,
            listener: Uninherited::new(listener),
            thread,
            owner: std::process::id(),
        })
    }

    pub fn take(&self, key: &Key) -> Option<Socket> {
        lock(&self.waiting).remove(key)
    }

    /// Closes the connections that `team` never took.
    pub fn forget(&self, team: [u8; 16]) {
        lock(&self.waiting).retain(|key, _| key.team != team);
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.thread.tell_to_end();
        // This ends the thread's wait. From a forked child it would close the parent's door.
        if self.owner == std::process::id() {
            let _ = self.listener.shutdown(Shutdown::Both);
        }
    }
}
