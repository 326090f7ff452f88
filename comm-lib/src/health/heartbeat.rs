//! The heartbeats between ranks of different nodes. Each has the sender's progress, any failure,
//! and whether it has left. If the connection closes before a rank has left, the rank has died.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use socket2::TcpKeepalive;

use super::status::{Domain, RankState};
use super::{CommState, Wait};
use crate::bootstrap::{AbortCheck, InitWait};
use crate::net::{self, ConnectError, ConnectionKind, Connector};
use crate::os::fork::CloseOnFork;
use crate::types::Context;
use crate::{Config, Error, Result, os};

/// A stopped process reads nothing, and its full socket buffer would look like a dead node. So
/// after this many heartbeats without one in return, only TCP's keep-alive probes are sent.
const MAX_UNANSWERED: u32 = 30;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// `length` bytes of an error follow.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Heartbeat {
    entered: [u64; Domain::ALL.len()],
    gave_up: [u64; Domain::ALL.len()],
    loss_code: u32,
    has_left: u8,
    has_ended: u8,
    length: u16,
}

struct Remote {
    rank: usize,
    outgoing: CloseOnFork,
    incoming: CloseOnFork,
    unread: Vec<u8>,
    unanswered: u32,
    last_sent: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Heartbeats {
    /// The remote ranks that are still connected.
    remotes: Mutex<Vec<Remote>>,
    data_streams: Mutex<Vec<Weak<CloseOnFork>>>,
}

struct Connecting {
    rank: usize,
    connector: Connector,
    outgoing: Option<CloseOnFork>,
    incoming: Option<CloseOnFork>,
}

impl Heartbeats {
    fn remotes(&self) -> MutexGuard<'_, Vec<Remote>> {
        os::lock(&self.remotes)
    }

    pub fn add_data_stream(&self, socket: &Arc<CloseOnFork>) {
        os::lock(&self.data_streams).push(Arc::downgrade(socket));
    }

    /// Data may arrive long after the heartbeat that says this rank has left, so receivers read
    /// until their connections end.
    pub fn end_data_streams(&self) {
        let streams = os::lock(&self.data_streams);
        streams
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Write));
    }

    /// Each rank connects to the other, so either finds out at once if the other has died.
    pub fn connect(
        &self,
        comm: &CommState,
        config: &Config,
        abort_check: AbortCheck,
    ) -> Result<()> {
        let start = |rank| Connecting {
            rank,
            connector: comm.connector(rank, Domain::Host, ConnectionKind::Heartbeats),
            outgoing: None,
            incoming: None,
        };
        let mut pending: Vec<_> =
            comm.peers().filter(|peer| comm.local_rank(*peer).is_none()).map(start).collect();
        let mut wait = InitWait { timer: comm.start_timer(), config, abort_check };
        while !pending.is_empty() {
            let mut lost = None;
            for mut peer in std::mem::take(&mut pending) {
                if !peer.advance(comm)? {
                    comm.status(peer.rank).set_state(RankState::Died);
                    lost = Some(peer.rank);
                }
                match peer {
                    Connecting {
                        rank, outgoing: Some(outgoing), incoming: Some(incoming), ..
                    } => {
                        self.remotes().push(Remote {
                            rank,
                            outgoing,
                            incoming,
                            unread: Vec::new(),
                            unanswered: 0,
                            last_sent: Vec::new(),
                        });
                    }
                    _ => pending.push(peer),
                }
            }
            if let Some(rank) = lost {
                // Another rank's heartbeat may carry the cause.
                self.exchange(comm);
                comm.check()?;
                // A firewall that rejects the connection looks like a dead rank, so the address is
                // named.
                let error = comm.fail_call_for_lost_peer(rank, &Wait::INIT);
                return Err(error.with_message(|text| {
                    format!("{text}: nobody listens at {}", comm.address(rank))
                }));
            }
            comm.check().and_then(|()| abort_check())?;
            if !pending.is_empty() {
                wait.check(&Vec::from_iter(pending.iter().map(|peer| peer.rank)))?;
                wait.timer.back_off();
            }
        }
        Ok(())
    }

    /// Reads the peers' heartbeats, and sends each peer one, which its node must acknowledge.
    pub fn exchange(&self, comm: &CommState) {
        let mut remotes = self.remotes();
        let heartbeat = heartbeat(comm);
        remotes.retain_mut(|remote| {
            let Err(error) =
                remote.receive(comm).and_then(|()| remote.send_if_answered(&heartbeat))
            else {
                return true;
            };
            // The peer's last heartbeat may have arrived meanwhile.
            let _ = remote.receive(comm);
            let status = comm.status(remote.rank);
            status.has_ended.store(true, Ordering::Release);
            if status.state() != RankState::Left {
                status.set_state(if net::is_unreachable(&error) {
                    RankState::Unreachable
                } else {
                    RankState::Died
                });
            }
            false
        });
    }

    /// Sends a heartbeat at once to each remote rank that lacks this rank's current state.
    pub fn announce(&self, comm: &CommState) {
        let mut remotes = self.remotes();
        let heartbeat = heartbeat(comm);
        for remote in remotes.iter_mut().filter(|remote| remote.last_sent != heartbeat) {
            // A failed send means that the rank is gone, which the next `exchange` detects.
            let _ = remote.send(&heartbeat);
        }
    }
}

