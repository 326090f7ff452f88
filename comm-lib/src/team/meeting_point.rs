//! Where the ranks of an id meet. Each says where it is, and all are told the roster.
//!
//! A process has one listener for all its ids on an interface. So an id that nobody uses, or whose
//! start has failed, holds no thread and no file of its own.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::roster::Seat;
use super::timer::{JOINING, timeout_error};
use crate::error::Doing;
use crate::fork::{PerProcess, Uninherited};
use crate::id::Invitation;
use crate::net::{self, Reception, Secret};
use crate::{Error, ErrorKind, Result, log, thread};

const INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// How long latecomers are told why a meeting failed.
const AFTERMATH: Duration = Duration::from_secs(60);

type Name = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hello {
    pub name: Name,
    pub seat: Seat,
    pub rank: u32,
    pub size: u32,
    pub timeout_ms: u64,
    pub settings: [u8; 16],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Answer {
    /// [`ROSTER`], [`MISSING`], or [`FAILED`] plus an index into [`FAILURES`].
    pub kind: u32,
    pub length: u32,
}

/// The tag and the seats follow.
pub(super) const ROSTER: u32 = 0;
/// The ranks that have not come follow, as `u32`s, and then another answer.
pub(super) const MISSING: u32 = 1;
/// The text of an error follows.
pub(super) const FAILED: u32 = 2;
pub(super) const FAILURES: [ErrorKind; 4] =
    [ErrorKind::InvalidUsage, ErrorKind::Timeout, ErrorKind::Remote, ErrorKind::System];

/// How `open_meeting` reaches a running listener.
struct Listening {
    addresses: (Name, Option<SocketAddr>),
    new_ids: Sender<Invitation>,
}

static LISTENERS: PerProcess<HashMap<Option<IpAddr>, Listening>> = PerProcess::new();

/// A new id. Without `ip` it serves only this machine.
pub(crate) fn open_meeting(ip: Option<IpAddr>) -> Result<Invitation> {
    let (name, secret, mut listeners) = (net::random()?, net::random()?, LISTENERS.lock());
    if let Some(listening) = listeners.get(&ip) {
        let invitation = Invitation::new(name, secret, listening.addresses, false);
        if listening.new_ids.send(invitation).is_ok() {
            return Ok(invitation);
        }
    }
    let socket = ip.map(net::listen_on_free_port).transpose()?;
    let addresses = (net::random()?, socket.as_deref().and_then(net::address_of));
    let (invitation, (new_ids, received)) =
        (Invitation::new(name, secret, addresses, false), channel());
    Listener::start(invitation, socket, Some((ip, received)))?;
    listeners.insert(ip, Listening { addresses, new_ids });
    Ok(invitation)
}

/// Opens the meeting point of an id that says where it is to be.
pub(super) fn host_meeting(invitation: &Invitation) -> Result<()> {
    let listen = |address: SocketAddr| {
        net::listen(&address.into()).doing(&format!("rank 0 listening on {address}"))
    };
    Listener::start(*invitation, invitation.address.get().map(listen).transpose()?, None)
}

struct Listener {
    reception: Reception,
    /// Its key in [`LISTENERS`], and the ids that come from there. None for an id that rank 0 hosts.
    shared: Option<(Option<IpAddr>, Receiver<Invitation>)>,
    /// Of every id that it serves.
    secrets: HashMap<Name, Secret>,
    meetings: HashMap<Name, Meeting>,
    failed: HashMap<Name, (Error, Instant)>,
}

impl Listener {
    fn start(
        first: Invitation,
        socket: Option<Uninherited>,
        shared: Option<(Option<IpAddr>, Receiver<Invitation>)>,
    ) -> Result<()> {
        let local = match net::listen(&net::local_address(first.socket)) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                return Err(Error::usage("two callers joined as rank 0"));
            }
            listening => listening.doing("listening for the ranks")?,
        };
        let listener = Self {
            reception: Reception::new([local].into_iter().chain(socket).collect()),
            shared,
            secrets: [(first.name, first.secret)].into(),
            meetings: HashMap::new(),
            failed: HashMap::new(),
        };
        thread::spawn(c"comm-meeting", move || listener.serve())
    }

    fn serve(mut self) {
        let mut has_warned = false;
        loop {
            self.reception.wait(if self.meetings.is_empty() { IDLE_INTERVAL } else { INTERVAL });
            self.admit();
            if let Err(error) = self.reception.check()
                && !std::mem::replace(&mut has_warned, true)
            {
                log::alert(format_args!("an id's meeting point: {error}"));
            }
            let ended = self.take_ended();
            let answer =
                || ended.into_iter().for_each(|(meeting, outcome)| meeting.answer(outcome));
            if self.unregister_if_idle() {
                // A rank that has its answer may listen at the same address at once.
                drop(self);
                return answer();
            }
            answer();
        }
    }

    fn take_new_ids(&mut self) {
        let new = self.shared.iter().flat_map(|(_, new_ids)| new_ids.try_iter());
        self.secrets.extend(new.map(|invitation| (invitation.name, invitation.secret)));
    }

    fn admit(&mut self) {
        self.take_new_ids();
        for (socket, hello) in
            self.reception.admit(|hello: &Hello| self.secrets.get(&hello.name).copied())
        {
            let guest = Guest { socket, hello, came: Instant::now(), told_of: 0 };
            match self.failed.get(&hello.name) {
                Some((error, _)) => guest.refuse(error),
                None => self.meetings.entry(hello.name).or_default().0.push(guest),
            }
        }
    }

    /// Each comes with its communicator's tag, or its error.
    fn take_ended(&mut self) -> Vec<(Meeting, Result<Name>)> {
        let mut ended = Vec::new();
        for (name, mut meeting) in std::mem::take(&mut self.meetings) {
            let outcome = match self.reception.check().and_then(|()| meeting.is_complete()) {
                Ok(false) => {
                    self.meetings.insert(name, meeting);
                    continue;
                }
                // An id that rank 0 hosts serves one communicator after another.
                Ok(true) if self.shared.is_none() => net::random(),
                outcome => outcome.map(|_| name),
            };
            match &outcome {
                Err(error) if self.shared.is_some() => {
                    _ = self.failed.insert(name, (error.clone(), Instant::now()))
                }
                _ => _ = self.secrets.remove(&name),
            }
            ended.push((meeting, outcome));
        }
        for (name, _) in self.failed.extract_if(|_, (_, failed)| failed.elapsed() > AFTERMATH) {
            self.secrets.remove(&name);
        }
        ended
    }

    fn unregister_if_idle(&mut self) -> bool {
        if let Some(&(ip, _)) = self.shared.as_ref().filter(|_| self.secrets.is_empty()) {
            let mut listeners = LISTENERS.lock();
            self.take_new_ids();
            if self.secrets.is_empty() {
                listeners.remove(&ip);
            }
        }
        self.secrets.is_empty()
    }
}

