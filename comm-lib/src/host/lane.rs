//! A rank's collectives form one lane, and so do its sends to a peer and its receives from one.
//! Calls in a lane take turns; lanes are independent, so threads can use them at once.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};

use super::executor::next_round;

/// A lock whose waiters let the thread's other operations run.
#[derive(Default)]
pub(crate) struct Lane<T> {
    busy: AtomicBool,
    state: UnsafeCell<T>,
}

// SAFETY: only the holder of the turn touches the state.
unsafe impl<T: Send> Sync for Lane<T> {}

pub(crate) struct Turn<'a, T>(&'a Lane<T>);

impl<T> Lane<T> {
    /// The holder's waits watch for failures, so this one need not.
    #[inline]
    pub async fn enter(&self) -> Turn<'_, T> {
        while self.busy.swap(true, Ordering::Acquire) {
            next_round().await;
        }
        Turn(self)
    }
}

impl<T> Turn<'_, T> {
    #[inline]
    pub fn state(&mut self) -> &mut T {
        // SAFETY: this is the lane's only turn.
        unsafe { &mut *self.0.state.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.busy.store(false, Ordering::Release);
    }
}
