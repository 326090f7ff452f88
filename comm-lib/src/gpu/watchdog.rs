//! Carries bad news both ways while kernels run: from peers to this rank's kernels, and from a
//! kernel that gave up to the peers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use super::arenas::Arena;
use super::layout::{Status, fault};
use crate::call::Signature;
use crate::error::Doing;
use crate::team::{Team, timeout_error};
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start(team: Arc<Team>, arena: Arc<Arena>) -> Result<Self> {
        let (running, stopped) = channel();
        let watch = move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                for peer in team.peers().filter(|peer| team.is_gone(*peer)) {
                    arena.status.gone.fetch_or(1 << peer, Ordering::Release);
                }
                if check(&team, &arena.status).is_err() {
                    return arena.status.stop.store(1, Ordering::Release);
                }
            }
        };
        let thread = std::thread::Builder::new().name("comm-watchdog".into()).spawn(watch);
        Ok(Self(Some((running, thread.doing("starting the watchdog")?))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

/// The error that ended the communicator, a kernel's included.
#[inline]
pub(super) fn check(team: &Team, status: &Status) -> Result<()> {
    match status.fault.load(Ordering::Acquire) {
        fault::NONE | fault::STOPPED => team.check(),
        fault => Err(team.fail(explain(team, status, fault))),
    }
}

#[cold]
fn explain(team: &Team, status: &Status, fault: u32) -> Error {
    let peer = status.peer.load(Ordering::Relaxed) as usize;
    let number = status.call.load(Ordering::Relaxed);
    let mine = Signature(status.mine.load(Ordering::Relaxed));
    let theirs = Signature(status.theirs.load(Ordering::Relaxed));
    let during = format!("{} #{number}", mine.name());
    match fault {
        fault::TIMED_OUT => timeout_error(&[peer], &during, team.timeout),
        // A peer that failed and then left has said why.
        fault::PEER_GONE => team.check().err().unwrap_or_else(|| team.gone_error(peer, &during)),
        fault::DISAGREED => mine.disagreement(team.rank, theirs, peer, number),
        _ => Error::usage(format!(
            "{during} ran at the same time as another call on its communicator; order graphs that use one communicator with streams or events"
        )),
    }
}
