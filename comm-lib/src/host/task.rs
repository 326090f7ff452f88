//! A call in progress, and the one place where the host back end waits, so that every wait
//! watches for failures.

use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

use super::{Backoff, HostCall};
use crate::bootstrap::WaitTimer;
use crate::collective::Signature;
use crate::health::{CommState, Domain, Wait, WaitGuard};
use crate::os::memory::{Input, Output};
use crate::transport::{Connection, Header, Progress, Request, TransportError};
use crate::types::Protocol;
use crate::{Error, Result};

const POLLS_PER_CLOCK_READ: u32 = 32;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Heartbeats and data use separate connections, and either may arrive first.
const HEARTBEAT_GRACE: Duration = Duration::from_millis(400);
/// After a network stall, a rank's first heartbeats are old. Its status counts as current after
/// this many more.
const FRESH_HEARTBEATS: u32 = 3;

pub(super) struct Task<'a> {
    pub comm: &'a CommState,
    pub domain: Domain,
    pub backoff: &'a Backoff,
    pub call: &'a HostCall<'a>,
    pub signature: Signature,
    pub number: u64,
    /// It applies only to shared memory.
    pub protocol: Protocol,
}

/// The state that a wait needs only once it has lasted for some polls.
struct LongWait<'a> {
    timer: WaitTimer,
    next_check: Duration,
    /// When the awaited rank was first seen to be gone.
    gone_since: Option<Duration>,
    /// [`CommState::heartbeats_received`] of each rank, from when any rank was first seen to be
    /// gone.
    heartbeats_before: Option<Vec<Option<u32>>>,
    guard: Option<WaitGuard<'a>>,
}

/// Why a wait ends without its data.
enum WaitError {
    /// The communicator ends.
    Failure(Error),
    /// The call needs this rank, which is gone or has given up.
    Lost(usize),
}

