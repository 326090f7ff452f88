//! The connecting side of the handshake. It never blocks, so that its owner can watch for failures.

use std::io;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket, TcpKeepalive};

use super::handshake::{AuthRequest, Challenge, Proof, Secret};
use super::{
    is_other_user, is_unreachable, new_socket, random, read_some, wait_for_input, write_short,
};
use crate::os::fork::CloseOnFork;

/// A flooded listener may drop a real rank's connection too, so a rejection is retried.
const ATTEMPTS: u32 = 8;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A listener whose backlog is full can lose a connection that this end takes for established, and
/// only the listener speaks first. It may also be a stopped process, so each wait is twice as long.
const FIRST_CHALLENGE_TIMEOUT: Duration = Duration::from_secs(5);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
const CHALLENGE: usize = size_of::<Challenge>();

pub(crate) struct Connector {
    address: SockAddr,
    secret: Secret,
    body: Vec<u8>,
    attempts: u32,
    attempt: Option<Attempt>,
    started: Instant,
    /// For how long an unreachable node is retried.
    link_timeout: Duration,
    keeps_alive: bool,
    challenge_timeout: Duration,
    next_attempt: Instant,
}

struct Attempt {
    socket: CloseOnFork,
    received: [u8; CHALLENGE + size_of::<Proof>()],
    filled: usize,
    started: Instant,
    request: Option<AuthRequest>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("nobody listens there")]
    Refused,
    #[error("the listener there has another secret or user")]
    AuthFailed,
    #[error(transparent)]
    Failed(io::Error),
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Self::Refused,
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::AuthFailed,
            _ => Self::Failed(error),
        }
    }
}

impl Connector {
    pub fn new(address: SockAddr, secret: Secret, body: &impl bytemuck::Pod) -> Self {
        Self {
            address,
            secret,
            body: bytemuck::bytes_of(body).to_vec(),
            attempts: 0,
            attempt: None,
            started: Instant::now(),
            link_timeout: Duration::ZERO,
            keeps_alive: false,
            challenge_timeout: FIRST_CHALLENGE_TIMEOUT,
            next_attempt: Instant::now(),
        }
    }

    /// Retries an unreachable node for this long.
    pub fn retrying_for(self, link_timeout: Duration) -> Self {
        Self { link_timeout, ..self }
    }

    /// Makes the connection fail, also while idle, if its node acknowledges nothing for the time of
    /// [`retrying_for`](Self::retrying_for).
    pub fn keeping_alive(self) -> Self {
        Self { keeps_alive: true, ..self }
    }

    /// Advances without blocking. Returns the socket once both ends are authenticated.
    pub fn advance(&mut self) -> Result<Option<CloseOnFork>, ConnectError> {
        if self.attempt.is_none() && Instant::now() < self.next_attempt {
            return Ok(None);
        }
        match self.advance_attempt() {
            Ok(false) => Ok(None),
            Ok(true) => Ok(self.attempt.take().map(|attempt| attempt.socket)),
            Err(failure) => {
                self.attempt = None;
                self.attempts += u32::from(matches!(failure, ConnectError::AuthFailed));
                match failure {
                    // A Unix socket would block while its listener's backlog is full.
                    ConnectError::Failed(error)
                        if is_unreachable(&error) && self.started.elapsed() < self.link_timeout
                            || error.kind() == io::ErrorKind::WouldBlock =>
                    {
                        self.next_attempt = Instant::now() + RETRY_INTERVAL;
                        Ok(None)
                    }
                    ConnectError::AuthFailed if self.attempts < ATTEMPTS => Ok(None),
                    failure => Err(failure),
                }
            }
        }
    }

    /// Waits until [`advance`](Self::advance) may get further, or for `longest`.
    pub fn pause(&self, longest: Duration) {
        wait_for_input(self.socket(), longest.min(self.longest_pause().unwrap_or(longest)));
    }

    /// The connector can get further when this can be read.
    pub fn socket(&self) -> Option<&CloseOnFork> {
        self.attempt.as_ref().map(|attempt| &attempt.socket)
    }

    /// The time until the next attempt, if there is no [`socket`](Self::socket).
    pub fn longest_pause(&self) -> Option<Duration> {
        self.attempt.is_none().then(|| self.next_attempt.saturating_duration_since(Instant::now()))
    }

    fn advance_attempt(&mut self) -> Result<bool, ConnectError> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            none => none.insert(Attempt {
                socket: connect(&self.address, self.keeps_alive.then_some(self.link_timeout))?,
                received: [0; _],
                filled: 0,
                started: Instant::now(),
                request: None,
            }),
        };
        attempt.filled += read_some(&attempt.socket, &mut attempt.received[attempt.filled..])?;
        // Keep-alive probes detect the same.
        if attempt.filled == 0
            && !self.keeps_alive
            && attempt.started.elapsed() > self.challenge_timeout
            && attempt.socket.peer_addr().is_ok_and(|peer| !peer.is_unix())
        {
            (self.attempt, self.challenge_timeout) = (None, self.challenge_timeout * 2);
            return Ok(false);
        }
        let (challenge, answer) = attempt.received.split_first_chunk().expect("room for both");
        match &attempt.request {
            None if attempt.filled >= CHALLENGE => {
                let nonce = random().map_err(io::Error::other)?;
                let request = attempt.request.insert(AuthRequest::new(
                    &self.secret,
                    challenge,
                    nonce,
                    &self.body,
                ));
                write_short(&attempt.socket, bytemuck::bytes_of(request))?;
                Ok(false)
            }
            Some(request) if attempt.filled == attempt.received.len() => request
                .is_answered_by(answer, &self.secret, challenge)
                .then_some(true)
                .ok_or(ConnectError::AuthFailed),
            _ => Ok(false),
        }
    }
}

fn keep_alive(socket: &Socket, link_timeout: Duration) -> io::Result<()> {
    let longest = Duration::from_millis(i32::MAX as u64);
    socket.set_tcp_user_timeout(Some(link_timeout.clamp(Duration::from_millis(1), longest)))?;
    // Without exponential backoff, more retransmissions fit in the timeout. Not every kernel
    // supports this.
    let _ = socket.set_tcp_thin_linear_timeouts(true);
    let idle = (link_timeout / 60).clamp(KEEP_ALIVE_INTERVAL, Duration::from_secs(60));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle))
}

fn connect(
    address: &SockAddr,
    link_timeout: Option<Duration>,
) -> Result<CloseOnFork, ConnectError> {
    let socket = new_socket(address)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    link_timeout.map_or(Ok(()), |timeout| keep_alive(&socket, timeout))?;
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ if is_other_user(&socket) => Err(ConnectError::AuthFailed),
        _ => Ok(socket),
    }
}
