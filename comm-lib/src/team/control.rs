//! The news that ranks on different machines send each other beside their data: how far they have
//! come, that they failed, that they left. A connection that closes without that is a death.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use socket2::TcpKeepalive;

use super::progress::{Fate, Plane};
use super::segment::LONGEST_FAILURE;
use super::{News, Team, Wait};
use crate::error::Doing;
use crate::fork::Uninherited;
use crate::net::{self, Caller, Purpose, Refusal};
use crate::{Config, Error, Result};

/// A stopped process reads nothing, and its full buffer would look like a dead machine. So after
/// this many notes without one in return, only TCP's keep-alive probes are sent.
const MOST_UNANSWERED: u32 = 30;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// The text of a failure follows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Note {
    entered: [u64; Plane::ALL.len()],
    gave_up: [u64; Plane::ALL.len()],
    loss_code: u32,
    has_left: u8,
    has_ended: u8,
    length: u16,
}

struct Remote {
    rank: usize,
    outgoing: Uninherited,
    incoming: Uninherited,
    unread: Vec<u8>,
    unanswered: u32,
    /// The last note that was sent.
    told: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Control {
    /// Those that are still there.
    remotes: Mutex<Vec<Remote>>,
    data_streams: Mutex<Vec<Weak<Uninherited>>>,
}

struct Connecting {
    rank: usize,
    caller: Caller,
    outgoing: Option<Uninherited>,
    incoming: Option<Uninherited>,
}

impl Control {
    fn remotes(&self) -> MutexGuard<'_, Vec<Remote>> {
        self.remotes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add_data_stream(&self, socket: &Arc<Uninherited>) {
        self.data_streams
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(Arc::downgrade(socket));
    }

    /// The data may come long after the news, so a receiver reads on until its stream ends.
    pub fn end_data_streams(&self) {
        let streams = self.data_streams.lock().unwrap_or_else(PoisonError::into_inner);
        streams
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Write));
    }

    /// Each end calls the other, so either finds out at once if the other has died.
    pub fn connect(&self, team: &Team, config: &Config, news: News) -> Result<()> {
        let start = |rank| Connecting {
            rank,
            caller: team.caller(rank, Plane::Host, Purpose::Control),
            outgoing: None,
            incoming: None,
        };
        let mut pending: Vec<_> =
            team.peers().filter(|peer| team.place(*peer).is_none()).map(start).collect();
        let mut timer = team.start_timer();
        while !pending.is_empty() {
            let mut lost = None;
            for mut peer in std::mem::take(&mut pending) {
                if !peer.advance(team)? {
                    team.presence(peer.rank).set_fate(Fate::Died);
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
                            told: Vec::new(),
                        });
                    }
                    _ => pending.push(peer),
                }
            }
            if let Some(rank) = lost {
                // Another rank may have said why.
                self.exchange_notes(team);
                team.check()?;
                // A firewall that rejects the call looks the same.
                let error = team.lose(rank, &Wait::INIT);
                return Err(Error::new(
                    error.kind(),
                    format!("{error}: nobody listens at {}", team.address(rank)),
                ));
            }
            team.check().and_then(|()| news())?;
            if !pending.is_empty() {
                timer.check(config, &Vec::from_iter(pending.iter().map(|peer| peer.rank)))?;
                timer.nap();
            }
        }
        Ok(())
    }

    /// Reads the peers' notes and sends them one, which their machines must acknowledge.
    pub fn exchange_notes(&self, team: &Team) {
        let mut remotes = self.remotes();
        let note = note(team);
        remotes.retain_mut(|remote| {
            let Err(error) = remote.listen(team).and_then(|()| remote.reassure(&note)) else {
                return true;
            };
            // Its last words may have come meanwhile.
            let _ = remote.listen(team);
            let presence = team.presence(remote.rank);
            presence.has_ended.store(true, Ordering::Release);
            if presence.fate() != Fate::Left {
                presence.set_fate(if net::is_unreachable(&error) {
                    Fate::Unreachable
                } else {
                    Fate::Died
                });
            }
            false
        });
    }

    /// Tells every remote rank of this one's state at once.
    pub fn announce(&self, team: &Team) {
        let mut remotes = self.remotes();
        let note = note(team);
        for remote in remotes.iter_mut().filter(|remote| remote.told != note) {
            // One that cannot be told is gone, which the next exchange finds.
            let _ = remote.tell(&note);
        }
    }
}