struct Guest {
    socket: Uninherited,
    hello: Hello,
    came: Instant,
    /// How many guests there were when it was last told who is missing.
    told_of: usize,
}

impl Guest {
    /// A rank that has died meanwhile is found out by the others.
    fn tell(&self, kind: u32, payload: &[u8]) {
        let header = Answer { kind, length: payload.len() as u32 };
        let _ = net::write_short(&self.socket, &[bytemuck::bytes_of(&header), payload].concat());
    }

    fn refuse(&self, error: &Error) {
        let index = FAILURES.iter().position(|kind| *kind == error.kind()).unwrap_or(0);
        self.tell(FAILED + index as u32, error.to_string().as_bytes());
    }
}

/// The ranks that have come for one id. There is at least one.
#[derive(Default)]
struct Meeting(Vec<Guest>);

impl Meeting {
    fn is_complete(&mut self) -> Result<bool> {
        let guests = &mut self.0;
        guests.sort_by_key(|guest| guest.hello.rank);
        guests.windows(2).try_for_each(|pair| check_fit(&pair[0].hello, &pair[1].hello))?;
        let (present, size) = (guests.len(), guests[0].hello.size);
        if present == size as usize {
            return Ok(true);
        }
        let is_missing =
            |rank: &u32| guests.binary_search_by_key(rank, |guest| guest.hello.rank).is_err();
        let missing: Vec<_> = (0..size).filter(is_missing).collect();
        for guest in guests {
            let timeout = Duration::from_millis(guest.hello.timeout_ms);
            if guest.came.elapsed() > timeout {
                return Err(timeout_error(
                    &Vec::from_iter(missing.iter().map(|rank| *rank as usize)),
                    JOINING,
                    timeout,
                ));
            }
            if net::read_some(&guest.socket, &mut [0]).is_err() {
                return Err(super::died_in_the_start(guest.hello.rank as usize));
            }
            if guest.told_of != present && guest.came.elapsed() > 2 * INTERVAL {
                guest.told_of = present;
                guest.tell(MISSING, bytemuck::cast_slice(&missing));
            }
        }
        Ok(false)
    }

    fn answer(mut self, outcome: Result<Name>) {
        let seats: Vec<_> = self.0.iter().map(|guest| guest.hello.seat).collect();
        let roster = outcome.map(|tag| [&tag, bytemuck::cast_slice(&seats)].concat());
        // A rank of this process may end it as soon as it has its answer.
        self.0.sort_by_key(|guest| guest.hello.seat.process.is_current());
        for guest in &self.0 {
            match &roster {
                Ok(roster) => guest.tell(ROSTER, roster),
                Err(error) => guest.refuse(error),
            }
        }
    }
}

fn check_fit(first: &Hello, second: &Hello) -> Result<()> {
    let (one, other) = (first.rank, second.rank);
    Err(Error::usage(if first.size != second.size {
        format!("rank {one} expects {} ranks, but rank {other} expects {}", first.size, second.size)
    } else if one == other {
        format!("two callers joined as rank {one}")
    } else if first.settings != second.settings {
        format!("ranks {one} and {other} differ in NCCL_PROTO, NCCL_ALGO or a threshold")
    } else {
        return Ok(());
    }))
}