impl<'a> Task<'a> {
    fn as_wait(&self) -> Wait {
        Wait {
            domain: self.domain,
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

    /// With `detects_end`, the wait is on a connection that will end by itself when `peer` has gone.
    #[inline]
    async fn wait(
        &self,
        peer: usize,
        detects_end: bool,
        mut arrived: impl FnMut() -> bool,
    ) -> Result<()> {
        let (mut polls, mut long) = (0u32, None);
        while !arrived() {
            yield_now().await;
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_CLOCK_READ)
                && let Some(error) = self.check_health(peer, detects_end, &mut long)
            {
                return match error {
                    // A peer may have done its part just before it went, so poll once more.
                    _ if arrived() => Ok(()),
                    WaitError::Failure(error) => Err(self.comm.fail(error)),
                    WaitError::Lost(rank) => {
                        Err(self.comm.fail_call_for_lost_peer(rank, &self.as_wait()))
                    }
                };
            }
        }
        self.backoff.reset();
        Ok(())
    }

    #[cold]
    fn check_health(
        &self,
        peer: usize,
        detects_end: bool,
        long: &mut Option<LongWait<'a>>,
    ) -> Option<WaitError> {
        let (comm, wait) = (self.comm, self.as_wait());
        let long = long.get_or_insert_with(|| LongWait {
            timer: comm.start_timer(),
            next_check: HEALTH_CHECK_INTERVAL,
            gone_since: None,
            heartbeats_before: None,
            guard: None,
        });
        let waited = long.timer.elapsed();
        if waited < long.next_check {
            return None;
        }
        long.next_check = waited + HEALTH_CHECK_INTERVAL;
        long.guard.get_or_insert_with(|| comm.track_wait(wait));
        if let Err(error) = comm.check() {
            return Some(WaitError::Failure(error));
        }
        if comm.is_gone(peer) {
            let grace = match comm.local_rank(peer) {
                Some(_) => Duration::ZERO,
                None if detects_end && !comm.is_unreachable(peer) => comm.link_timeout,
                None => HEARTBEAT_GRACE,
            };
            if waited - *long.gone_since.get_or_insert(waited) >= grace {
                return Some(WaitError::Lost(peer));
            }
        }
        if wait.peer.is_none()
            && let Some(rank) = self.lost_rank_of_collective(&wait, long)
        {
            return Some(WaitError::Lost(rank));
        }
        if waited > comm.timeout() {
            return Some(WaitError::Failure(comm.timeout_error(&wait, peer)));
        }
        long.timer.warn_if_due(wait, || comm.missing_ranks(&wait, peer));
        None
    }

    fn lost_rank_of_collective(&self, wait: &Wait, long: &mut LongWait) -> Option<usize> {
        let comm = self.comm;
        if let Some(rank) = comm.peers().find(|rank| comm.has_given_up(*rank, wait)) {
            return Some(rank);
        }
        // No rank finishes a collective before all have entered it. So while a live rank has not
        // entered, a rank that is gone cannot have done its part.
        let is_late = |rank: &usize| !comm.is_gone(*rank);
        comm.ranks_not_entered(wait).into_iter().find(is_late)?;
        let gone = comm.peers().find(|rank| comm.is_gone(*rank))?;
        let heartbeats_now =
            Vec::from_iter((0..comm.size).map(|rank| comm.heartbeats_received(rank)));
        let heartbeats_before =
            long.heartbeats_before.get_or_insert_with(|| heartbeats_now.clone());
        let is_current = |rank: &usize| {
            let times = heartbeats_now[*rank].zip(heartbeats_before[*rank]);
            times.is_none_or(|(now, before)| now.wrapping_sub(before) >= FRESH_HEARTBEATS)
        };
        comm.ranks_not_entered(wait).into_iter().filter(is_current).find(is_late).map(|_| gone)
    }

    /// The error for a closed connection. It first waits for the peer's last heartbeat, which may
    /// give the cause.
    async fn connection_closed(&self, peer: usize, why: impl std::fmt::Display) -> Error {
        let (comm, wait, started) = (self.comm, self.as_wait(), Instant::now());
        crate::log::warn(format_args!(
            "{comm}: the connection with rank {peer} ended during {wait}: {why}"
        ));
        let has_heartbeat_arrived =
            || comm.is_gone(peer) || started.elapsed() > 2 * HEARTBEAT_GRACE;
        self.until(peer, has_heartbeat_arrived)
            .await
            .err()
            .unwrap_or_else(|| comm.fail_call_for_lost_peer(peer, &wait))
    }

    pub async fn send(
        &self,
        connection: &mut dyn Connection,
        peer: usize,
        data: Input<'_>,
    ) -> Result<()> {
        let request =
            connection.send(Header { signature: self.signature, protocol: self.protocol }, data);
        self.transfer(connection, peer, request).await
    }

    pub async fn receive(
        &self,
        connection: &mut dyn Connection,
        peer: usize,
        data: Output<'_>,
    ) -> Result<()> {
        let expected = match self.call.operation.peer() {
            Some(_) => self.signature.matching_send(self.comm.rank),
            None => self.signature,
        };
        let request =
            connection.receive(Header { signature: expected, protocol: self.protocol }, data);
        self.transfer(connection, peer, request).await
    }

    /// Polls one message to its end. Any progress restarts the timeout.
    async fn transfer(
        &self,
        connection: &mut dyn Connection,
        peer: usize,
        mut request: Request<'_>,
    ) -> Result<()> {
        loop {
            let (detects_end, mut polled) = (connection.detects_end(), Ok(Progress::Blocked));
            let has_moved = || {
                polled = connection.test(&mut request);
                !matches!(polled, Ok(Progress::Blocked))
            };
            self.wait(peer, detects_end, has_moved).await?;
            return match polled {
                Ok(Progress::Done) => Ok(()),
                Ok(_) => continue,
                Err(TransportError::Mismatch(theirs)) => Err(self.mismatch(peer, theirs)),
                Err(TransportError::Closed(why)) => Err(self.connection_closed(peer, why).await),
                Err(TransportError::Failed(error)) => Err(self.comm.fail(error)),
            };
        }
    }

    /// Fails the communicator, because `peer` has made another call than this one.
    #[cold]
    pub fn mismatch(&self, peer: usize, theirs: Signature) -> Error {
        self.comm.fail(self.signature.disagreement(self.comm.rank, theirs, peer, self.number))
    }
}
