//! The step of the monitor that connects running kernels to the host. It gives them the time and the peers'
//! failures, and publishes what they wait for and why they gave up.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::bootstrap::{WaitTimer, name_ranks};
use crate::collective::Signature;
use crate::gpu::device::Pinned;
use crate::gpu::layout::{
    COLLECTIVE_QUEUE, DISAGREED, HostStatus, NO_FAULT, PEER_GONE, STOPPED, TIMED_OUT, WaitFlags,
};
use crate::gpu::warn_that_stream_is_held;
use crate::health::{CommState, Domain, Wait};
use crate::os::monitor::Watch;
use crate::tuning::gpu::MAX_P2P_RANKS;
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// A kernel that has not been seen spinning for this long has stopped.
const SPINNING_MS: u64 = 250;

/// The pinned memory through which the host and the kernels signal each other.
pub(in crate::gpu) struct KernelSignals {
    pub(super) comm: Arc<CommState>,
    pub(super) status: Arc<Pinned<HostStatus>>,
    pub(super) wait_flags: Option<Arc<Pinned<WaitFlags>>>,
}

/// The kernels' clock lags by up to one interval, and peers need two to publish their progress.
fn kernels_timeout_ms(timeout: Duration) -> u64 {
    timeout.max(2 * INTERVAL).saturating_add(INTERVAL).as_millis().try_into().unwrap_or(u64::MAX)
}

fn wait_in(queue: usize, signature: u64, number: u64) -> Wait {
    let peer = (queue != COLLECTIVE_QUEUE).then_some(queue % MAX_P2P_RANKS);
    Wait { domain: Domain::Stream, signature: Signature::from_word(signature), number, peer }
}

impl KernelSignals {
    /// Returns the error that ended the communicator, which may be a kernel's fault.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.status.fault.load(Acquire) {
            NO_FAULT | STOPPED => self.comm.check(),
            fault => self.comm.check().and_then(|()| Err(self.fail(fault))),
        }
    }

    /// Makes waiting kernels give up, and end.
    pub fn release(&self) {
        self.status.released.store(1, SeqCst);
        self.stop();
    }

    fn stop(&self) {
        self.status.stop.store(1, SeqCst);
        self.wait_flags
            .iter()
            .for_each(|wait_flags| wait_flags.flags[self.comm.rank].store(0, SeqCst));
    }

    /// All later calls are queued behind the held one, so the rank leaves the communicator.
    fn fail_call_for_lost_peer(&self, peer: usize, wait: &Wait) -> Error {
        self.comm.fail_and_leave(self.comm.fail_call_for_lost_peer(peer, wait))
    }

    #[cold]
    fn fail(&self, fault: u32) -> Error {
        let (comm, status) = (&self.comm, &self.status);
        let peer = status.peer.load(Relaxed) as usize;
        let wait = wait_in(
            status.queue.load(Relaxed) as usize,
            status.mine.load(Relaxed),
            status.number.load(Relaxed),
        );
        comm.fail(match fault {
            TIMED_OUT => comm.timeout_error(&wait, peer),
            PEER_GONE => return self.fail_call_for_lost_peer(peer, &wait),
            DISAGREED => wait.signature.disagreement(
                comm.rank,
                Signature::from_word(status.theirs.load(Relaxed)),
                peer,
                wait.number,
            ),
            _ => Error::usage(format!(
                "{wait} ran at the same time as another call on its communicator; with NCCL_GRAPH_MIXING_SUPPORT=0, the program must order its graphs"
            )),
        })
    }

    /// The number of the stream wait that holds the stream, if one does.
    fn current_stream_wait(&self) -> Option<u64> {
        (self.wait_flags.as_ref()?.flags[self.comm.rank].load(Acquire) != 0)
            .then(|| self.status.stream_wait.load(Acquire))
    }

    fn waits(&self, now_ms: u64, stream_wait: Option<u64>) -> Vec<Wait> {
        let queues = self.status.waiting.iter().enumerate();
        let current = queues.filter(|(_, queue)| {
            now_ms - queue.seen_ms.load(Acquire).min(now_ms) < SPINNING_MS
                || Some(queue.stream_wait.load(Acquire)) == stream_wait
        });
        current
            .map(|(index, queue)| {
                wait_in(index, queue.signature.load(Relaxed), queue.number.load(Relaxed))
            })
            .collect()
    }

    /// The ranks that the current stream wait is for.
    fn awaited(&self, wait: &Wait) -> Vec<usize> {
        let arrivals = |rank: usize| {
            self.wait_flags.as_ref().map(|wait_flags| wait_flags.arrivals[rank].load(Acquire))
        };
        wait.peer.map_or_else(
            || {
                self.comm
                    .peers()
                    .filter(|peer| arrivals(*peer) < arrivals(self.comm.rank))
                    .collect()
            },
            |peer| vec![peer],
        )
    }
}

