//! Polls operations until they end, backing off while none can move.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use try_lock::{Locked, TryLock};

use crate::Result;

const SPINS: u32 = 2_000;

/// How long a wait yields, and then how long it sleeps: a fraction of the time so far, up to a limit.
#[derive(Clone, Copy)]
struct Pauses {
    yield_time: Duration,
    fraction: u32,
    longest: Duration,
}

const IN_CALLS: Pauses = Pauses {
    yield_time: Duration::from_millis(2),
    fraction: 32,
    longest: Duration::from_millis(4),
};
/// Ranks that wait for init should leave the cores to those that are still starting.
const IN_INIT: Pauses = Pauses {
    yield_time: Duration::from_micros(100),
    fraction: 6,
    longest: Duration::from_millis(40),
};

/// Counts the time since any operation moved: first spin, then yield, then sleep.
pub(crate) struct Backoff {
    rounds: Cell<u32>,
    first_round: u32,
    /// From the end of the spins.
    since: Cell<Option<Instant>>,
    is_sleeping: Cell<bool>,
    pauses: Pauses,
}

impl Backoff {
    #[inline]
    pub fn new(oversubscribed: bool) -> Self {
        let first_round = if oversubscribed { SPINS } else { 0 };
        Self {
            rounds: Cell::new(first_round),
            first_round,
            since: Cell::new(None),
            is_sleeping: Cell::new(false),
            pauses: IN_CALLS,
        }
    }

    pub fn for_init() -> Self {
        Self { pauses: IN_INIT, ..Self::new(true) }
    }

    #[inline]
    pub fn reset(&self) {
        self.rounds.set(self.first_round);
        self.since.set(None);
        self.is_sleeping.set(false);
    }

    #[inline]
    pub fn is_sleeping(&self) -> bool {
        self.is_sleeping.get()
    }

    #[inline]
    fn pause(&self) {
        if self.rounds.get() < SPINS {
            self.rounds.set(self.rounds.get() + 1);
            return std::hint::spin_loop();
        }
        let (now, Pauses { yield_time, fraction, longest }) = (Instant::now(), self.pauses);
        let since = self.since.get().unwrap_or(now);
        self.since.set(Some(since));
        self.is_sleeping.set(now - since > yield_time);
        match self.is_sleeping() {
            true => std::thread::sleep(longest.min((now - since) / fraction)),
            false => std::thread::yield_now(),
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
pub(crate) fn block_on<T>(backoff: &Backoff, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => backoff.pause(),
        }
    }
}

/// Drives every future to its end, also after an error, and returns the first error.
pub(crate) async fn all(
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
    all.await;
    first_error.map_or(Ok(()), Err)
}
