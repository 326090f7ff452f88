//! A rank's visit to the meeting point.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket};

use super::meeting_point::{Answer, FAILURES, Hello, host_meeting};
use super::roster::{Roster, Seat, spans_machines};
use super::{JOINING, News, nap, timeout_error};
use crate::error::Doing;
use crate::id::{Invitation, digest};
use crate::log::{Subsystem, info};
use crate::net::{self, Caller, Door, Refusal, interface};
use crate::{Config, Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// The meeting point knows who is missing, so its timeout should come first.
const SLACK: Duration = Duration::from_secs(1);

pub(crate) fn join(
    invitation: &Invitation,
    rank: usize,
    size: usize,
    config: &Config,
    news: News,
) -> Result<Roster> {
    let listen =
        |ip| net::listen(&SocketAddr::new(ip, 0).into()).doing(&format!("listening on {ip}"));
    let listener = own_ip(invitation, config)?.map(listen).transpose()?;
    let hello = Hello {
        seat: Seat::here(
            config.machine.as_deref(),
            listener.as_ref().and_then(net::address_of).into(),
        ),
        rank: rank as u32,
        size: size as u32,
        timeout_ms: config.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        settings: digest(&[config.shared_part().as_bytes()]),
    };
    if rank == 0 && invitation.rank_0_hosts != 0 {
        host_meeting(invitation)?;
    }
    let socket = reach(invitation, &hello, config.timeout, news)?;
    let answer = hear_answer(&socket, config.timeout, news)?;
    let (tag, seats) = answer
        .split_first_chunk()
        .filter(|(_, seats)| seats.len() == size * size_of::<Seat>())
        .ok_or_else(super::version_error)?;
    let seats: Vec<Seat> =
        seats.chunks(size_of::<Seat>()).map(bytemuck::pod_read_unaligned).collect();

    let mut door = None;
    if spans_machines(&seats) {
        if let Some(rank) = seats.iter().position(|seat| seat.door.get().is_none()) {
            return Err(Error::usage(format!(
                "rank {rank} has no network address; set NCCL_SOCKET_IFNAME"
            )));
        }
        door = listener.map(|listener| Door::open(listener, invitation.secret)).transpose()?;
    }
    Ok(Roster { tag: *tag, secret: invitation.secret, rank, seats, door: door.map(Arc::new) })
}

/// Where other machines can call this rank, should there be any.
fn own_ip(invitation: &Invitation, config: &Config) -> Result<Option<IpAddr>> {
    match (config.interfaces.as_deref(), invitation.address.get()) {
        (None, Some(meeting_point)) => Ok(source_of_route_to(meeting_point)),
        (None, None) if config.machine.is_none() => Ok(None),
        (list, _) => interface::choose(list),
    }
}

/// Connecting a datagram socket looks up the route, and sends nothing.
fn source_of_route_to(address: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(address).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}

fn reach(invitation: &Invitation, hello: &Hello, timeout: Duration, news: News) -> Result<Socket> {
    let started = Instant::now();
    let call = |address: SockAddr| {
        let mut caller = Caller::new(address, invitation.secret, hello);
        while started.elapsed() <= timeout && news().is_ok() {
            match caller.advance()? {
                Some(socket) => return Ok(socket),
                None => caller.pause(INTERVAL),
            }
        }
        Err(Refusal::Failed(std::io::ErrorKind::TimedOut.into()))
    };
    let address = invitation.address.get();
    let place =
        address.map_or_else(|| "on this machine".to_owned(), |address| format!("at {address}"));
    info!(Subsystem::Bootstrap, "Bootstrap: rank {} calls the meeting point {place}", hello.rank);
    loop {
        let locally = call(net::local_address(invitation.name));
        let refusal = match locally
            .or_else(|refusal| address.map_or(Err(refusal), |address| call(address.into())))
        {
            Ok(socket) => return Ok(socket),
            Err(refusal) => refusal,
        };
        news()?;
        let advice = match (&refusal, invitation.rank_0_hosts != 0) {
            (Refusal::Stranger, true) => "COMM_SECRET must be the same on all ranks",
            (_, true) if started.elapsed() > timeout => {
                return Err(timeout_error(&[0], JOINING, timeout));
            }
            (_, true) => {
                nap(started);
                continue;
            }
            (_, false) => {
                "an id serves one communicator, and its maker must live until all ranks have joined"
            }
        };
        return Err(Error::new(
            ErrorKind::System,
            format!("calling the id's meeting point {place}: {refusal}; {advice}"),
        ));
    }
}

fn hear_answer(socket: &Socket, timeout: Duration, news: News) -> Result<Vec<u8>> {
    let started = Instant::now();
    let read = |length: usize| {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            news()?;
            if started.elapsed() > timeout.saturating_add(SLACK) {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("the id's meeting point did not answer within {timeout:?}"),
                ));
            }
            net::wait_for_input([socket], INTERVAL);
            filled += net::read_some(socket, &mut bytes[filled..]).map_err(|_| {
                Error::new(
                    ErrorKind::Remote,
                    format!("the process with the id's meeting point died during {JOINING}"),
                )
            })?;
        }
        Ok(bytes)
    };
    let header: Answer = bytemuck::pod_read_unaligned(&read(size_of::<Answer>())?);
    let payload = read(usize::from(header.length as u16))?;
    match (header.failure as usize).checked_sub(1).and_then(|index| FAILURES.get(index)) {
        Some(kind) => Err(Error::new(*kind, String::from_utf8_lossy(&payload))),
        None => Ok(payload),
    }
}
