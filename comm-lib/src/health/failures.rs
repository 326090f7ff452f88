//! How a communicator's calls come to fail.
//!
//! A disagreement, a timeout or an error of the system ends the communicator on every rank. A rank
//! that dies or leaves is lost, and that fails only the calls that need it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::header::Header;
use super::status::{Domain, FirstFailing, Loss, RankState};
use super::{CommState, Wait};
use crate::bootstrap::{died_during_init, name_ranks, short_name, timeout_error, version_error};
use crate::collective::Signature;
use crate::os::fork::{PerProcess, at_load};
use crate::{Error, ErrorKind, Result, log};

static COMMS: PerProcess<Vec<Weak<CommState>>> = PerProcess::new();

at_load!({ crate::os::at_exit(leave_all) });

/// Many programs exit without destroying their communicators, while other ranks work on.
extern "C" fn leave_all() {
    // A signal handler may call `exit` on the thread that holds a lock.
    if let Ok(comms) = COMMS.mutex().try_lock() {
        let is_free = |comm: &Arc<CommState>| {
            comm.membership.as_ref().is_none_or(|it| it.links.can_be_locked())
        };
        comms.iter().filter_map(Weak::upgrade).filter(is_free).for_each(|comm| comm.end());
    }
}

pub(super) fn leave_at_exit(comm: &Arc<CommState>) {
    let mut comms = COMMS.lock();
    comms.retain(|comm| comm.strong_count() > 0);
    comms.push(Arc::downgrade(comm));
}

pub(super) fn unreachable(rank: usize) -> String {
    format!("rank {rank} is unreachable: its node acknowledged nothing within COMM_LINK_TIMEOUT")
}

