//! Polls operations until they end, backing off while none can move.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::Result;

const SPINS: u32 = 2_000;
const YIELDS: u32 = 2_000;
const LONGEST_NAP_MICROS: u32 = 4_000;

/// Counts the rounds since any operation moved: first spin, then yield, then sleep.
pub(crate) struct Pace {
    idle: Cell<u32>,
    first_round: u32,
}

impl Pace {
    pub fn new(crowded: bool) -> Self {
        let first_round = if crowded { SPINS } else { 0 };
        Self { idle: Cell::new(first_round), first_round }
    }

    #[inline]
    pub fn moved(&self) {
        self.idle.set(self.first_round);
    }

    #[inline]
    fn rest(&self) {
        let idle = self.idle.get();
        self.idle.set(idle.saturating_add(1));
        match idle.checked_sub(SPINS + YIELDS) {
            None if idle < SPINS => std::hint::spin_loop(),
            None => std::thread::yield_now(),
            Some(naps) => {
                std::thread::sleep(Duration::from_micros(naps.min(LONGEST_NAP_MICROS).into()))
            }
        }
    }
}

/// Lets the thread's other operations run.
pub(crate) async fn next_round() {
    let mut polled = false;
    std::future::poll_fn(|_| match std::mem::replace(&mut polled, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await
}

#[inline]
pub(super) fn block_on<T>(pace: &Pace, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => pace.rest(),
        }
    }
}

/// Runs two futures side by side, until both have ended or one has failed.
pub(super) async fn both(
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut first, mut second, mut ended) = (pin!(first), pin!(second), [false; 2]);
    std::future::poll_fn(|context| {
        ended[0] = ended[0] || first.as_mut().poll(context)?.is_ready();
        ended[1] = ended[1] || second.as_mut().poll(context)?.is_ready();
        if ended == [true; 2] { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}

/// Drives every future to its end, also after an error, and returns the first error.
pub(crate) fn block_on_all(
    pace: &Pace,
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
    block_on(pace, all);
    first_error.map_or(Ok(()), Err)
}
