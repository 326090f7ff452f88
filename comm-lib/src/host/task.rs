//! A call in progress, and the one place where the host back end waits, so that every wait
//! watches for failures.

use std::time::{Duration, Instant};

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::{Backoff, HostCall};
use crate::bootstrap::{WaitTimer, name_ranks};
use crate::collective::Signature;
use crate::health::{CommState, Domain, Wait, WaitGuard};
use crate::os::memory::{Input, Output};
use crate::transport::{Connection, Data, Header, Progress, Request, TransportError};
use crate::types::Protocol;
use crate::{Error, Result, net};

const POLLS_PER_CLOCK_READ: u32 = 32;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The news of a rank and its data use separate connections, and either may arrive first.
const NEWS_GRACE: Duration = Duration::from_millis(400);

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
    checks: usize,
    guard: Option<WaitGuard<'a>>,
}

/// One message of an [`exchange`](Task::exchange).
pub(super) struct Transfer<'a> {
    pub peer: usize,
    /// An index into the exchange's connections.
    pub connection: usize,
    pub data: Data<'a>,
}

/// What a wait depends on.
#[derive(Clone, Copy)]
struct Awaited<'a> {
    peer: usize,
    /// Whether the wait is on a connection that will end by itself when `peer` has gone.
    detects_end: bool,
    /// If one of these has gone the call fails, also while `peer` is only stopped.
    others: &'a [u32],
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
        self.wait(Awaited { peer, detects_end: false, others: &[] }, arrived).await
    }

    /// The same, where none of the local ranks `others` can finish the call before this wait ends.
    pub async fn until_with(
        &self,
        peer: usize,
        others: &[u32],
        arrived: impl FnMut() -> bool,
    ) -> Result<()> {
        self.wait(Awaited { peer, detects_end: false, others }, arrived).await
    }

    #[inline]
    async fn wait(&self, awaited: Awaited<'_>, mut arrived: impl FnMut() -> bool) -> Result<()> {
        let (mut polls, mut long) = (0u32, None);
        while !arrived() {
            yield_now().await;
            polls = polls.wrapping_add(1);
            if (polls.is_multiple_of(POLLS_PER_CLOCK_READ) || self.backoff.is_sleeping())
                && let Some(error) = self.check_health(awaited, &mut long)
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
        Awaited { peer, detects_end, others }: Awaited,
        long: &mut Option<LongWait<'a>>,
    ) -> Option<WaitError> {
        let (comm, wait) = (self.comm, self.as_wait());
        let long = long.get_or_insert_with(|| LongWait {
            timer: comm.start_timer(),
            next_check: HEALTH_CHECK_INTERVAL,
            gone_since: None,
            checks: 0,
            guard: None,
        });
        let waited = long.timer.elapsed();
        if waited < long.next_check {
            return None;
        }
        long.next_check = waited + HEALTH_CHECK_INTERVAL;
        long.checks += 1;
        long.guard.get_or_insert_with(|| comm.track_wait(wait));
        if let Err(error) = comm.check() {
            return Some(WaitError::Failure(error));
        }
        if comm.is_gone(peer) {
            let grace = match comm.local_rank(peer) {
                Some(_) => Duration::ZERO,
                None if detects_end && !comm.is_unreachable(peer) => comm.link_timeout,
                None => NEWS_GRACE,
            };
            if waited - *long.gone_since.get_or_insert(waited) >= grace {
                return Some(WaitError::Lost(peer));
            }
        }
        if let Some(rank) =
            others.iter().map(|rank| *rank as usize).find(|rank| comm.is_gone(*rank))
        {
            return Some(WaitError::Lost(rank));
        }
        if wait.peer.is_none()
            && let Some(rank) = comm.lost_rank_of_collective(&wait, long.checks)
        {
            return Some(WaitError::Lost(rank));
        }
        if waited < comm.time_until_asking() || !comm.ask_progress(&wait) {
            return None;
        }
        if waited > comm.timeout() {
            return Some(WaitError::Failure(comm.timeout_error(&wait, peer)));
        }
        long.timer.warn_if_due(wait, || name_ranks(&comm.missing_ranks(&wait, peer)));
        None
    }

    /// The error for a closed connection. It first waits for the peer's last news, which may
    /// give the cause.
    async fn connection_closed(&self, peer: usize, why: impl std::fmt::Display) -> Error {
        let (comm, wait, started) = (self.comm, self.as_wait(), Instant::now());
        crate::log::warn(format_args!(
            "{comm}: the connection with rank {peer} ended during {wait}: {why}"
        ));
        let has_news_arrived = || comm.is_gone(peer) || started.elapsed() > 2 * NEWS_GRACE;
        self.until(peer, has_news_arrived)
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
        self.transfer(connection, peer, self.signature, Data::Send(data)).await
    }

    /// For a receive call.
    pub async fn receive(
        &self,
        connection: &mut dyn Connection,
        peer: usize,
        data: Output<'_>,
    ) -> Result<()> {
        self.transfer(
            connection,
            peer,
            self.signature.matching_send(self.comm.rank),
            Data::Receive(data),
        )
        .await
    }

    #[inline]
    fn start<'b>(
        &self,
        connection: &mut dyn Connection,
        signature: Signature,
        data: Data<'b>,
    ) -> Request<'b> {
        let header = Header { signature, protocol: self.protocol };
        match data {
            Data::Send(data) => connection.send(header, data),
            Data::Receive(data) => connection.receive(header, data),
        }
    }

    #[inline]
    fn block_on<'b>(&self, connections: impl Iterator<Item = &'b dyn Connection>) {
        self.backoff.block_with(|longest| {
            let sockets: Option<Vec<_>> = connections.map(Connection::awaited).collect();
            sockets.map(|sockets| net::wait_for(sockets, longest)).is_some()
        });
    }

    /// Polls one message to its end. Any progress restarts the timeout.
    pub async fn transfer(
        &self,
        connection: &mut dyn Connection,
        peer: usize,
        signature: Signature,
        data: Data<'_>,
    ) -> Result<()> {
        let mut request = self.start(connection, signature, data);
        loop {
            let (detects_end, mut polled) = (connection.detects_end(), Ok(Progress::Blocked));
            let has_moved = || {
                polled = connection.test(&mut request);
                let is_blocked = matches!(polled, Ok(Progress::Blocked));
                if is_blocked {
                    self.block_on([&*connection].into_iter());
                }
                !is_blocked
            };
            self.wait(Awaited { peer, detects_end, others: &[] }, has_moved).await?;
            match polled {
                Ok(Progress::Done) => return Ok(()),
                Ok(_) => {}
                Err(error) => return Err(self.transport_error(peer, error).await),
            }
        }
    }

    /// Polls several messages of a collective to their ends. Those on one connection are next to
    /// each other, and keep their order. `others` are as for [`until_with`](Self::until_with).
    pub async fn exchange(
        &self,
        connections: &mut [Box<dyn Connection>],
        transfers: impl Iterator<Item = Transfer<'_>>,
        others: &[u32],
    ) -> Result<()> {
        let mut left = SmallVec::<[_; 4]>::from_iter(transfers.map(|transfer| (transfer, None)));
        loop {
            let receive =
                left.iter().find(|(transfer, _)| matches!(transfer.data, Data::Receive(_)));
            let Some((awaited, _)) = receive.or(left.first()) else { return Ok(()) };
            let (peer, detects_end) = (awaited.peer, connections[awaited.connection].detects_end());
            let mut failure = None;
            let has_any_moved = || {
                let (mut has_moved, mut busy) = (false, None);
                left.retain(|(transfer, request)| {
                    if failure.is_some() || busy == Some(transfer.connection) {
                        return true;
                    }
                    let connection = connections[transfer.connection].as_mut();
                    let start = || self.start(connection, self.signature, transfer.data);
                    let request = request.get_or_insert_with(start);
                    let polled = connection.test(request);
                    let is_done = matches!(polled, Ok(Progress::Done));
                    has_moved |= !matches!(polled, Ok(Progress::Blocked));
                    busy = (!is_done).then_some(transfer.connection);
                    failure = polled.err().map(|error| (transfer.peer, error));
                    !is_done
                });
                if !has_moved {
                    self.block_on(
                        left.iter().map(|(transfer, _)| &*connections[transfer.connection]),
                    );
                }
                has_moved
            };
            self.wait(Awaited { peer, detects_end, others }, has_any_moved).await?;
            if let Some((peer, error)) = failure {
                return Err(self.transport_error(peer, error).await);
            }
        }
    }

    async fn transport_error(&self, peer: usize, error: TransportError) -> Error {
        match error {
            TransportError::Mismatch(theirs) => self.mismatch(peer, theirs),
            TransportError::Closed(why) => self.connection_closed(peer, why).await,
            TransportError::Failed(error) => self.comm.fail(error),
        }
    }

    /// Fails the communicator, because `peer` has made another call than this one.
    #[cold]
    pub fn mismatch(&self, peer: usize, theirs: Signature) -> Error {
        self.comm.fail(self.signature.disagreement(self.comm.rank, theirs, peer, self.number))
    }
}
