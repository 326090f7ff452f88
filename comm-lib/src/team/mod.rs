//! The ranks of one communicator: how they meet, what they share, and how each learns that
//! another has failed.

mod control;
mod departures;
mod handover;
mod joining;
pub(crate) mod letter;
mod meeting_point;
mod process;
mod progress;
mod roster;
pub(crate) mod segment;
mod status_file;

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::background::Background;
use crate::net::{Caller, Generation, Key, Purpose, Refusal};
use crate::{Backend, Config, Error, ErrorKind, Result, log};
use control::Control;
use departures::Vigil;
pub(crate) use joining::join;
pub(crate) use meeting_point::open_meeting;
use process::Pulse;
use progress::{Fate, Presence};
pub(crate) use progress::{Plane, Wait};
pub(crate) use roster::{Roster, short_name};
use segment::Segment;
pub(crate) use status_file::StatusFile;

pub(crate) const MAX_RANKS: usize = 64;
const JOINING: &str = "the communicator's start";
const MONITOR_INTERVAL: Duration = Duration::from_millis(100);

/// What a rank knows from elsewhere that dooms a start, such as a death in the parent.
pub(crate) type News<'a> = &'a dyn Fn() -> Result<()>;

pub(crate) struct Team {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub roster: Roster,
    pub segment: Segment,
    /// Where each rank of this machine is in the segment.
    places: Vec<Option<usize>>,
    remote_presences: Vec<Presence>,
    pulse: Option<Pulse>,
    generation: Generation,
    control: Control,
    waits: Mutex<Vec<Wait>>,
    error: OnceLock<Error>,
}

/// Keeps a [`Wait`] on its team's list.
pub(crate) struct Noted<'a>(&'a Team, Wait);

impl Drop for Noted<'_> {
    fn drop(&mut self) {
        self.0.remove_wait(&self.1);
    }
}

impl Team {
    /// Returns once this rank is linked to the others, who may still be on their way.
    pub fn form(roster: Roster, config: &Config, news: News) -> Result<Arc<Self>> {
        let (rank, size) = (roster.rank, roster.size());
        let planes = if config.backend == Backend::Host { 1 } else { Plane::ALL.len() };
        let segment = handover::share_segment(&roster, planes, config.timeout, news)?;
        let places: Vec<_> =
            (0..size).map(|peer| roster.neighbours(rank).position(|local| local == peer)).collect();
        let team = Arc::new(Self {
            rank,
            size,
            timeout: config.timeout,
            pulse: places[rank].and_then(|place| Pulse::hold(&segment.file, place)),
            roster,
            segment,
            places,
            remote_presences: (0..size).map(|_| Presence::default()).collect(),
            control: Control::default(),
            generation: Generation::current(),
            waits: Mutex::default(),
            error: OnceLock::new(),
        });
        if team.pulse.is_some() {
            team.presence(rank).set_fate(Fate::Pulsing);
        }
        departures::leave_at_exit(&team);
        team.control.connect(&team, config.link_timeout, news).map_err(|error| team.fail(error))?;
        Ok(team)
    }

