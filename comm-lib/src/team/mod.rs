//! The ranks of one communicator: how they meet, what they share, and how each learns that
//! another has failed.

mod control;
mod failures;
mod handover;
mod joining;
pub(crate) mod letter;
mod meeting_point;
mod process;
mod progress;
mod roster;
pub(crate) mod segment;
mod status_file;
mod timer;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crate::fork::{Generation, Uninherited};
use crate::net::{Caller, Key, Purpose, Refusal};
use crate::thread::Background;
use crate::{Backend, Config, Error, ErrorKind, Result};
use control::Control;
pub(crate) use joining::join;
pub(crate) use meeting_point::open_meeting;
use process::Pulse;
use progress::{Fate, Presence};
pub(crate) use progress::{Plane, Wait};
pub(crate) use roster::{Roster, short_name};
use segment::Segment;
pub(crate) use status_file::StatusFile;
use timer::JOINING;
pub(crate) use timer::Timer;

pub(crate) const MAX_RANKS: usize = 64;
const MONITOR_INTERVAL: Duration = Duration::from_millis(100);

/// What a rank knows from elsewhere that dooms a start, such as a death in the parent.
pub(crate) type News<'a> = &'a dyn Fn() -> Result<()>;

pub(crate) struct Team {
    pub rank: usize,
    pub size: usize,
    timeout_ns: AtomicU64,
    warn_interval: Duration,
    pub link_timeout: Duration,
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
    first_loss: OnceLock<Error>,
    is_aborted: AtomicBool,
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
        let segment = handover::share_segment(&roster, planes, config, news)?;
        let places: Vec<_> =
            (0..size).map(|peer| roster.neighbours(rank).position(|local| local == peer)).collect();
        let team = Arc::new(Self {
            rank,
            size,
            timeout_ns: AtomicU64::default(),
            warn_interval: config.warn_interval,
            link_timeout: config.link_timeout,
            pulse: places[rank].map_or(Ok(None), |place| Pulse::hold(&segment.file, place))?,
            roster,
            segment,
            places,
            remote_presences: (0..size).map(|_| Presence::default()).collect(),
            control: Control::default(),
            generation: Generation::current(),
            waits: Mutex::default(),
            error: OnceLock::new(),
            first_loss: OnceLock::new(),
            is_aborted: AtomicBool::new(false),
        });
        team.set_timeout(config.timeout);
        if team.pulse.is_some() {
            team.presence(rank).set_fate(Fate::Pulsing);
        }
        failures::leave_at_exit(&team);
        team.control.connect(&team, config, news).map_err(|error| team.fail(error))?;
        Ok(team)
    }

    /// A thread that keeps other machines and the status file up to date, if there are any.
    pub fn monitor(self: &Arc<Self>, mut file: Option<StatusFile>) -> Result<Option<Background>> {
        let (is_needed, team) = (file.is_some() || self.spans_machines(), self.clone());
        let step = move || {
            team.control.exchange_notes(&team);
            if let Some(file) = &mut file {
                let waits: Vec<_> =
                    team.waits().iter().map(|wait| (*wait, team.absent_from(wait))).collect();
                // A full disk must not stop the communication.
                let _ = file.update(&waits, team.check().and_then(|()| team.check_losses()).err());
            }
            MONITOR_INTERVAL
        };
        is_needed.then(|| Background::start(c"comm-monitor", step)).transpose()
    }

    /// Several centuries if there is no limit.
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns.load(Ordering::Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ns.store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    pub fn start_timer(&self) -> Timer {
        Timer::start(self.roster.tag, self.rank, self.warn_interval)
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
        .retrying_for(self.link_timeout)
    }

    /// Has a connection that carries this rank's data closed for writing when the rank leaves.
    pub fn end_on_leaving(&self, socket: &Arc<Uninherited>) {
        self.control.add_data_stream(socket);
        if self.presence(self.rank).fate() == Fate::Left {
            self.control.end_data_streams();
        }
    }

    /// The other end of such a connection, once it has been opened.
    pub fn answer(
        &self,
        remote: usize,
        plane: Plane,
        purpose: Purpose,
    ) -> Result<Option<Uninherited>> {
        self.roster
            .door
            .as_ref()
            .map_or(Ok(None), |door| door.take(&self.key(remote, plane, purpose)))
    }

    pub fn call_error(&self, remote: usize, refusal: Refusal) -> Error {
        Error::new(
            ErrorKind::System,
            format!("calling rank {remote} at {}: {refusal}", self.address(remote)),
        )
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

    /// For a remote rank, a count that grows while its news arrives.
    pub fn times_heard(&self, peer: usize) -> Option<u32> {
        self.place(peer).is_none().then(|| self.presence(peer).times_heard.load(Ordering::Acquire))
    }

    /// Set once `rank` has closed its mappings of its peers' GPU memory.
    pub fn has_unmapped(&self, rank: usize) -> &AtomicBool {
        &self.presence(rank).has_unmapped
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

    /// The same, or else the rank that is `awaited`.
    pub fn missing_from(&self, wait: &Wait, awaited: usize) -> Vec<usize> {
        Some(self.absent_from(wait)).filter(|absent| !absent.is_empty()).unwrap_or(vec![awaited])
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

pub(crate) fn validate_rank(rank: usize, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(Error::argument(format!("there is no rank {rank} among {size}"))),
        _ => Err(Error::argument(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

fn died_in_the_start(peer: usize) -> Error {
    Error::new(
        ErrorKind::Remote,
        format!("rank {peer} died or failed before it finished {JOINING}"),
    )
}

fn version_error() -> Error {
    Error::usage("the ranks use different versions of the library")
}
