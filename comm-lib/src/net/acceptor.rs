//! The listening side of the handshake. Handshakes run concurrently, so a client that sends garbage
//! or nothing delays no other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::PollFlags;

use super::handshake::{AuthRequest, Challenge, Secret};
use super::{
    is_other_user, is_out_of_files, random, read_some, wait_for, wait_for_input, write_short,
};
use crate::Result;
use crate::os::fork::CloseOnFork;
use crate::types::Context;

/// With this many unauthenticated connections, others wait in the kernel's backlog.
const MAX_PENDING: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// While no more can be accepted, silent connections are dropped this soon.
const HANDSHAKE_TIMEOUT_WHEN_FULL: Duration = Duration::from_secs(1);
const INTERVAL_WHEN_FULL: Duration = Duration::from_millis(5);

pub(crate) struct Acceptor {
    listeners: Vec<CloseOnFork>,
    pending: VecDeque<PendingConn>,
    /// Since when a connection has waited for a free file descriptor, and the error to report.
    out_of_files: Option<(Instant, Result<()>)>,
}

struct PendingConn {
    socket: CloseOnFork,
    arrived: Instant,
    challenge: Challenge,
    request: AuthRequest,
    filled: usize,
}

impl Acceptor {
    pub fn new(listeners: Vec<CloseOnFork>) -> Self {
        Self { listeners, pending: VecDeque::new(), out_of_files: None }
    }

    fn is_full(&self) -> bool {
        self.out_of_files.is_some() || self.pending.len() >= MAX_PENDING
    }

    /// [`accept_authenticated`](Self::accept_authenticated) has something to do when one of these
    /// can be read, or after the [`pause`](Self::pause).
    pub fn sockets(&self) -> impl Iterator<Item = &CloseOnFork> {
        // A full acceptor's listening sockets stay readable, so polling them would spin.
        let listeners = self.listeners.iter().filter(|_| !self.is_full());
        listeners.chain(self.pending.iter().map(|conn| &conn.socket))
    }

    pub fn pause(&self) -> Option<Duration> {
        match self.is_full() {
            true => Some(INTERVAL_WHEN_FULL),
            false => (!self.pending.is_empty()).then_some(HANDSHAKE_TIMEOUT_WHEN_FULL),
        }
    }

    /// Waits until there is something to do, one of `others` has its events, or for `longest`.
    pub fn wait<'a>(
        &'a self,
        others: impl IntoIterator<Item = (&'a CloseOnFork, PollFlags)>,
        longest: Duration,
    ) {
        let sockets = self.sockets().map(|socket| (socket, PollFlags::IN)).chain(others);
        wait_for(sockets, self.pause().map_or(longest, |pause| pause.min(longest)));
    }

    /// Returns the newly authenticated connections, each with the body of its request.
    pub fn accept_authenticated<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(CloseOnFork, T)> {
        let accepted = self.read_requests(secret_for);
        let mut out_of_files = None;
        for listener in &self.listeners {
            for _ in self.pending.len()..MAX_PENDING {
                match CloseOnFork::open(|| Ok(listener.accept()?.0)) {
                    Ok(socket) => {
                        self.out_of_files = None;
                        self.pending.extend(PendingConn::challenge(socket));
                    }
                    Err(error) => {
                        // Linux reports EMFILE even when no connection is waiting.
                        if is_out_of_files(&error) && wait_for_input([listener], Duration::ZERO) {
                            super::raise_file_limit();
                            out_of_files = Some(Err(error).context("accepting a connection"));
                        }
                        break;
                    }
                }
            }
        }
        let since = self.out_of_files.take().map_or_else(Instant::now, |(since, _)| since);
        self.out_of_files = out_of_files.map(|error| (since, error));
        accepted
    }

    /// Fails while connections cannot be accepted, and dropping silent ones has not helped.
    pub fn check(&self) -> Result<()> {
        match &self.out_of_files {
            Some((since, error)) if since.elapsed() > HANDSHAKE_TIMEOUT_WHEN_FULL * 3 / 2 => {
                error.clone()
            }
            _ => Ok(()),
        }
    }

    fn read_requests<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(CloseOnFork, T)> {
        let allowed = if self.is_full() { HANDSHAKE_TIMEOUT_WHEN_FULL } else { HANDSHAKE_TIMEOUT };
        let mut accepted = Vec::new();
        for mut conn in std::mem::take(&mut self.pending) {
            let unread = &mut bytemuck::bytes_of_mut(&mut conn.request)[conn.filled..];
            let Ok(received) = read_some(&conn.socket, unread) else { continue };
            conn.filled += received;
            if conn.filled < size_of::<AuthRequest>() {
                self.pending.extend((conn.arrived.elapsed() < allowed).then_some(conn));
            } else if let Some(secret) = secret_for(&conn.request.body())
                && let Some(answer) = conn.request.verify(&secret, &conn.challenge)
                && write_short(&conn.socket, &answer).is_ok()
            {
                accepted.push((conn.socket, conn.request.body()));
            }
        }
        accepted
    }
}

impl PendingConn {
    fn challenge(socket: CloseOnFork) -> Option<Self> {
        let challenge = random().ok().filter(|_| !is_other_user(&socket))?;
        socket.set_nonblocking(true).ok()?;
        // A Unix socket has no such option.
        let _ = socket.set_tcp_nodelay(true);
        write_short(&socket, &challenge).ok()?;
        Some(Self {
            socket,
            arrived: Instant::now(),
            challenge,
            request: AuthRequest::zeroed(),
            filled: 0,
        })
    }
}
