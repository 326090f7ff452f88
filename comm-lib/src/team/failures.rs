//! How a communicator's calls come to fail.
//!
//! A disagreement, a timeout or an error of the system ends the communicator on every rank. A rank
//! that dies or leaves is lost, and that fails only the calls that need it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::progress::{Fate, Loss};
use super::timer::timeout_error;
use super::{Team, Wait, died_in_the_start, short_name};
use crate::fork::{PerProcess, at_load};
use crate::signature::Signature;
use crate::{Error, ErrorKind, Result, log};

static TEAMS: PerProcess<Vec<Weak<Team>>> = PerProcess::new();

at_load!({
    // SAFETY: the C library runs the handler before it unloads this one.
    unsafe { libc::atexit(leave_all) }
});

/// Many programs exit without destroying their communicators, while other ranks work on.
extern "C" fn leave_all() {
    // A signal handler may call `exit` on the thread that holds the lock.
    if let Ok(teams) = TEAMS.mutex().try_lock() {
        teams.iter().filter_map(Weak::upgrade).for_each(|team| team.end());
    }
}

pub(super) fn leave_at_exit(team: &Arc<Team>) {
    let mut teams = TEAMS.lock();
    teams.retain(|team| team.strong_count() > 0);
    teams.push(Arc::downgrade(team));
}

impl Team {
    /// The error that ended this communicator, here or on another rank.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Some(error) = self.error.get() {
            return Err(error.clone());
        }
        match self.segment.failure().read() {
            None => Ok(()),
            Some(text) => Err(self.fail_locally(Error::new(ErrorKind::Remote, text))),
        }
    }

    /// The error of this rank's first call that needed a lost rank.
    #[inline]
    pub fn check_losses(&self) -> Result<()> {
        self.first_loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the communicator on every rank. The first error stands, and is returned.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let first = self.error.get_or_init(|| {
            log::warn(format_args!("{self}: {error}"));
            self.segment.failure().write(self.rank, &error);
            self.control.announce(self);
            error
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
        if !self.is_a_forked_copy() {
            self.is_aborted.store(true, Ordering::SeqCst);
            self.fail_and_leave(Error::new(
                ErrorKind::Aborted,
                "the communicator was aborted or revoked",
            ));
        }
    }

    pub fn was_aborted(&self) -> bool {
        self.is_aborted.load(Ordering::SeqCst)
    }

    pub fn leave(&self) {
        if !self.is_a_forked_copy() && self.presence(self.rank).fate() != Fate::Left {
            self.presence(self.rank).set_fate(Fate::Left);
            self.control.announce(self);
            self.control.end_data_streams();
        }
    }

    /// Leaves for good: this rank will take part in no shrink or grow either.
    pub fn end(&self) {
        if !self.is_a_forked_copy() {
            self.presence(self.rank).has_ended.store(true, Ordering::Release);
            self.leave();
            // It may have left before.
            self.control.announce(self);
        }
    }

    /// Whether `peer` will never make another call. This may read `/proc`, so it is slow.
    pub fn is_gone(&self, peer: usize) -> bool {
        match self.presence(peer).fate() {
            Fate::Left | Fate::Died | Fate::Unreachable => true,
            _ => self.place(peer).is_some() && self.process_has_ended(peer),
        }
    }

    /// For a rank of this machine, also one that has left. This is as slow.
    pub fn process_has_ended(&self, peer: usize) -> bool {
        let seats = &self.roster.seats;
        if peer == self.rank || seats[self.rank].process.can_see(&seats[peer].process) {
            return self.roster.sees_dead(peer);
        }
        let watched = self.pulse.as_ref().zip(self.place(peer));
        self.presence(peer).fate() != Fate::Joining
            && watched.is_some_and(|(pulse, place)| pulse.has_stopped(place))
    }

    /// Whether `peer` went without saying so. This is as slow.
    pub fn has_died(&self, peer: usize) -> bool {
        self.is_gone(peer) && self.presence(peer).fate() != Fate::Left
    }

    /// Whether `peer` can take part in no shrink. This is as slow.
    pub fn has_ended(&self, peer: usize) -> bool {
        self.presence(peer).has_ended.load(Ordering::Acquire)
            || self.place(peer).is_some() && self.process_has_ended(peer)
    }

    pub fn is_unreachable(&self, peer: usize) -> bool {
        self.presence(peer).fate() == Fate::Unreachable
    }

    /// Whether `peer` has given up the collective of `wait`, or an earlier one, for a lost rank.
    pub fn has_given_up(&self, peer: usize, wait: &Wait) -> bool {
        let limit = self.presence(peer).gave_up[wait.plane as usize].load(Ordering::Acquire);
        wait.peer.is_none() && (1..=wait.number + 1).contains(&limit)
    }

    /// Gives up a call that needs `peer`, tells the other ranks so, and returns the call's error.
    #[cold]
    pub fn lose(&self, peer: usize, wait: &Wait) -> Error {
        // A peer that failed and then left has said why.
        if let Err(error) = self.check() {
            return error;
        }
        let (own, theirs) = (self.presence(self.rank), self.presence(peer));
        let is_gone_by_itself =
            theirs.loss().is_none() || wait.peer.is_some() && self.has_died(peer);
        let loss = theirs
            .loss()
            .filter(|_| !is_gone_by_itself)
            .unwrap_or(Loss { rank: peer, fate: theirs.fate() });
        own.note_loss(loss);
        if wait.peer.is_none() {
            own.gave_up[wait.plane as usize].store(wait.number + 1, Ordering::Release);
        }
        self.control.announce(self);
        let message = match (loss.fate, is_gone_by_itself || wait.peer.is_none()) {
            (Fate::Unreachable, true) => format!(
                "rank {} is unreachable: its machine acknowledged nothing within COMM_LINK_TIMEOUT",
                loss.rank
            ),
            // A rank that fails in the start may be unable to say which rank it has lost.
            _ if wait.signature == Signature::INIT => {
                let others = self.peers().filter(|rank| *rank != loss.rank && self.has_died(*rank));
                let others: String =
                    others.map(|rank| format!(", and so did rank {rank}")).collect();
                format!("{}{others}", died_in_the_start(loss.rank))
            }
            (_, true) => format!("{loss} before it finished {wait}"),
            (_, false) => format!("rank {peer} gave up before it finished {wait}, because {loss}"),
        };
        log::warn(format_args!("{self}: {message}"));
        let error = Error::new(ErrorKind::Remote, message);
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
        timeout_error(&self.missing_from(wait, awaited), wait, self.timeout())
    }
}

impl std::fmt::Display for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of communicator {}", self.rank, short_name(self.roster.tag))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.end();
    }
}
