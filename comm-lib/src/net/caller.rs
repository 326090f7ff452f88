//! The calling side of the handshake. It never blocks, so that its owner can watch for failures.

use std::io;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::handshake::{Challenge, Greeting, Proof, Secret};
use super::{is_other_user, random, read_some, wait_for_input, write_short};

/// A listener that strangers flood may drop a true caller too.
const ATTEMPTS: u32 = 8;
const CHALLENGE: usize = size_of::<Challenge>();

pub(crate) struct Caller {
    address: SockAddr,
    secret: Secret,
    body: Vec<u8>,
    attempts: u32,
    attempt: Option<Attempt>,
}

struct Attempt {
    socket: Socket,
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
        }
    }

    /// Goes as far as it can without waiting. Gives the socket once both ends are proven.
    pub fn advance(&mut self) -> Result<Option<Socket>, Refusal> {
        match self.advance_attempt() {
            Ok(false) => Ok(None),
            Ok(true) => Ok(self.attempt.take().map(|attempt| attempt.socket)),
            Err(refusal) => {
                self.attempt = None;
                self.attempts += 1;
                match refusal {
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

fn dial(address: &SockAddr) -> Result<Socket, Refusal> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    match socket.connect(address) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ if is_other_user(&socket) => Err(Refusal::Stranger),
        _ => Ok(socket),
    }
}
