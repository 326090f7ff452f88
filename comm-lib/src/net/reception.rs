//! The listening side of the handshake. Callers are served side by side, so one that sends
//! garbage or nothing holds up nobody.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::handshake::{Challenge, Greeting, Secret};
use super::{is_other_user, is_out_of_files, random, read_some, wait_for_input, write_short};
use crate::Result;
use crate::error::Doing;
use crate::fork::Uninherited;

/// Beyond this many unproven callers the oldest is dropped, so that they cannot use up the files.
const MOST_UNPROVEN: usize = 128;
const TIME_TO_GREET: Duration = Duration::from_secs(10);
/// When the process is out of files, callers that have been silent for this long make room.
const TIME_TO_GREET_WITHOUT_FILES: Duration = Duration::from_secs(1);

pub(crate) struct Reception {
    listeners: Vec<Uninherited>,
    unproven: VecDeque<Visitor>,
    /// Since when a caller has waited for a free file, and the error that says so.
    shortage: Option<(Instant, Result<()>)>,
}

struct Visitor {
    socket: Uninherited,
    came: Instant,
    challenge: Challenge,
    greeting: Greeting,
    filled: usize,
}

impl Reception {
    pub fn new(listeners: Vec<Uninherited>) -> Self {
        Self { listeners, unproven: VecDeque::new(), shortage: None }
    }

    /// Waits until [`admit`](Self::admit) has something to do, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        let visitors = self.unproven.iter().map(|visitor| &visitor.socket);
        match self.shortage {
            // The listener stays readable.
            Some(_) => wait_for_input(visitors, longest.min(Duration::from_millis(5))),
            None => wait_for_input(self.listeners.iter().chain(visitors), longest),
        };
    }

    /// The callers that have proved the secret for what they said, and what that was.
    pub fn admit<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(Uninherited, T)> {
        let admitted = self.hear_greetings(secret_for);
        let mut shortage = None;
        for listener in &self.listeners {
            // A few at a time, so that a true caller has time to greet before it is the oldest.
            for _ in 0..MOST_UNPROVEN / 16 {
                match Uninherited::open(|| Ok(listener.accept()?.0)) {
                    Ok(socket) => {
                        self.shortage = None;
                        self.unproven.extend(Visitor::challenge(socket));
                    }
                    Err(error) => {
                        // Linux looks for a free file before it looks for a caller.
                        if is_out_of_files(&error) && wait_for_input([listener], Duration::ZERO) {
                            shortage = Some(Err(error).doing("accepting a connection"));
                        }
                        break;
                    }
                }
            }
        }
        let since = self.shortage.take().map_or_else(Instant::now, |(since, _)| since);
        self.shortage = shortage.map(|error| (since, error));
        self.unproven.drain(..self.unproven.len().saturating_sub(MOST_UNPROVEN));
        admitted
    }

    /// Fails while callers cannot be accepted, and dropping silent ones has not helped.
    pub fn check(&self) -> Result<()> {
        match &self.shortage {
            Some((since, error)) if since.elapsed() > TIME_TO_GREET_WITHOUT_FILES * 3 / 2 => {
                error.clone()
            }
            _ => Ok(()),
        }
    }

    fn hear_greetings<T: Pod>(
        &mut self,
        secret_for: impl Fn(&T) -> Option<Secret>,
    ) -> Vec<(Uninherited, T)> {
        let allowed =
            if self.shortage.is_some() { TIME_TO_GREET_WITHOUT_FILES } else { TIME_TO_GREET };
        let mut admitted = Vec::new();
        for mut visitor in std::mem::take(&mut self.unproven) {
            let unheard = &mut bytemuck::bytes_of_mut(&mut visitor.greeting)[visitor.filled..];
            let Ok(heard) = read_some(&visitor.socket, unheard) else { continue };
            visitor.filled += heard;
            if visitor.filled < size_of::<Greeting>() {
                self.unproven.extend((visitor.came.elapsed() < allowed).then_some(visitor));
            } else if let Some(secret) = secret_for(&visitor.greeting.body())
                && let Some(answer) = visitor.greeting.verify(&secret, &visitor.challenge)
                && write_short(&visitor.socket, &answer).is_ok()
            {
                admitted.push((visitor.socket, visitor.greeting.body()));
            }
        }
        admitted
    }
}

impl Visitor {
    fn challenge(socket: Uninherited) -> Option<Self> {
        let challenge = random().ok().filter(|_| !is_other_user(&socket))?;
        socket.set_nonblocking(true).ok()?;
        // A Unix socket has no such option.
        let _ = socket.set_tcp_nodelay(true);
        write_short(&socket, &challenge).ok()?;
        Some(Self {
            socket,
            came: Instant::now(),
            challenge,
            greeting: Greeting::zeroed(),
            filled: 0,
        })
    }
}
