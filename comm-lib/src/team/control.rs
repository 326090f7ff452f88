//! The news that ranks on different machines send each other beside their data: how far they have
//! come, that they failed, that they left. A connection that closes without that is a death.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use socket2::Socket;

use super::progress::{Fate, Plane};
use super::segment::LONGEST_FAILURE;
use super::{JOINING, News, Team, gone_error, nap, timeout_error};
use crate::error::Doing;
use crate::net::{self, Caller, Purpose, Refusal, Uninherited};
use crate::{Error, ErrorKind, Result};

/// A stopped process reads nothing, and its full buffer would look like a dead machine.
const SILENCE: Duration = Duration::from_secs(3);
const INTERVAL_WHEN_SILENT: Duration = Duration::from_secs(1);

/// The text of a failure follows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Note {
    entered: [u64; Plane::ALL.len()],
    leaves: u32,
    length: u32,
}

struct Remote {
    rank: usize,
    outgoing: Uninherited,
    incoming: Uninherited,
    unread: Vec<u8>,
    heard: Instant,
    told: Instant,
}

/// The remote ranks that are still there.
#[derive(Default)]
pub(super) struct Control(Mutex<Vec<Remote>>);

struct Connecting {
    rank: usize,
    caller: Caller,
    outgoing: Option<Uninherited>,
    incoming: Option<Uninherited>,
}

impl Control {
    fn remotes(&self) -> MutexGuard<'_, Vec<Remote>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each end calls the other, so either finds out at once if the other has died.
    pub fn connect(&self, team: &Team, link_timeout: Duration, news: News) -> Result<()> {
        let start = |rank| Connecting {
            rank,
            caller: team.caller(rank, Plane::Host, Purpose::Control),
            outgoing: None,
            incoming: None,
        };
        let mut pending: Vec<_> =
            team.peers().filter(|peer| team.place(*peer).is_none()).map(start).collect();
        let started = Instant::now();
        while !pending.is_empty() {
            for mut peer in std::mem::take(&mut pending) {
                peer.advance(team, link_timeout)?;
                match peer {
                    Connecting {
                        rank, outgoing: Some(outgoing), incoming: Some(incoming), ..
                    } => {
                        let now = Instant::now();
                        self.remotes().push(Remote {
                            rank,
                            outgoing,
                            incoming,
                            unread: Vec::new(),
                            heard: now,
                            told: now,
                        });
                    }
                    _ => pending.push(peer),
                }
            }
            team.check().and_then(|()| news())?;
            if started.elapsed() > team.timeout && !pending.is_empty() {
                return Err(timeout_error(
                    &pending.iter().map(|peer| peer.rank).collect::<Vec<_>>(),
                    JOINING,
                    team.timeout,
                ));
            }
            nap(started);
        }
        Ok(())
    }

    /// Reads the peers' notes and sends them one, which their machines must acknowledge.
    pub fn exchange_notes(&self, team: &Team) {
        let (note, mut unreachable) = (note(team, false, ""), None);
        self.remotes().retain_mut(|remote| {
            let Err(error) = remote.listen(team).and_then(|()| remote.reassure(&note)) else {
                return true;
            };
            // Its last words may have come meanwhile.
            let _ = remote.listen(team);
            use io::ErrorKind::*;
            if team.presence(remote.rank).fate() != Fate::Left {
                team.presence(remote.rank).set_fate(Fate::Died);
                if matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable) {
                    unreachable = Some(remote.rank);
                }
            }
            false
        });
        if let Some(rank) = unreachable {
            let message = format!(
                "rank {rank} is unreachable: its machine acknowledged nothing within COMM_LINK_TIMEOUT"
            );
            team.fail(Error::new(ErrorKind::Remote, message));
        }
    }

    /// Tells every remote rank of a `failure`, or that this one `leaves`.
    pub fn announce(&self, team: &Team, leaves: bool, failure: &str) {
        let note = note(team, leaves, failure);
        for remote in self.remotes().iter() {
            // One that cannot be told is gone, which the next exchange finds.
            let _ = net::write_short(&remote.outgoing, &note);
        }
    }
}

fn note(team: &Team, leaves: bool, failure: &str) -> Vec<u8> {
    let text = &failure.as_bytes()[..failure.len().min(LONGEST_FAILURE)];
    let entered =
        team.presence(team.rank).entered.each_ref().map(|number| number.load(Ordering::Relaxed));
    [bytemuck::bytes_of(&Note { entered, leaves: leaves.into(), length: text.len() as u32 }), text]
        .concat()
}

impl Connecting {
    fn advance(&mut self, team: &Team, link_timeout: Duration) -> Result<()> {
        let gone = || gone_error(self.rank, "died or failed", JOINING);
        match &self.outgoing {
            Some(outgoing) => drop(net::read_some(outgoing, &mut [0]).map_err(|_| gone())?),
            None => match self.caller.advance() {
                Ok(socket) => {
                    self.outgoing =
                        socket.map(|socket| watched(socket, link_timeout)).transpose()?
                }
                Err(Refusal::Absent) => {
                    return Err(Error::new(
                        ErrorKind::Remote,
                        format!("{}: nobody listens at {}", gone(), team.address(self.rank)),
                    ));
                }
                Err(refusal) => return Err(team.call_error(self.rank, refusal)),
            },
        }
        if self.incoming.is_none() {
            self.incoming =
                team.answer(self.rank, Plane::Host, Purpose::Control).map(Uninherited::new);
        }
        Ok(())
    }
}

fn watched(socket: Socket, link_timeout: Duration) -> Result<Uninherited> {
    let longest = Duration::from_millis(i32::MAX as u64);
    socket
        .set_tcp_user_timeout(Some(link_timeout.clamp(Duration::from_millis(1), longest)))
        .doing("setting COMM_LINK_TIMEOUT")?;
    // Without backing off, more retransmissions fit in that time. Not every kernel can.
    let _ = socket.set_tcp_thin_linear_timeouts(true);
    Ok(Uninherited::new(socket))
}

impl Remote {
    fn listen(&mut self, team: &Team) -> io::Result<()> {
        let mut buffer = [0; 4096];
        loop {
            let length = net::read_some(&self.incoming, &mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            self.heard = Instant::now();
            self.unread.extend(&buffer[..length]);
            while let Some(used) = self.apply_first_note(team) {
                self.unread.drain(..used);
            }
        }
    }

    fn apply_first_note(&self, team: &Team) -> Option<usize> {
        let (note, rest) = self.unread.split_at_checked(size_of::<Note>())?;
        let note: Note = bytemuck::pod_read_unaligned(note);
        let failure = rest.get(..LONGEST_FAILURE.min(note.length as usize))?;
        let presence = team.presence(self.rank);
        for (known, number) in presence.entered.iter().zip(note.entered) {
            known.fetch_max(number, Ordering::Relaxed);
        }
        if !failure.is_empty() {
            team.segment.failure().write(self.rank, &String::from_utf8_lossy(failure));
        }
        if note.leaves != 0 {
            presence.set_fate(Fate::Left);
        }
        Some(size_of::<Note>() + failure.len())
    }

    fn reassure(&mut self, note: &[u8]) -> io::Result<()> {
        // Nothing comes this way, except the news that the connection has failed.
        net::read_some(&self.outgoing, &mut [0])?;
        if self.heard.elapsed() < SILENCE || self.told.elapsed() > INTERVAL_WHEN_SILENT {
            self.told = Instant::now();
            net::write_short(&self.outgoing, note)?;
        }
        Ok(())
    }
}
