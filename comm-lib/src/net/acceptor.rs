//! The listening side of the handshake. Handshakes run concurrently, so a client that sends garbage
//! or nothing delays no other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::handshake::{AuthRequest, Challenge, Secret};
use super::{is_other_user, is_out_of_files, random, read_some, wait_for_input, write_short};
use crate::Result;
use crate::os::fork::CloseOnFork;
use crate::types::Context;

/// Above this many unauthenticated connections the oldest is dropped, to save file descriptors.
const MAX_PENDING: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// When the process is out of file descriptors, silent connections are dropped this soon.
const HANDSHAKE_TIMEOUT_WITHOUT_FILES: Duration = Duration::from_secs(1);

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

    /// Waits until [`accept_authenticated`](Self::accept_authenticated) has something to do, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        let pending = self.pending.iter().map(|conn| &conn.socket);
        match self.out_of_files {
            // The listening socket stays readable meanwhile, so polling it would spin.
            Some(_) => wait_for_input(pending, longest.min(Duration::from_millis(5))),
            None => wait_for_input(self.listeners.iter().chain(pending), longest),
        };
    }

    /// Returns the newly authenticated connections, each with the body of its request.
    pub fn accept_authenticated<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(CloseOnFork, T)> {
        let accepted = self.read_requests(secret_for);
        let mut out_of_files = None;
        for listener in &self.listeners {
            // Only a few at a time, so that a real rank can authenticate before it is the oldest.
            for _ in 0..MAX_PENDING / 16 {
                match CloseOnFork::open(|| Ok(listener.accept()?.0)) {
                    Ok(socket) => {
                        self.out_of_files = None;
                        self.pending.extend(PendingConn::challenge(socket));
                    }
                    Err(error) => {
                        // Linux reports EMFILE even when no connection is waiting.
                        if is_out_of_files(&error) && wait_for_input([listener], Duration::ZERO) {
                            out_of_files = Some(Err(error).context("accepting a connection"));
                        }
                        break;
                    }
                }
            }
        }
        let since = self.out_of_files.take().map_or_else(Instant::now, |(since, _)| since);
        self.out_of_files = out_of_files.map(|error| (since, error));
        self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
        accepted
    }

    /// Fails while connections cannot be accepted, and dropping silent ones has not helped.
    pub fn check(&self) -> Result<()> {
        match &self.out_of_files {
            Some((since, error)) if since.elapsed() > HANDSHAKE_TIMEOUT_WITHOUT_FILES * 3 / 2 => {
                error.clone()
            }
            _ => Ok(()),
        }
    }

    fn read_requests<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(CloseOnFork, T)> {
        let allowed = if self.out_of_files.is_some() {
            HANDSHAKE_TIMEOUT_WITHOUT_FILES
        } else {
            HANDSHAKE_TIMEOUT
        };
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