    /// A thread that watches other processes, and keeps other machines and the status file up to
    /// date, if there are any.
    pub fn monitor(self: &Arc<Self>, mut file: Option<StatusFile>) -> Result<Option<Background>> {
        let is_needed = file.is_some() || self.peers().any(|peer| !self.shares_process_with(peer));
        let (team, mut vigil) = (self.clone(), Vigil::default());
        let step = move || {
            team.control.exchange_notes(&team);
            vigil.look(&team);
            if let Some(file) = &mut file {
                let waits: Vec<_> =
                    team.waits().iter().map(|wait| (*wait, team.absent_from(wait))).collect();
                // A full disk must not stop the communication.
                let _ = file.update(&waits, team.check().err());
            }
            MONITOR_INTERVAL
        };
        is_needed.then(|| Background::start("comm-monitor", step)).transpose()
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).filter(|peer| *peer != self.rank)
    }

    /// Where `rank` is in the segment, if it is on this machine.
    #[inline]
    pub fn place(&self, rank: usize) -> Option<usize> {
        self.places[rank]
    }

    pub fn spans_machines(&self) -> bool {
        self.roster.door.is_some()
    }

    pub fn shares_process_with(&self, peer: usize) -> bool {
        self.place(peer).is_some()
            && self.roster.seats[self.rank].process == self.roster.seats[peer].process
    }

    #[inline]
    fn presence(&self, rank: usize) -> &Presence {
        self.place(rank)
            .map_or_else(|| &self.remote_presences[rank], |place| self.segment.presence(place))
    }

    fn key(&self, from: usize, plane: Plane, purpose: Purpose) -> Key {
        Key { team: self.roster.tag, from: from as u8, plane: plane as u8, purpose: purpose as u8 }
    }

    pub fn address(&self, remote: usize) -> SocketAddr {
        self.roster.seats[remote].door.get().expect("joining checked that every rank has one")
    }

    /// Opens a connection on which to send to a rank of another machine.
    pub fn caller(&self, remote: usize, plane: Plane, purpose: Purpose) -> Caller {
        Caller::new(
            self.address(remote).into(),
            self.roster.secret,
            &self.key(self.rank, plane, purpose),
        )
    }

    /// The other end of such a connection, once it has been opened.
    pub fn answer(&self, remote: usize, plane: Plane, purpose: Purpose) -> Option<Socket> {
        self.roster.door.as_ref()?.take(&self.key(remote, plane, purpose))
    }

    pub fn call_error(&self, remote: usize, refusal: Refusal) -> Error {
        Error::new(
            ErrorKind::System,
            format!("calling rank {remote} at {}: {refusal}", self.address(remote)),
        )
    }

    /// The error that ended this communicator, here or on another rank.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Some(error) = self.error.get() {
            return Err(error.clone());
        }
        match self.segment.failure().read() {
            None => Ok(()),
            Some(text) => Err(self.fail_locally(Error::new(ErrorKind::Remote, text))),
        }
    }

    /// Ends the communicator on every rank. The first error stands, and is returned.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let first = self.error.get_or_init(|| {
            log::warn(format_args!(
                "rank {} of communicator {}: {error}",
                self.rank,
                short_name(self.roster.tag)
            ));
            self.segment.failure().write(self.rank, &error);
            self.control.announce(self, false, &error.to_string());
            error
        });
        first.clone()
    }

    fn fail_locally(&self, error: Error) -> Error {
        self.error.get_or_init(|| error).clone()
    }

    /// Stops this rank alone: others fail only if they still need it.
    pub fn abort(&self) {
        self.fail_locally(Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        self.leave();
    }

    pub fn was_aborted(&self) -> bool {
        self.error.get().is_some_and(|error| error.kind() == ErrorKind::Aborted)
    }

    /// A forked child holds a copy of its parent's communicator, but is no rank.
    #[inline]
    pub fn is_a_forked_copy(&self) -> bool {
        self.generation.is_past()
    }

    #[inline]
    pub fn check_is_no_copy(&self) -> Result<()> {
        match self.is_a_forked_copy() {
            true => Err(Error::usage("a forked child cannot use its parent's communicator")),
            false => Ok(()),
        }
    }

    pub fn leave(&self) {
        if !self.is_a_forked_copy() && self.presence(self.rank).fate() != Fate::Left {
            self.presence(self.rank).set_fate(Fate::Left);
            self.control.announce(self, true, "");
        }
    }

    /// Whether `peer` will never make another call. This may read `/proc`, so it is slow.
    pub fn is_gone(&self, peer: usize) -> bool {
        let seats = &self.roster.seats;
        match (self.presence(peer).fate(), self.place(peer)) {
            (Fate::Left | Fate::Died, _) => true,
            (_, None) => false,
            (Fate::Pulsing, Some(place))
                if !seats[self.rank].process.can_see(&seats[peer].process) && peer != self.rank =>
            {
                self.pulse.as_ref().is_some_and(|pulse| pulse.has_stopped(place))
            }
            _ => self.roster.sees_dead(peer),
        }
    }

    /// Whether `peer` went without saying so. This is as slow.
    pub fn has_died(&self, peer: usize) -> bool {
        self.is_gone(peer) && self.presence(peer).fate() != Fate::Left
    }

    /// A peer that failed and then left has said why.
    pub fn gone_error(&self, peer: usize, wait: &Wait) -> Error {
        let how =
            if self.presence(peer).fate() == Fate::Left { "left the communicator" } else { "died" };
        self.check().err().unwrap_or_else(|| gone_error(peer, how, &wait.to_string()))
    }

    /// Names the ranks that never entered the call, or else the one that was `awaited`.
    pub fn timeout_error(&self, wait: &Wait, awaited: usize) -> Error {
        if wait.peer == Some(self.rank) {
            let message = format!(
                "{wait} of rank {} with itself found no match within {:?}; put both calls in one group",
                self.rank, self.timeout
            );
            return Error::new(ErrorKind::Timeout, message);
        }
        let absent = Some(self.absent_from(wait)).filter(|absent| !absent.is_empty());
        timeout_error(&absent.unwrap_or(vec![awaited]), &wait.to_string(), self.timeout)
    }

    #[inline]
    pub fn enter(&self, plane: Plane, number: u64) {
        self.presence(self.rank).entered[plane as usize].store(number, Ordering::Relaxed);
    }

    /// The ranks that a call needs and that are not known to be in it.
    pub fn absent_from(&self, wait: &Wait) -> Vec<usize> {
        let is_behind = |peer: &usize| {
            self.presence(*peer).entered[wait.plane as usize].load(Ordering::Relaxed) < wait.number
        };
        wait.peer.map_or_else(|| self.peers().filter(is_behind).collect(), |peer| vec![peer])
    }

    fn waits(&self) -> MutexGuard<'_, Vec<Wait>> {
        self.waits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, wait: Wait) -> Noted<'_> {
        self.add_wait(wait);
        Noted(self, wait)
    }

    pub fn add_wait(&self, wait: Wait) {
        self.waits().push(wait);
    }

    pub fn remove_wait(&self, wait: &Wait) {
        let mut waits = self.waits();
        if let Some(index) = waits.iter().position(|other| other == wait) {
            waits.remove(index);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.leave();
    }
}

pub(crate) fn check_seat(rank: usize, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(Error::argument(format!("there is no rank {rank} among {size}"))),
        _ => Err(Error::argument(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// A pause that is short beside the time that has been spent waiting.
fn nap(started: Instant) {
    std::thread::sleep(
        (started.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(20)),
    );
}

fn gone_error(peer: usize, how: &str, during: &str) -> Error {
    Error::new(ErrorKind::Remote, format!("rank {peer} {how} before it finished {during}"))
}

fn version_error() -> Error {
    Error::usage("the ranks use different versions of the library")
}

fn timeout_error(missing: &[usize], during: &str, waited: Duration) -> Error {
    let noun = if missing.len() == 1 { "rank" } else { "ranks" };
    let ranks: Vec<_> = missing.iter().map(usize::to_string).collect();
    Error::new(
        ErrorKind::Timeout,
        format!("{noun} {} did not arrive at {during} within {waited:?}", ranks.join(", ")),
    )
}
