//! The listening side of the handshake. Callers are served side by side, so one that sends
//! garbage or nothing holds up nobody.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use socket2::Socket;

use super::handshake::{Challenge, Greeting, Secret};
use super::{Uninherited, is_other_user, random, read_some, wait_for_input, write_short};

/// Beyond this many unproven callers the oldest is dropped, so that they cannot use up the files.
const MOST_UNPROVEN: usize = 128;
const TIME_TO_GREET: Duration = Duration::from_secs(10);

pub(crate) struct Reception {
    listeners: Vec<Uninherited>,
    secret: Secret,
    unproven: VecDeque<Visitor>,
}

struct Visitor {
    socket: Socket,
    came: Instant,
    challenge: Challenge,
    greeting: Greeting,
    filled: usize,
}

impl Reception {
    pub fn new(listeners: Vec<Socket>, secret: Secret) -> Self {
        let listeners = listeners.into_iter().map(Uninherited::new).collect();
        Self { listeners, secret, unproven: VecDeque::new() }
    }

    /// The callers that have proved themselves, with what they said. Waits at most `longest`.
    pub fn admit<T: Pod>(&mut self, longest: Duration) -> Vec<(Socket, T)> {
        wait_for_input(
            self.listeners
                .iter()
                .map(|listener| &**listener)
                .chain(self.unproven.iter().map(|visitor| &visitor.socket)),
            longest,
        );
        let admitted = self.hear_greetings();
        for index in 0..self.listeners.len() {
            // A few at a time, so that a true caller has time to greet before it is the oldest.
            for _ in 0..MOST_UNPROVEN / 16 {
                match self.listeners[index].accept() {
                    Ok((socket, _)) => self.unproven.extend(Visitor::challenge(socket)),
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => break,
                    // Out of files, most likely. The listener stays readable, so do not spin.
                    Err(_) => {
                        self.unproven.pop_front();
                        std::thread::sleep(Duration::from_millis(1));
                    }
                }
            }
        }
        self.unproven.drain(..self.unproven.len().saturating_sub(MOST_UNPROVEN));
        admitted
    }

    fn hear_greetings<T: Pod>(&mut self) -> Vec<(Socket, T)> {
        let mut admitted = Vec::new();
        for mut visitor in std::mem::take(&mut self.unproven) {
            let unheard = &mut bytemuck::bytes_of_mut(&mut visitor.greeting)[visitor.filled..];
            let Ok(heard) = read_some(&visitor.socket, unheard) else { continue };
            visitor.filled += heard;
            if visitor.filled < size_of::<Greeting>() {
                self.unproven.extend((visitor.came.elapsed() < TIME_TO_GREET).then_some(visitor));
            } else if let Some((body, answer)) =
                visitor.greeting.verify(&self.secret, &visitor.challenge)
                && write_short(&visitor.socket, &answer).is_ok()
            {
                admitted.push((visitor.socket, body));
            }
        }
        admitted
    }
}

impl Visitor {
    fn challenge(socket: Socket) -> Option<Self> {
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
