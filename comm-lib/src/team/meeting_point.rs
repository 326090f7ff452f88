//! The thread that an id names. Each rank tells it where it is, and it tells all of them the roster.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use socket2::Socket;

use super::roster::Seat;
use super::{JOINING, timeout_error};
use crate::error::Doing;
use crate::id::Invitation;
use crate::net::{self, Reception, Uninherited};
use crate::{Error, ErrorKind, Result, background};

const INTERVAL: Duration = Duration::from_millis(50);
/// How long latecomers are told why a meeting failed.
const AFTERMATH: Duration = Duration::from_secs(60);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hello {
    pub seat: Seat,
    pub rank: u32,
    pub size: u32,
    pub timeout_ms: u64,
    pub settings: [u8; 16],
}

/// The tag and the seats follow, or the text of an error.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Answer {
    /// 0, or 1 more than an index into [`FAILURES`].
    pub failure: u32,
    pub length: u32,
}

pub(super) const FAILURES: [ErrorKind; 3] =
    [ErrorKind::InvalidUsage, ErrorKind::Timeout, ErrorKind::Remote];

/// A new meeting point. Without `ip` it serves only this machine.
pub(crate) fn open_meeting(ip: Option<IpAddr>) -> Result<Invitation> {
    let listen =
        |ip| net::listen(&SocketAddr::new(ip, 0).into()).doing(&format!("listening on {ip}"));
    let listener = ip.map(listen).transpose()?;
    let address = listener.as_ref().and_then(net::address_of);
    let invitation = Invitation::new(net::random()?, net::random()?, address, false);
    start(&invitation, listener, AFTERMATH).map(|()| invitation)
}

/// Opens the meeting point of an id that says where it is to be.
pub(super) fn host_meeting(invitation: &Invitation) -> Result<()> {
    let listen = |address: SocketAddr| {
        net::listen(&address.into()).doing(&format!("rank 0 listening on {address}"))
    };
    // The address must be free for the next attempt at once.
    start(invitation, invitation.address.get().map(listen).transpose()?, Duration::ZERO)
}

fn start(invitation: &Invitation, listener: Option<Socket>, aftermath: Duration) -> Result<()> {
    let local = match net::listen(&net::local_address(invitation.name)) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            return Err(Error::usage("two callers joined as rank 0"));
        }
        listening => listening.doing("listening for the ranks")?,
    };
    let reception =
        Reception::new([local].into_iter().chain(listener).collect(), invitation.secret);
    let tag = if invitation.rank_0_hosts == 0 { invitation.name } else { net::random()? };
    background::spawn("comm-meeting", move || serve(reception, tag, aftermath)).map(drop)
}

struct Guest {
    socket: Uninherited,
    hello: Hello,
    came: Instant,
}

fn serve(mut reception: Reception, tag: [u8; 16], aftermath: Duration) {
    let mut guests = Vec::new();
    let gathered = gather(&mut reception, &mut guests);
    let seats: Vec<_> = guests.iter().map(|guest| guest.hello.seat).collect();
    // A rank of this process may end it as soon as it has its answer.
    guests.sort_by_key(|guest| guest.hello.seat.process.is_current());
    match gathered {
        Ok(()) => {
            drop(reception);
            let roster = [&tag, bytemuck::cast_slice(&seats)].concat();
            guests.iter().for_each(|guest| answer(&guest.socket, 0, &roster));
        }
        Err(error) => {
            let failure = FAILURES.iter().position(|kind| *kind == error.kind()).unwrap_or(0) + 1;
            let refuse = |socket: &Socket| answer(socket, failure, error.to_string().as_bytes());
            let mut reception = (!aftermath.is_zero()).then_some(reception);
            guests.drain(..).for_each(|guest| refuse(&guest.socket));
            let failed = Instant::now();
            while let Some(reception) = reception.as_mut().filter(|_| failed.elapsed() < aftermath)
            {
                reception.admit::<Hello>(aftermath).iter().for_each(|(socket, _)| refuse(socket));
            }
        }
    }
}

/// Fills `guests`, in rank order.
fn gather(reception: &mut Reception, guests: &mut Vec<Guest>) -> Result<()> {
    loop {
        let patience = if guests.is_empty() { Duration::from_secs(10) } else { INTERVAL };
        let arrivals = reception.admit(patience).into_iter();
        guests.extend(arrivals.map(|(socket, hello)| Guest {
            socket: Uninherited::new(socket),
            hello,
            came: Instant::now(),
        }));
        guests.sort_by_key(|guest| guest.hello.rank);
        guests.windows(2).try_for_each(|pair| check_fit(&pair[0].hello, &pair[1].hello))?;
        let Some(size) = guests.first().map(|guest| guest.hello.size as usize) else { continue };
        if guests.len() == size {
            return Ok(());
        }
        for Guest { socket, hello, came } in guests.iter() {
            let timeout = Duration::from_millis(hello.timeout_ms);
            if came.elapsed() > timeout {
                let is_missing =
                    |rank: &usize| guests.iter().all(|guest| guest.hello.rank as usize != *rank);
                return Err(timeout_error(
                    &(0..size).filter(is_missing).collect::<Vec<_>>(),
                    JOINING,
                    timeout,
                ));
            }
            if net::read_some(socket, &mut [0]).is_err() {
                return Err(super::gone_error(hello.rank as usize, "died", JOINING));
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

/// A rank that has died meanwhile is found out by the others.
fn answer(socket: &Socket, failure: usize, payload: &[u8]) {
    let header = Answer { failure: failure as u32, length: payload.len() as u32 };
    let _ = net::write_short(socket, &[bytemuck::bytes_of(&header), payload].concat());
}
