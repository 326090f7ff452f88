//! Polls operations until they end, backing off while none can move.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use try_lock::{Locked, TryLock};

use crate::Result;

const SPINS: u32 = 2_000;
const YIELDS: u32 = 2_000;
const MAX_SLEEP_MICROS: u32 = 4_000;

/// Counts the rounds since any operation moved: first spin, then yield, then sleep.
pub(crate) struct Backoff {
    idle: Cell<u32>,
    first_round: u32,
}

impl Backoff {
    pub fn new(oversubscribed: bool) -> Self {
        let first_round = if oversubscribed { SPINS } else { 0 };
        Self { idle: Cell::new(first_round), first_round }
    }

    #[inline]
    pub fn reset(&self) {
        self.idle.set(self.first_round);
    }

    #[inline]
    fn pause(&self) {
        let idle = self.idle.get();
        self.idle.set(idle.saturating_add(1));
        match idle.checked_sub(SPINS + YIELDS) {
            None if idle < SPINS => std::hint::spin_loop(),
            None => std::thread::yield_now(),
            Some(sleeps) => {
                std::thread::sleep(Duration::from_micros(sleeps.min(MAX_SLEEP_MICROS).into()))
            }
        }
    }
}

/// Waits for a lock, and lets the thread's other operations run meanwhile. The holder's waits watch
/// for failures, so this one need not.
#[inline]
pub(crate) async fn lock<T>(mutex: &TryLock<T>) -> Locked<'_, T> {
    loop {
        match mutex.try_lock() {
            Some(guard) => return guard,
            None => futures_lite::future::yield_now().await,
        }
    }
}

#[inline]
pub(super) fn block_on<T>(backoff: &Backoff, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => backoff.pause(),
        }
    }
}

/// Drives every future to its end, also after an error, and returns the first error.
pub(crate) fn block_on_all(
    backoff: &Backoff,
    futures: impl Iterator<Item = impl Future<Output = Result<()>>>,
) -> Result<()> {
    let mut running: Vec<_> = futures.map(Box::pin).collect();
    let mut first_error = None;
    let all = std::future::poll_fn(|context| {
        running.retain_mut(|future| match future.as_mut().poll(context) {
            Poll::Pending => true,
            Poll::Ready(result) => {
                first_error = first_error.take().or(result.err());
                false
            }
        });
        if running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    });
    block_on(backoff, all);
    first_error.map_or(Ok(()), Err)
}