impl CommState {
    /// The error that ended this communicator, here or on another rank.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.error.get().is_some()
            || self.failure().is_set()
            || self.remote_failure().is_some()
        {
            true => Err(self.first_error()),
            false => Ok(()),
        }
    }

    #[inline]
    fn remote_failure(&self) -> Option<&Error> {
        self.membership.as_ref()?.gossip.failure.get()
    }

    #[cold]
    fn first_error(&self) -> Error {
        let published = || self.failure().read().or_else(|| self.remote_failure().cloned());
        self.error.get_or_init(|| published().unwrap_or_else(version_error)).clone()
    }

    fn first_failing(&self) -> &FirstFailing {
        &self.header.at::<Header>(0).first_failing
    }

    /// Tells the other nodes this rank's state. It repeats any local rank's failure, or a peer could
    /// learn that this rank has left before it learns why.
    fn announce(&self) {
        let Some(membership) = &self.membership else { return };
        membership.announce(&self.own_status().record(self.rank), |gossip| {
            self.failure().read().inspect(|error| _ = gossip.failure.set(error.clone()));
            gossip.first_failing.merge(self.own_first_failing.codes());
        });
    }

    /// Makes collective `number` and all later ones fail on every rank, because of this one.
    fn give_up_from(&self, domain: Domain, number: u64) {
        let cause = self.own_status().loss().map_or(RankState::Left, |loss| loss.state);
        for first_failing in [self.first_failing(), &self.own_first_failing] {
            first_failing.lower(domain, number, self.rank, cause);
        }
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
            self.failure().write(self.remote_failure().unwrap_or(&own));
            self.announce();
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
        if !self.is_inherited_by_fork() && self.own_status().state() != RankState::Left {
            // The node's other ranks may not have heard of the failure that makes this one leave.
            self.remote_failure().inspect(|error| self.failure().write(error));
            self.own_status().set_state(RankState::Left);
            for domain in Domain::ALL {
                self.give_up_from(
                    domain,
                    self.own_status().entered[domain as usize].load(Ordering::Relaxed),
                );
            }
            self.announce();
            self.membership.iter().for_each(|membership| membership.end_data_streams());
        }
    }

    /// Leaves for good: this rank will take part in no shrink or grow either.
    pub fn end(&self) {
        if !self.is_inherited_by_fork() && !self.own_status().has_ended.swap(true, Ordering::AcqRel)
        {
            self.leave();
            // `leave` announces nothing if the rank had left before.
            self.announce();
        }
    }

    /// Whether `peer` will never make another call. This may read `/proc`, so it is slow.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.status(peer).state().is_gone()
            || self.local_rank(peer).is_some() && self.process_has_ended(peer)
    }

    /// For a rank of this node, whether it has left or not. This reads `/proc`.
    pub fn process_has_ended(&self, peer: usize) -> bool {
        if peer == self.rank || self.rank_table.can_see(peer) {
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

    fn known_cause_of_failure(&self, wait: &Wait) -> Option<usize> {
        let remote = self.membership.as_ref().map(|membership| &membership.gossip.first_failing);
        remote
            .into_iter()
            .chain([self.first_failing()])
            .find_map(|it| it.rank_for(wait.domain, wait.number))
    }

    /// Fails if another rank has given up the host collective that this one has just finished.
    pub fn check_last_collective(&self, signature: Signature) -> Result<()> {
        let number = self.own_status().entered[Domain::Host as usize].load(Ordering::Relaxed) - 1;
        let wait = Wait { domain: Domain::Host, signature, number, peer: None };
        self.known_cause_of_failure(&wait)
            .map_or(Ok(()), |rank| Err(self.fail_call_for_lost_peer(rank, &wait)))
    }

    /// A rank that has gone or given up, and without which the collective of `wait` cannot finish.
    /// `round` counts the calls for one wait, each of which looks at some more ranks in `/proc`.
    pub fn lost_rank_of_collective(&self, wait: &Wait, round: usize) -> Option<usize> {
        const RANKS_IN_A_ROUND: usize = 64;
        self.known_cause_of_failure(wait).or_else(|| {
            // With several nodes, the gossip has found what follows.
            if self.is_multi_node() {
                return None;
            }
            let first = round % self.size.div_ceil(RANKS_IN_A_ROUND) * RANKS_IN_A_ROUND;
            let gone =
                self.peers().skip(first).take(RANKS_IN_A_ROUND).find(|it| self.is_gone(*it))?;
            // No rank finishes a collective before all have entered it. So while a live rank has
            // not entered, a rank that is gone cannot have done its part.
            self.ranks_not_entered(wait).into_iter().any(|rank| !self.is_gone(rank)).then_some(gone)
        })
    }

    /// Gives up a call that needs `peer`, tells the other ranks so, and returns the call's error.
    #[cold]
    pub fn fail_call_for_lost_peer(&self, peer: usize, wait: &Wait) -> Error {
        // A peer that failed and then left has published the real cause.
        if let Err(error) = self.check() {
            return error;
        }
        let (own, theirs) = (self.own_status(), self.status(peer));
        let is_gone_by_itself =
            theirs.loss().is_none() || wait.peer.is_some() && self.has_died(peer);
        let loss = theirs
            .loss()
            .filter(|_| !is_gone_by_itself)
            .unwrap_or(Loss { rank: peer, state: theirs.state() });
        own.record_loss(loss);
        if wait.peer.is_none() {
            self.give_up_from(wait.domain, wait.number);
        }
        self.announce();
        let message = match (loss.state, is_gone_by_itself || wait.peer.is_none()) {
            (RankState::Unreachable, true) => unreachable(loss.rank),
            // A rank that fails during init may be unable to publish which rank it has lost.
            _ if wait.signature == Signature::INIT => {
                let others = self.peers().filter(|rank| *rank != loss.rank && self.has_died(*rank));
                match &Vec::from_iter(others)[..] {
                    [] => died_during_init(loss.rank).to_string(),
                    others => format!(
                        "{}, and so did {}",
                        died_during_init(loss.rank),
                        name_ranks(others)
                    ),
                }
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
