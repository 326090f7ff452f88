//! Polls operations until they end, backing off while none can move.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use try_lock::{Locked, TryLock};

use crate::Result;

const SPINS: u32 = 2_000;

const YIELD_TIME: Duration = Duration::from_millis(2);
/// Ranks that wait for init should leave the cores to those that are still starting.
const YIELD_TIME_IN_INIT: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// A blocked wait still has to watch for failures. It does so less often as it goes on.
const BLOCK_TIMES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(200)];

/// Counts the time since any operation moved: first spin, then yield, then sleep or block.
pub(crate) struct Backoff {
    rounds: Cell<u32>,
    first_round: u32,
    yield_time: Duration,
    /// From the end of the spins.
    since: Cell<Option<Instant>>,
    is_sleeping: Cell<bool>,
    has_blocked: Cell<bool>,
    /// The operations that this thread drives beside any one.
    others: Cell<usize>,
}

impl Backoff {
    #[inline]
    pub fn new(oversubscribed: bool) -> Self {
        let first_round = if oversubscribed { SPINS } else { 0 };
        Self {
            rounds: Cell::new(first_round),
            first_round,
            yield_time: YIELD_TIME,
            since: Cell::new(None),
            is_sleeping: Cell::new(false),
            has_blocked: Cell::new(false),
            others: Cell::new(0),
        }
    }

    pub fn for_init() -> Self {
        Self { yield_time: YIELD_TIME_IN_INIT, ..Self::new(true) }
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

    /// For a wait that the kernel can end. If the thread would sleep and has nothing else to do,
    /// `block` waits for at most the given time instead. It returns false if it cannot.
    #[inline]
    pub fn block_with(&self, block: impl FnOnce(Duration) -> bool) {
        if self.is_sleeping() && self.others.get() == 0 {
            let waited = self.since.get().map_or(Duration::ZERO, |since| since.elapsed());
            self.has_blocked.set(block((waited / 4).clamp(BLOCK_TIMES[0], BLOCK_TIMES[1])));
        }
    }

    #[inline]
    fn pause(&self) {
        if self.rounds.get() < SPINS {
            self.rounds.set(self.rounds.get() + 1);
            return std::hint::spin_loop();
        }
        let now = Instant::now();
        let since = self.since.get().unwrap_or(now);
        self.since.set(Some(since));
        self.is_sleeping.set(now - since > self.yield_time);
        if !self.is_sleeping() {
            std::thread::yield_now();
        } else if !self.has_blocked.take() {
            // Each sleep is about a microsecond longer than the last.
            let micros = (2 * (now - since).as_micros() as u64).isqrt();
            std::thread::sleep(LONGEST_SLEEP.min(Duration::from_micros(micros)));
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
    backoff: &Backoff,
    futures: impl Iterator<Item = impl Future<Output = Result<()>>>,
) -> Result<()> {
    let mut running: Vec<_> = futures.map(Box::pin).collect();
    let mut beside = running.len().saturating_sub(1);
    backoff.others.update(|others| others + beside);
    let mut first_error = None;
    let all = std::future::poll_fn(|context| {
        running.retain_mut(|future| match future.as_mut().poll(context) {
            Poll::Pending => true,
            Poll::Ready(result) => {
                first_error = first_error.take().or(result.err());
                false
            }
        });
        let ended = beside - running.len().saturating_sub(1);
        backoff.others.update(|others| others - ended);
        beside -= ended;
        if running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    });
    all.await;
    first_error.map_or(Ok(()), Err)
}