/// It repeats any rank's failure. Otherwise a peer could learn that this rank has left before it
/// learns why.
fn heartbeat(comm: &CommState) -> Vec<u8> {
    let own = comm.status(comm.rank);
    let load = |number: &AtomicU64| number.load(Ordering::Acquire);
    // The fields are read in the reverse of the order in which they are set, so that no state is
    // sent without its cause.
    let mut heartbeat = Heartbeat {
        has_left: (own.state() == RankState::Left).into(),
        has_ended: own.has_ended.load(Ordering::Acquire).into(),
        gave_up: own.gave_up.each_ref().map(load),
        loss_code: own.loss_code.load(Ordering::Acquire),
        entered: own.entered.each_ref().map(load),
        length: 0,
    };
    let failure = comm.failure().read().map(|error| error.to_bytes()).unwrap_or_default();
    heartbeat.length = failure.len() as u16;
    [bytemuck::bytes_of(&heartbeat), &failure].concat()
}

impl Connecting {
    /// Returns whether the peer is still there.
    fn advance(&mut self, comm: &CommState) -> Result<bool> {
        match &self.outgoing {
            Some(outgoing) if net::read_some(outgoing, &mut [0]).is_err() => return Ok(false),
            Some(_) => {}
            None => match self.connector.advance() {
                Ok(socket) => {
                    self.outgoing = socket
                        .map(|socket| with_link_timeout(socket, comm.link_timeout))
                        .transpose()?
                }
                Err(ConnectError::Refused) => {
                    return Ok(false);
                }
                Err(error) => return Err(comm.connect_error(self.rank, error)),
            },
        }
        if self.incoming.is_none() {
            self.incoming =
                comm.take_connection(self.rank, Domain::Host, ConnectionKind::Heartbeats)?;
        }
        Ok(true)
    }
}

fn with_link_timeout(socket: CloseOnFork, link_timeout: Duration) -> Result<CloseOnFork> {
    let longest = Duration::from_millis(i32::MAX as u64);
    socket
        .set_tcp_user_timeout(Some(link_timeout.clamp(Duration::from_millis(1), longest)))
        .context("setting COMM_LINK_TIMEOUT")?;
    // Without exponential backoff, more retransmissions fit in the timeout. Not every kernel
    // supports this.
    let _ = socket.set_tcp_thin_linear_timeouts(true);
    let idle = (link_timeout / 60).clamp(KEEP_ALIVE_INTERVAL, Duration::from_secs(60));
    let probes = TcpKeepalive::new().with_time(idle).with_interval(idle);
    socket.set_tcp_keepalive(&probes).context("setting TCP's keep-alive")?;
    Ok(socket)
}

impl Remote {
    fn receive(&mut self, comm: &CommState) -> io::Result<()> {
        let (mut buffer, mut has_received) = ([0; 4096], false);
        loop {
            let length = net::read_some(&self.incoming, &mut buffer)?;
            if length == 0 {
                comm.status(self.rank)
                    .heartbeats_received
                    .fetch_add(has_received.into(), Ordering::Release);
                return Ok(());
            }
            (self.unanswered, has_received) = (0, true);
            self.unread.extend(&buffer[..length]);
            while let Some(used) = self.apply_first_heartbeat(comm) {
                self.unread.drain(..used);
            }
        }
    }

    fn apply_first_heartbeat(&self, comm: &CommState) -> Option<usize> {
        let (heartbeat, rest) = self.unread.split_at_checked(size_of::<Heartbeat>())?;
        let heartbeat: Heartbeat = bytemuck::pod_read_unaligned(heartbeat);
        let failure = rest.get(..heartbeat.length.into())?;
        Error::from_bytes(failure).inspect(|error| comm.failure().write(error));
        let status = comm.status(self.rank);
        for (known, number) in status.entered.iter().zip(heartbeat.entered) {
            known.fetch_max(number, Ordering::Relaxed);
        }
        status.loss_code.store(heartbeat.loss_code, Ordering::Release);
        for (known, number) in status.gave_up.iter().zip(heartbeat.gave_up) {
            known.store(number, Ordering::Release);
        }
        status.has_ended.fetch_or(heartbeat.has_ended != 0, Ordering::Release);
        if heartbeat.has_left != 0 {
            status.set_state(RankState::Left);
        }
        Some(size_of::<Heartbeat>() + failure.len())
    }

    fn send_if_answered(&mut self, heartbeat: &[u8]) -> io::Result<()> {
        // The peer sends nothing on this socket, so a read only detects a failed connection.
        net::read_some(&self.outgoing, &mut [0])?;
        if self.unanswered < MAX_UNANSWERED {
            self.unanswered += 1;
            self.send(heartbeat)?;
        }
        Ok(())
    }

    fn send(&mut self, heartbeat: &[u8]) -> io::Result<()> {
        heartbeat.clone_into(&mut self.last_sent);
        net::write_short(&self.outgoing, heartbeat)
    }
}
