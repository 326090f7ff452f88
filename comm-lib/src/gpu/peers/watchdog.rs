//! Carries news both ways while kernels run: the time and peers' failures to this rank's kernels,
//! and what those wait for or why they gave up to the peers.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::gpu::alert_that_stream_is_held;
use crate::gpu::device::Pinned;
use crate::gpu::layout::{Board, COLLECTIVE_LANE, MAX_RANKS, Status, fault};
use crate::signature::Signature;
use crate::team::{Plane, Team, Timer, Wait};
use crate::thread::Background;
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// A kernel that has not been seen spinning for this long has stopped.
const SPINNING_MS: u64 = 250;

/// What the host and the kernels share.
pub(in crate::gpu) struct Signals {
    pub(super) team: Arc<Team>,
    pub(super) status: Arc<Pinned<Status>>,
    pub(super) board: Option<Arc<Pinned<Board>>>,
}

/// The kernels' clock lags by up to an interval. And peers need two to say where they are.
fn kernels_timeout_ms(timeout: Duration) -> u64 {
    timeout.max(2 * INTERVAL).saturating_add(INTERVAL).as_millis().try_into().unwrap_or(u64::MAX)
}

fn wait_in(lane: usize, signature: u64, number: u64) -> Wait {
    let peer = (lane != COLLECTIVE_LANE).then_some(lane % MAX_RANKS);
    Wait { plane: Plane::Stream, signature: Signature(signature), number, peer }
}

impl Signals {
    /// The error that ended the communicator, a kernel's included.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.status.fault.load(Acquire) {
            fault::NONE | fault::STOPPED => self.team.check(),
            fault => self.team.check().and_then(|()| Err(self.fail(fault))),
        }
    }

    /// Makes waiting kernels give up, and end.
    pub fn release(&self) {
        self.status.released.store(1, SeqCst);
        self.stop();
    }

    fn stop(&self) {
        self.status.stop.store(1, SeqCst);
        self.board.iter().for_each(|board| board.bells[self.team.rank].store(0, SeqCst));
    }

    /// All later calls are queued behind the one that is held, so the rank leaves.
    fn lose(&self, peer: usize, wait: &Wait) -> Error {
        self.team.fail_and_leave(self.team.lose(peer, wait))
    }

    #[cold]
    fn fail(&self, fault: u32) -> Error {
        let (team, status) = (&self.team, &self.status);
        let peer = status.peer.load(Relaxed) as usize;
        let wait = wait_in(
            status.lane.load(Relaxed) as usize,
            status.mine.load(Relaxed),
            status.number.load(Relaxed),
        );
        team.fail(match fault {
            fault::TIMED_OUT => team.timeout_error(&wait, peer),
            fault::PEER_GONE => return self.lose(peer, &wait),
            fault::DISAGREED => wait.signature.disagreement(
                team.rank,
                Signature(status.theirs.load(Relaxed)),
                peer,
                wait.number,
            ),
            _ => Error::usage(format!(
                "{wait} ran at the same time as another call on its communicator; with NCCL_GRAPH_MIXING_SUPPORT=0, the program must order its graphs"
            )),
        })
    }

    /// The number of the gate that the stream waits at.
    fn closed_gate(&self) -> Option<u64> {
        (self.board.as_ref()?.bells[self.team.rank].load(Acquire) != 0)
            .then(|| self.status.gate.load(Acquire))
    }

    fn waits(&self, now_ms: u64, gate: Option<u64>) -> Vec<Wait> {
        let lanes = self.status.waiting.iter().enumerate();
        let current = lanes.filter(|(_, lane)| {
            now_ms - lane.seen_ms.load(Acquire).min(now_ms) < SPINNING_MS
                || Some(lane.gate.load(Acquire)) == gate
        });
        current
            .map(|(index, lane)| {
                wait_in(index, lane.signature.load(Relaxed), lane.number.load(Relaxed))
            })
            .collect()
    }

    /// The ranks that a closed gate waits for.
    fn awaited(&self, wait: &Wait) -> Vec<usize> {
        let arrivals =
            |rank: usize| self.board.as_ref().map(|board| board.arrivals[rank].load(Acquire));
        wait.peer.map_or_else(
            || {
                self.team
                    .peers()
                    .filter(|peer| arrivals(*peer) < arrivals(self.team.rank))
                    .collect()
            },
            |peer| vec![peer],
        )
    }
}

struct Watchdog {
    signals: Arc<Signals>,
    started: Instant,
    waits: Vec<(Wait, Timer)>,
    has_told_of_failure: bool,
    /// The gate that was closed at the last look, and since when.
    gate: Option<(u64, Instant)>,
}

pub(super) fn start(signals: Arc<Signals>) -> Result<Background> {
    let mut watchdog = Watchdog {
        signals,
        started: Instant::now(),
        waits: Vec::new(),
        has_told_of_failure: false,
        gate: None,
    };
    watchdog.look();
    Background::start(c"comm-watchdog", move || {
        watchdog.look();
        INTERVAL
    })
}

impl Watchdog {
    fn look(&mut self) {
        let signals = self.signals.clone();
        let (team, status) = (&signals.team, &signals.status);
        let now_ms = self.started.elapsed().as_millis() as u64 + SPINNING_MS;
        status.timeout_ms.store(kernels_timeout_ms(team.timeout()), Relaxed);
        status.now_ms.store(now_ms, Relaxed);
        let gone =
            team.peers().filter(|peer| team.is_gone(*peer)).fold(0, |gone, peer| gone | 1 << peer);
        let were_gone = status.gone.swap(gone, SeqCst);

        let gate = signals.closed_gate();
        let waits = signals.waits(now_ms, gate);
        waits
            .iter()
            .filter(|wait| wait.peer.is_none())
            .for_each(|wait| team.enter(Plane::Stream, wait.number));
        self.update_waits(waits);

        match self.gate.filter(|(earlier, _)| Some(*earlier) == gate) {
            Some((_, since)) => self.watch_gate(were_gone, since),
            None => self.gate = gate.map(|gate| (gate, Instant::now())),
        }
        if let Err(error) = signals.check() {
            signals.stop();
            let is_held = status.fault.load(Acquire) != fault::NONE && !team.was_aborted();
            if is_held && !std::mem::replace(&mut self.has_told_of_failure, true) {
                alert_that_stream_is_held(team, &error);
            }
        }
    }

    fn update_waits(&mut self, waits: Vec<Wait>) {
        let team = &self.signals.team;
        for (ended, _) in self.waits.extract_if(.., |(wait, _)| !waits.contains(wait)) {
            team.remove_wait(&ended);
        }
        for wait in waits {
            match self.waits.iter_mut().find(|(known, _)| *known == wait) {
                Some((_, timer)) => timer.warn_if_due(wait, || team.absent_from(&wait)),
                None => {
                    team.add_wait(wait);
                    self.waits.push((wait, team.start_timer()));
                }
            }
        }
    }

    /// A kernel that is not running cannot give up, so the host decides for it.
    fn watch_gate(&self, gone: u32, since: Instant) {
        let (signals, team) = (&self.signals, &self.signals.team);
        let awaited = || {
            self.waits.iter().flat_map(|(wait, _)| {
                signals.awaited(wait).into_iter().map(move |peer| (wait, peer))
            })
        };
        if let Some((wait, peer)) = awaited().find(|(_, peer)| gone >> peer & 1 == 1) {
            signals.lose(peer, wait);
        } else if let Some((wait, peer)) =
            awaited().next().filter(|_| since.elapsed() > team.timeout())
        {
            team.fail(team.timeout_error(wait, peer));
        }
    }
}