/// It repeats any rank's failure, or the news that this rank has left could overtake its cause.
fn note(team: &Team) -> Vec<u8> {
    let own = team.presence(team.rank);
    let load = |number: &AtomicU64| number.load(Ordering::Acquire);
    // In the reverse of the order in which they are set, so that none comes without its cause.
    let mut note = Note {
        has_left: (own.fate() == Fate::Left).into(),
        has_ended: own.has_ended.load(Ordering::Acquire).into(),
        gave_up: own.gave_up.each_ref().map(load),
        loss_code: own.loss_code.load(Ordering::Acquire),
        entered: own.entered.each_ref().map(load),
        length: 0,
    };
    let failure = team.segment.failure().read().unwrap_or_default();
    let text = &failure.as_bytes()[..failure.len().min(LONGEST_FAILURE)];
    note.length = text.len() as u16;
    [bytemuck::bytes_of(&note), text].concat()
}

impl Connecting {
    /// Returns whether the peer is still there.
    fn advance(&mut self, team: &Team) -> Result<bool> {
        match &self.outgoing {
            Some(outgoing) if net::read_some(outgoing, &mut [0]).is_err() => return Ok(false),
            Some(_) => {}
            None => match self.caller.advance() {
                Ok(socket) => {
                    self.outgoing =
                        socket.map(|socket| watched(socket, team.link_timeout)).transpose()?
                }
                Err(Refusal::Absent) => {
                    return Ok(false);
                }
                Err(refusal) => return Err(team.call_error(self.rank, refusal)),
            },
        }
        if self.incoming.is_none() {
            self.incoming = team.answer(self.rank, Plane::Host, Purpose::Control)?;
        }
        Ok(true)
    }
}

fn watched(socket: Uninherited, link_timeout: Duration) -> Result<Uninherited> {
    let longest = Duration::from_millis(i32::MAX as u64);
    socket
        .set_tcp_user_timeout(Some(link_timeout.clamp(Duration::from_millis(1), longest)))
        .doing("setting COMM_LINK_TIMEOUT")?;
    // Without backing off, more retransmissions fit in that time. Not every kernel can.
    let _ = socket.set_tcp_thin_linear_timeouts(true);
    let idle = (link_timeout / 60).clamp(KEEP_ALIVE_INTERVAL, Duration::from_secs(60));
    let probes = TcpKeepalive::new().with_time(idle).with_interval(idle);
    socket.set_tcp_keepalive(&probes).doing("setting TCP's keep-alive")?;
    Ok(socket)
}

impl Remote {
    fn listen(&mut self, team: &Team) -> io::Result<()> {
        let (mut buffer, mut has_heard) = ([0; 4096], false);
        loop {
            let length = net::read_some(&self.incoming, &mut buffer)?;
            if length == 0 {
                team.presence(self.rank).times_heard.fetch_add(has_heard.into(), Ordering::Release);
                return Ok(());
            }
            (self.unanswered, has_heard) = (0, true);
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
        if !failure.is_empty() {
            team.segment.failure().write_text(&String::from_utf8_lossy(failure));
        }
        let presence = team.presence(self.rank);
        for (known, number) in presence.entered.iter().zip(note.entered) {
            known.fetch_max(number, Ordering::Relaxed);
        }
        presence.loss_code.store(note.loss_code, Ordering::Release);
        for (known, number) in presence.gave_up.iter().zip(note.gave_up) {
            known.store(number, Ordering::Release);
        }
        presence.has_ended.fetch_or(note.has_ended != 0, Ordering::Release);
        if note.has_left != 0 {
            presence.set_fate(Fate::Left);
        }
        Some(size_of::<Note>() + failure.len())
    }

    fn reassure(&mut self, note: &[u8]) -> io::Result<()> {
        // Nothing comes this way, except the news that the connection has failed.
        net::read_some(&self.outgoing, &mut [0])?;
        if self.unanswered < MOST_UNANSWERED {
            self.unanswered += 1;
            self.tell(note)?;
        }
        Ok(())
    }

    fn tell(&mut self, note: &[u8]) -> io::Result<()> {
        note.clone_into(&mut self.told);
        net::write_short(&self.outgoing, note)
    }
}