struct Watchdog {
    signals: Arc<KernelSignals>,
    started: Instant,
    waits: Vec<(Wait, WaitTimer)>,
    has_reported_failure: bool,
    /// The stream wait that held the stream at the last poll, and since when.
    stream_wait: Option<(u64, Instant)>,
}

pub(super) fn start(signals: Arc<KernelSignals>) -> Result<Watch> {
    let mut watchdog = Watchdog {
        signals,
        started: Instant::now(),
        waits: Vec::new(),
        has_reported_failure: false,
        stream_wait: None,
    };
    watchdog.poll();
    Watch::start(move |_| {
        watchdog.poll();
        Some(INTERVAL)
    })
}

impl Watchdog {
    fn poll(&mut self) {
        let signals = self.signals.clone();
        let (comm, status) = (&signals.comm, &signals.status);
        let now_ms = self.started.elapsed().as_millis() as u64 + SPINNING_MS;
        status.timeout_ms.store(kernels_timeout_ms(comm.timeout()), Relaxed);
        status.now_ms.store(now_ms, Relaxed);
        let gone =
            comm.peers().filter(|peer| comm.is_gone(*peer)).fold(0, |gone, peer| gone | 1 << peer);
        let were_gone = status.gone.swap(gone, SeqCst);

        let stream_wait = signals.current_stream_wait();
        let waits = signals.waits(now_ms, stream_wait);
        waits
            .iter()
            .filter(|wait| wait.peer.is_none())
            .for_each(|wait| comm.enter(Domain::Stream, wait.number));
        self.update_waits(waits);

        match self.stream_wait.filter(|(earlier, _)| Some(*earlier) == stream_wait) {
            Some((_, since)) => self.watch_stream_wait(were_gone, since),
            None => self.stream_wait = stream_wait.map(|stream_wait| (stream_wait, Instant::now())),
        }
        if let Err(error) = signals.check() {
            signals.stop();
            let is_held = status.fault.load(Acquire) != NO_FAULT && !comm.was_aborted();
            if is_held && !std::mem::replace(&mut self.has_reported_failure, true) {
                warn_that_stream_is_held(comm, &error);
            }
        }
    }

    fn update_waits(&mut self, waits: Vec<Wait>) {
        let comm = &self.signals.comm;
        for (ended, _) in self.waits.extract_if(.., |(wait, _)| !waits.contains(wait)) {
            comm.remove_wait(&ended);
        }
        for wait in waits {
            match self.waits.iter_mut().find(|(known, _)| *known == wait) {
                Some((_, timer)) => {
                    timer.warn_if_due(wait, || name_ranks(&comm.ranks_not_entered(&wait)))
                }
                None => {
                    comm.add_wait(wait);
                    self.waits.push((wait, comm.start_timer()));
                }
            }
        }
    }

    /// No kernel runs during a stream wait, so the host must detect a lost peer or a timeout.
    fn watch_stream_wait(&self, gone: u32, since: Instant) {
        let (signals, comm) = (&self.signals, &self.signals.comm);
        let awaited = || {
            self.waits.iter().flat_map(|(wait, _)| {
                signals.awaited(wait).into_iter().map(move |peer| (wait, peer))
            })
        };
        if let Some((wait, peer)) = awaited().find(|(_, peer)| gone >> peer & 1 == 1) {
            signals.fail_call_for_lost_peer(peer, wait);
        } else if let Some((wait, peer)) =
            awaited().next().filter(|_| since.elapsed() > comm.timeout())
        {
            comm.fail(comm.timeout_error(wait, peer));
        }
    }
}
