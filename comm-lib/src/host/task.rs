//! A call in progress, and the one place where the host back end waits, so that every wait
//! watches for failures.

use std::time::{Duration, Instant};

use super::executor::{Pace, next_round};
use crate::config::choices::Protocol;
use crate::signature::Signature;
use crate::team::{Noted, Plane, Team, Timer, Wait};
use crate::{Call, Error, Result};

const POLLS_PER_CLOCK_READ: u32 = 32;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// News from another machine travels apart from its data, and either may come first.
const TIME_FOR_NEWS: Duration = Duration::from_millis(400);
/// After a stall, a remote rank's first news is old. So many times it must be heard from anew.
const FRESH_NEWS: u32 = 3;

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
    timer: Timer,
    next_check: Duration,
    /// When the awaited rank was first seen to be gone.
    gone_since: Option<Duration>,
    /// [`Team::times_heard`] of each rank, when one that is not awaited was first seen to be gone.
    heard_before: Option<Vec<Option<u32>>>,
    noted: Option<Noted<'a>>,
}

/// Why a wait ends without its data.
enum Trouble {
    /// The communicator ends.
    Failure(Error),
    /// The call needs this rank, which is gone or has given up.
    Lost(usize),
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

    /// Waits until something from `peer` has `arrived`.
    #[inline]
    pub async fn until(&self, peer: usize, arrived: impl FnMut() -> bool) -> Result<()> {
        self.wait(peer, false, arrived).await
    }

    /// With `is_a_stream`, the wait is on a connection that will end by itself when `peer` has gone.
    #[inline]
    pub async fn wait(
        &self,
        peer: usize,
        is_a_stream: bool,
        mut arrived: impl FnMut() -> bool,
    ) -> Result<()> {
        let (mut polls, mut long) = (0u32, None);
        while !arrived() {
            next_round().await;
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_CLOCK_READ)
                && let Some(trouble) = self.trouble(peer, is_a_stream, &mut long)
            {
                return match trouble {
                    // A peer may have done its part just before it went, so look once more.
                    _ if arrived() => Ok(()),
                    Trouble::Failure(error) => Err(self.team.fail(error)),
                    Trouble::Lost(rank) => Err(self.team.lose(rank, &self.as_wait())),
                };
            }
        }
        self.pace.moved();
        Ok(())
    }

    #[cold]
    fn trouble(
        &self,
        peer: usize,
        is_a_stream: bool,
        long: &mut Option<LongWait<'a>>,
    ) -> Option<Trouble> {
        let (team, wait) = (self.team, self.as_wait());
        let long = long.get_or_insert_with(|| LongWait {
            timer: team.start_timer(),
            next_check: HEALTH_CHECK_INTERVAL,
            gone_since: None,
            heard_before: None,
            noted: None,
        });
        let waited = long.timer.elapsed();
        if waited < long.next_check {
            return None;
        }
        long.next_check = waited + HEALTH_CHECK_INTERVAL;
        long.noted.get_or_insert_with(|| team.note(wait));
        if let Err(error) = team.check() {
            return Some(Trouble::Failure(error));
        }
        if team.is_gone(peer) {
            let grace = match team.place(peer) {
                Some(_) => Duration::ZERO,
                None if is_a_stream && !team.is_unreachable(peer) => team.link_timeout,
                None => TIME_FOR_NEWS,
            };
            if waited - *long.gone_since.get_or_insert(waited) >= grace {
                return Some(Trouble::Lost(peer));
            }
        }
        if wait.peer.is_none()
            && let Some(rank) = self.rank_that_dooms_collective(&wait, long)
        {
            return Some(Trouble::Lost(rank));
        }
        if waited > team.timeout() {
            return Some(Trouble::Failure(team.timeout_error(&wait, peer)));
        }
        long.timer.warn_if_due(wait, || team.missing_from(&wait, peer));
        None
    }

    fn rank_that_dooms_collective(&self, wait: &Wait, long: &mut LongWait) -> Option<usize> {
        let team = self.team;
        if let Some(rank) = team.peers().find(|rank| team.has_given_up(*rank, wait)) {
            return Some(rank);
        }
        // No rank finishes a collective before all have entered it. So while a live one has not,
        // any that is gone went too early.
        let is_late = |rank: &usize| !team.is_gone(*rank);
        team.absent_from(wait).into_iter().find(is_late)?;
        let gone = team.peers().find(|rank| team.is_gone(*rank))?;
        let heard_now = Vec::from_iter((0..team.size).map(|rank| team.times_heard(rank)));
        let heard_before = long.heard_before.get_or_insert_with(|| heard_now.clone());
        let is_current = |rank: &usize| {
            let times = heard_now[*rank].zip(heard_before[*rank]);
            times.is_none_or(|(now, before)| now.wrapping_sub(before) >= FRESH_NEWS)
        };
        team.absent_from(wait).into_iter().filter(is_current).find(is_late).map(|_| gone)
    }

    /// The error for a connection that has ended. The peer's own news says more, if any comes.
    pub async fn broken(&self, peer: usize, why: impl std::fmt::Display) -> Error {
        let (team, wait, started) = (self.team, self.as_wait(), Instant::now());
        crate::log::warn(format_args!(
            "{team}: the connection with rank {peer} ended during {wait}: {why}"
        ));
        let has_news = || team.is_gone(peer) || started.elapsed() > 2 * TIME_FOR_NEWS;
        self.until(peer, has_news).await.err().unwrap_or_else(|| team.lose(peer, &wait))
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
        match theirs.agrees_with(self.expected()) {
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
