//! How a communicator's calls come to fail.
//!
//! A disagreement, a timeout or an error of the system ends the communicator on every rank. A rank
//! that dies or leaves is lost, and that fails only the calls that need it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::status::{Loss, RankState};
use super::{CommState, Wait};
use crate::bootstrap::{died_during_init, short_name, timeout_error, version_error};
use crate::collective::Signature;
use crate::os::fork::{PerProcess, at_load};
use crate::{Error, ErrorKind, Result, log};

static COMMS: PerProcess<Vec<Weak<CommState>>> = PerProcess::new();

at_load!({ crate::os::at_exit(leave_all) });

/// Many programs exit without destroying their communicators, while other ranks work on.
extern "C" fn leave_all() {
    // A signal handler may call `exit` on the thread that holds the lock.
    if let Ok(comms) = COMMS.mutex().try_lock() {
        comms.iter().filter_map(Weak::upgrade).for_each(|comm| comm.end());
    }
}

pub(super) fn leave_at_exit(comm: &Arc<CommState>) {
    let mut comms = COMMS.lock();
    comms.retain(|comm| comm.strong_count() > 0);
    comms.push(Arc::downgrade(comm));
}

impl CommState {
    /// The error that ended this communicator, here or on another rank.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.error.get().is_some() || self.failure().is_set() {
            true => Err(self.first_error()),
            false => Ok(()),
        }
    }

    #[cold]
    fn first_error(&self) -> Error {
        self.error.get_or_init(|| self.failure().read().unwrap_or_else(version_error)).clone()
    }

    /// The error of this rank's first call that needed a lost rank.
    #[inline]
    pub fn check_losses(&self) -> Result<()> {
        self.first_loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the communicator on every rank. Returns its first error, which may be an earlier one.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let first = self.error.get_or_init(|| {
            log::warn(format_args!("{self}: {error}"));
            let own = error.for_peers(self.rank);
            self.failure().write(&own);
            self.heartbeats.announce(self);
            // Another rank may have failed first, and all must report one kind and rank.
            let first = self.failure().read().unwrap_or(own);
            let is_same_kind = first.kind() == error.kind() || error.kind() == ErrorKind::Aborted;
            if is_same_kind { error.with_rank(first.rank()) } else { first }
        });
        first.clone()
    }

    fn fail_locally(&self, error: Error) -> Error {
        self.error.get_or_init(|| error).clone()
    }

    /// Ends the communicator on this rank alone: others fail only if they still need it.
    #[cold]
    pub fn fail_and_leave(&self, error: Error) -> Error {
        let first = self.fail_locally(error);
        self.leave();
        first
    }

    pub fn abort(&self) {
        if !self.is_inherited_by_fork() {
            self.is_aborted.store(true, Ordering::SeqCst);
            self.fail_and_leave(Error::new(
                ErrorKind::Aborted,
                "the communicator was aborted or revoked",
            ));
        }
    }

    /// A function that aborts this communicator, for another thread.
    pub fn aborter(self: &Arc<Self>) -> impl Fn() + Send + use<> {
        let comm = self.clone();
        move || comm.abort()
    }

    pub fn was_aborted(&self) -> bool {
        self.is_aborted.load(Ordering::SeqCst)
    }

    pub fn leave(&self) {
        if !self.is_inherited_by_fork() && self.status(self.rank).state() != RankState::Left {
            self.status(self.rank).set_state(RankState::Left);
            self.heartbeats.announce(self);
            self.heartbeats.end_data_streams();
        }
    }

    /// Leaves for good: this rank will take part in no shrink or grow either.
    pub fn end(&self) {
        if !self.is_inherited_by_fork() {
            self.status(self.rank).has_ended.store(true, Ordering::Release);
            self.leave();
            // `leave` announces nothing if the rank had left before.
            self.heartbeats.announce(self);
        }
    }

    /// Whether `peer` will never make another call. This may read `/proc`, so it is slow.
    pub fn is_gone(&self, peer: usize) -> bool {
        match self.status(peer).state() {
            RankState::Left | RankState::Died | RankState::Unreachable => true,
            _ => self.local_rank(peer).is_some() && self.process_has_ended(peer),
        }
    }

    /// For a rank of this node, whether it has left or not. This reads `/proc`.
    pub fn process_has_ended(&self, peer: usize) -> bool {
        let ranks = &self.rank_table.ranks;
        if peer == self.rank || ranks[self.rank].process.can_see(&ranks[peer].process) {
            return self.rank_table.sees_dead(peer);
        }
        let watched = self.liveness_lock.as_ref().zip(self.local_rank(peer));
        self.status(peer).state() != RankState::Joining
            && watched
                .is_some_and(|(liveness_lock, local_rank)| liveness_lock.is_released_by(local_rank))
    }

    /// Whether `peer` is gone without having left. This may read `/proc`.
    pub fn has_died(&self, peer: usize) -> bool {
        self.is_gone(peer) && self.status(peer).state() != RankState::Left
    }

    /// Whether `peer` can no longer take part in a shrink. This may read `/proc`.
    pub fn has_ended(&self, peer: usize) -> bool {
        self.status(peer).has_ended.load(Ordering::Acquire)
            || self.local_rank(peer).is_some() && self.process_has_ended(peer)
    }

    pub fn is_unreachable(&self, peer: usize) -> bool {
        self.status(peer).state() == RankState::Unreachable
    }

    /// Whether `peer` has given up the collective of `wait`, or an earlier one, for a lost rank.
    pub fn has_given_up(&self, peer: usize, wait: &Wait) -> bool {
        let limit = self.status(peer).gave_up[wait.domain as usize].load(Ordering::Acquire);
        wait.peer.is_none() && (1..=wait.number + 1).contains(&limit)
    }

    /// Gives up a call that needs `peer`, tells the other ranks so, and returns the call's error.
    #[cold]
    pub fn fail_call_for_lost_peer(&self, peer: usize, wait: &Wait) -> Error {
        // A peer that failed and then left has published the real cause.
        if let Err(error) = self.check() {
            return error;
        }
        let (own, theirs) = (self.status(self.rank), self.status(peer));
        let is_gone_by_itself =
            theirs.loss().is_none() || wait.peer.is_some() && self.has_died(peer);
        let loss = theirs
            .loss()
            .filter(|_| !is_gone_by_itself)
            .unwrap_or(Loss { rank: peer, state: theirs.state() });
        own.record_loss(loss);
        if wait.peer.is_none() {
            own.gave_up[wait.domain as usize].store(wait.number + 1, Ordering::Release);
        }
        self.heartbeats.announce(self);
        let message = match (loss.state, is_gone_by_itself || wait.peer.is_none()) {
            (RankState::Unreachable, true) => format!(
                "rank {} is unreachable: its node acknowledged nothing within COMM_LINK_TIMEOUT",
                loss.rank
            ),
            // A rank that fails during init may be unable to publish which rank it has lost.
            _ if wait.signature == Signature::INIT => {
                let others = self.peers().filter(|rank| *rank != loss.rank && self.has_died(*rank));
                let others: String =
                    others.map(|rank| format!(", and so did rank {rank}")).collect();
                format!("{}{others}", died_during_init(loss.rank))
            }
            (_, true) => format!("{loss} before it finished {wait}"),
            (_, false) => format!("rank {peer} gave up before it finished {wait}, because {loss}"),
        };
        log::warn(format_args!("{self}: {message}"));
        let error = Error::lost(loss.rank, message);
        self.first_loss.get_or_init(|| error.clone());
        error
    }

    /// Names the ranks that never entered the call, or else the one that was `awaited`.
    pub fn timeout_error(&self, wait: &Wait, awaited: usize) -> Error {
        if wait.peer == Some(self.rank) {
            let message = format!(
                "{wait} of rank {} with itself found no match within {:?}; put both calls in one group",
                self.rank,
                self.timeout()
            );
            return Error::new(ErrorKind::Timeout, message);
        }
        timeout_error(&self.missing_ranks(wait, awaited), wait, self.timeout())
    }
}

impl std::fmt::Display for CommState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of communicator {}", self.rank, short_name(self.rank_table.comm_hash))
    }
}

impl Drop for CommState {
    fn drop(&mut self) {
        self.end();
    }
}
