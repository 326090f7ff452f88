//! The calling side of the handshake. It never blocks, so that its owner can watch for failures.

use std::io;
use std::time::{Duration, Instant};

use socket2::SockAddr;

use super::handshake::{Challenge, Greeting, Proof, Secret};
use super::{
    is_other_user, is_unreachable, new_socket, random, read_some, wait_for_input, write_short,
};
use crate::fork::Uninherited;

/// A listener that strangers flood may drop a true caller too.
const ATTEMPTS: u32 = 8;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const CHALLENGE: usize = size_of::<Challenge>();

pub(crate) struct Caller {
    address: SockAddr,
    secret: Secret,
    body: Vec<u8>,
    attempts: u32,
    attempt: Option<Attempt>,
    started: Instant,
    /// How long after the start an unreachable machine is still tried again.
    link_timeout: Duration,
    next_attempt: Instant,
}

struct Attempt {
    socket: Uninherited,
    heard: [u8; CHALLENGE + size_of::<Proof>()],
    filled: usize,
    greeting: Option<Greeting>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("nobody listens there")]
    Absent,
    #[error("the listener there has another secret or user")]
    Stranger,
    #[error(transparent)]
    Failed(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Self::Absent,
            UnexpectedEof | ConnectionReset | BrokenPipe | WouldBlock => Self::Stranger,
            _ => Self::Failed(error),
        }
    }
}

impl Caller {
    pub fn new(address: SockAddr, secret: Secret, body: &impl bytemuck::Pod) -> Self {
        Self {
            address,
            secret,
            body: bytemuck::bytes_of(body).to_vec(),
            attempts: 0,
            attempt: None,
            started: Instant::now(),
            link_timeout: Duration::ZERO,
            next_attempt: Instant::now(),
        }
    }

    /// Keeps calling a machine that cannot be reached, for so long.
    pub fn retrying_for(self, link_timeout: Duration) -> Self {
        Self { link_timeout, ..self }
    }

    /// Goes as far as it can without waiting. Gives the socket once both ends are proven.
    pub fn advance(&mut self) -> Result<Option<Uninherited>, Refusal> {
        if self.attempt.is_none() && Instant::now() < self.next_attempt {
            return Ok(None);
        }
        match self.advance_attempt() {
            Ok(false) => Ok(None),
            Ok(true) => Ok(self.attempt.take().map(|attempt| attempt.socket)),
            Err(refusal) => {
                self.attempt = None;
                self.attempts += u32::from(matches!(refusal, Refusal::Stranger));
                match refusal {
                    Refusal::Failed(error)
                        if is_unreachable(&error) && self.started.elapsed() < self.link_timeout =>
                    {
                        self.next_attempt = Instant::now() + RETRY_INTERVAL;
                        Ok(None)
                    }
                    Refusal::Stranger if self.attempts < ATTEMPTS => Ok(None),
                    refusal => Err(refusal),
                }
            }
        }
    }

    /// Waits until [`advance`](Self::advance) may get further, or for `longest`.
    pub fn pause(&self, longest: Duration) {
        wait_for_input(self.attempt.iter().map(|attempt| &attempt.socket), longest);
    }

    fn advance_attempt(&mut self) -> Result<bool, Refusal> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            none => none.insert(Attempt {
                socket: dial(&self.address)?,
                heard: [0; _],
                filled: 0,
                greeting: None,
            }),
        };
        attempt.filled += read_some(&attempt.socket, &mut attempt.heard[attempt.filled..])?;
        let (challenge, answer) = attempt.heard.split_first_chunk().expect("room for both");
        match &attempt.greeting {
            None if attempt.filled >= CHALLENGE => {
                let nonce = random().map_err(io::Error::other)?;
                let greeting = attempt.greeting.insert(Greeting::new(
                    &self.secret,
                    challenge,
                    nonce,
                    &self.body,
                ));
                write_short(&attempt.socket, bytemuck::bytes_of(greeting))?;
                Ok(false)
            }
            Some(greeting) if attempt.filled == attempt.heard.len() => greeting
                .is_answered_by(answer, &self.secret, challenge)
                .then_some(true)
                .ok_or(Refusal::Stranger),
            _ => Ok(false),
        }
    }
}

fn dial(address: &SockAddr) -> Result<Uninherited, Refusal> {
    let socket = new_socket(address)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ if is_other_user(&socket) => Err(Refusal::Stranger),
        _ => Ok(socket),
    }
}
