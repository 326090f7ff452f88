//! A rank's collectives form one lane, and so do its sends to a peer and its receives from one.
//! Calls in a lane take turns; lanes are independent, so threads can use them at once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::executor::next_round;

#[derive(Default)]
pub(super) struct Lane {
    busy: AtomicBool,
    calls: AtomicU64,
    position: AtomicU64,
}

pub(super) struct Turn<'a> {
    lane: &'a Lane,
    /// This call's number in the lane, from 1.
    pub number: u64,
    /// The sequence number of the last letter written or read.
    pub position: u64,
}

impl Lane {
    /// The wait is bounded because the holder's waits are.
    pub async fn enter(&self) -> Turn<'_> {
        while self.busy.swap(true, Ordering::Acquire) {
            next_round().await;
        }
        let number = self.calls.load(Ordering::Relaxed) + 1;
        self.calls.store(number, Ordering::Relaxed);
        Turn { lane: self, number, position: self.position.load(Ordering::Relaxed) }
    }

    pub fn restart_numbering(&self) {
        self.calls.store(0, Ordering::Relaxed);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.lane.position.store(self.position, Ordering::Relaxed);
        self.lane.busy.store(false, Ordering::Release);
    }
}
