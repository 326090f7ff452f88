//! Calls that run in order. Each queue has a lock of its own, so threads can use different queues
//! at once.

use std::sync::OnceLock;

use try_lock::TryLock;

use crate::Error;

const PEERS_IN_A_PAGE: usize = 64;

#[derive(Default)]
pub(super) struct Queue<T> {
    pub calls: u64,
    /// A call that failed may have moved a part of its data, so no later call can follow it.
    pub error: Option<Error>,
    pub state: T,
}

type Page<T> = Box<[[TryLock<Queue<T>>; 2]]>;

/// The sends to each peer and the receives from it. Most peers of a large communicator need none.
pub(super) struct PeerQueues<T>(Vec<OnceLock<Page<T>>>);

impl<T: Default> PeerQueues<T> {
    pub fn new(size: usize) -> Self {
        Self((0..size.div_ceil(PEERS_IN_A_PAGE)).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    pub fn of(&self, peer: usize, is_send: bool) -> &TryLock<Queue<T>> {
        let new_page = || (0..PEERS_IN_A_PAGE).map(|_| Default::default()).collect();
        &self.0[peer / PEERS_IN_A_PAGE].get_or_init(new_page)[peer % PEERS_IN_A_PAGE]
            [usize::from(is_send)]
    }
}
