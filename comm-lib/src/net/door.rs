//! Where the ranks of other machines call this one. A communicator shares its door with those that
//! are split or shrunk from it, so they need no new addresses.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Reception, Secret};
use crate::error::Doing;
use crate::fork::Uninherited;
use crate::thread::Background;
use crate::{Error, Result};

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

#[derive(Default)]
struct Waiting {
    sockets: HashMap<Key, Uninherited>,
    /// Why no more can be accepted for now.
    error: Option<Error>,
}

pub(crate) struct Door {
    waiting: Arc<Mutex<Waiting>>,
    listener: Uninherited,
    thread: Background,
}

fn lock(waiting: &Mutex<Waiting>) -> MutexGuard<'_, Waiting> {
    waiting.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Door {
    pub fn open(listener: Uninherited, secret: Secret) -> Result<Self> {
        // A rank holds up to ten sockets for each peer. If this fails, a later error says so.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let copy = Uninherited::open(|| listener.try_clone()).doing("listening for other ranks")?;
        let mut reception = Reception::new(vec![copy]);
        let waiting = Arc::<Mutex<Waiting>>::default();
        let shared = waiting.clone();
        let thread = Background::start(c"comm-door", move || {
            reception.wait(Duration::from_secs(1));
            // Locked first, so that a caller who has had its answer can be found at once.
            let mut waiting = lock(&shared);
            let admitted = reception.admit::<Key>(|_| Some(secret));
            waiting.sockets.extend(admitted.into_iter().map(|(socket, key)| (key, socket)));
            waiting.error = reception.check().err();
            Duration::ZERO
        })?;
        Ok(Self { waiting, listener, thread })
    }

    pub fn take(&self, key: &Key) -> Result<Option<Uninherited>> {
        let mut waiting = lock(&self.waiting);
        match (waiting.sockets.remove(key), &waiting.error) {
            (None, Some(error)) => Err(error.clone()),
            (socket, _) => Ok(socket),
        }
    }

    /// Closes the connections that `team` never took.
    pub fn forget(&self, team: [u8; 16]) {
        lock(&self.waiting).sockets.retain(|key, _| key.team != team);
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.thread.tell_to_end();
        // This ends the thread's wait.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
