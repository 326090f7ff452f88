//! A call in progress, and the one place where the host back end waits, so that every wait is
//! bounded.

use std::time::{Duration, Instant};

use super::executor::{Pace, next_round};
use crate::config::choices::Protocol;
use crate::signature::Signature;
use crate::team::{Noted, Plane, Team, Wait};
use crate::{Call, Error, ErrorKind, Result};

const POLLS_PER_CLOCK_READ: u32 = 32;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// News from another machine travels apart from its data, and either may come first.
const TIME_FOR_NEWS: Duration = Duration::from_millis(400);

pub(super) struct Task<'a> {
    pub team: &'a Team,
    pub plane: Plane,
    pub pace: &'a Pace,
    pub call: &'a Call,
    pub signature: Signature,
    pub number: u64,
    /// For links through shared memory.
    pub protocol: Protocol,
}

/// The part of a wait that is needed only once it has been long.
struct LongWait<'a> {
    started: Instant,
    next_check: Duration,
    suspected_since: Option<Duration>,
    noted: Option<Noted<'a>>,
}

impl<'a> Task<'a> {
    fn as_wait(&self) -> Wait {
        Wait {
            plane: self.plane,
            signature: self.signature,
            number: self.number,
            peer: self.call.operation.peer(),
        }
    }

    /// Waits until something from `peer` has `arrived`. Any failure ends the communicator.
    #[inline]
    pub async fn until(&self, peer: usize, mut arrived: impl FnMut() -> bool) -> Result<()> {
        let (mut polls, mut long) = (0u32, None);
        while !arrived() {
            next_round().await;
            polls = polls.wrapping_add(1);
            // A peer may have done its part just before it went, so look once more.
            if polls.is_multiple_of(POLLS_PER_CLOCK_READ)
                && let Some(error) = self.trouble(peer, &mut long)
            {
                return if arrived() { Ok(()) } else { Err(self.team.fail(error)) };
            }
        }
        self.pace.moved();
        Ok(())
    }

    #[cold]
    fn trouble(&self, peer: usize, long: &mut Option<LongWait<'a>>) -> Option<Error> {
        let long = long.get_or_insert_with(|| LongWait {
            started: Instant::now(),
            next_check: HEALTH_CHECK_INTERVAL,
            suspected_since: None,
            noted: None,
        });
        let waited = long.started.elapsed();
        if waited < long.next_check {
            return None;
        }
        long.next_check = waited + HEALTH_CHECK_INTERVAL;
        let (team, wait) = (self.team, self.as_wait());
        long.noted.get_or_insert_with(|| team.note(wait));
        if let Err(error) = team.check() {
            return Some(error);
        }
        match self.lost_rank(peer, &wait) {
            None => long.suspected_since = None,
            Some(lost) => {
                let is_certain = lost == peer && team.place(peer).is_some();
                if is_certain
                    || waited - *long.suspected_since.get_or_insert(waited) >= TIME_FOR_NEWS
                {
                    return Some(team.gone_error(lost, &wait));
                }
            }
        }
        (waited > team.timeout).then(|| team.timeout_error(&wait, peer))
    }

    /// A rank that is gone, and without which this call cannot end.
    fn lost_rank(&self, awaited: usize, wait: &Wait) -> Option<usize> {
        let team = self.team;
        if team.is_gone(awaited) {
            return Some(awaited);
        }
        // No rank finishes a collective before all have entered it. So while a live one has not,
        // any that is gone went too early.
        let is_held_up =
            wait.peer.is_none() && team.absent_from(wait).iter().any(|rank| !team.is_gone(*rank));
        team.peers().find(|rank| is_held_up && team.is_gone(*rank))
    }

    /// The error for a connection that has failed. The peer's own news says more, if any comes.
    pub async fn broken(&self, peer: usize, why: impl std::fmt::Display) -> Error {
        let started = Instant::now();
        match self.until(peer, || started.elapsed() > 2 * TIME_FOR_NEWS).await {
            Err(error) => error,
            Ok(()) => {
                let message = format!(
                    "the connection with rank {peer} failed during {}: {why}",
                    self.as_wait()
                );
                self.team.fail(Error::new(ErrorKind::Remote, message))
            }
        }
    }

    /// What a peer's part of this call carries.
    #[inline]
    pub fn expected(&self) -> Signature {
        match self.call.operation.peer() {
            Some(_) => self.signature.matching_send(self.team.rank),
            None => self.signature,
        }
    }

    #[inline]
    pub fn compare(&self, peer: usize, theirs: Signature) -> Result<()> {
        match theirs == self.expected() {
            true => Ok(()),
            false => Err(self.team.fail(self.signature.disagreement(
                self.team.rank,
                theirs,
                peer,
                self.number,
            ))),
        }
    }
}
