//! A rank's visit to the meeting point.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use super::News;
use super::meeting_point::{Answer, FAILED, FAILURES, Hello, MISSING, ROSTER, host_meeting};
use super::roster::{Roster, Seat, spans_machines};
use super::timer::{JOINING, Timer};
use crate::error::Doing;
use crate::fork::Uninherited;
use crate::id::{Invitation, digest};
use crate::log::{Subsystem, info};
use crate::net::{self, Caller, Door, Refusal, interface};
use crate::{Config, Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// The meeting point knows who is missing, so its timeout should come first.
const SLACK: Duration = Duration::from_secs(1);
/// How long an unreachable meeting point is called again, as in NCCL. Its address may be wrong.
const RETRY_TIME: Duration = Duration::from_secs(60);

pub(crate) fn join(
    invitation: &Invitation,
    rank: usize,
    size: usize,
    config: &Config,
    news: News,
) -> Result<Roster> {
    let listener = own_ip(invitation, config)?.map(net::listen_on_free_port).transpose()?;
    let hello = Hello {
        name: invitation.name,
        seat: Seat::here(
            config.machine.as_deref(),
            listener.as_deref().and_then(net::address_of).into(),
        )?,
        rank: rank as u32,
        size: size as u32,
        timeout_ms: config.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        settings: digest(&[config.shared_part().as_bytes()]),
    };
    if rank == 0 && invitation.rank_0_hosts != 0 {
        host_meeting(invitation)?;
    }
    let timer = || Timer::start(invitation.name, rank, config.warn_interval);
    let answer =
        hear_answer(&reach(invitation, &hello, config, timer(), news)?, config, timer(), news)?;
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
        (None, Some(meeting_point)) => match source_of_route_to(meeting_point) {
            Err(error) if net::is_out_of_files(&error) => Err(error).doing("looking up a route"),
            source => Ok(source.ok()),
        },
        (None, None) if config.machine.is_none() => Ok(None),
        _ => interface::choose(config),
    }
}

/// Connecting a datagram socket looks up the route, and sends nothing.
fn source_of_route_to(address: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address).and_then(|()| socket.local_addr()).map(|own| own.ip())
}

fn reach(
    invitation: &Invitation,
    hello: &Hello,
    config: &Config,
    mut timer: Timer,
    news: News,
) -> Result<Uninherited> {
    let address = invitation.address.get();
    let place =
        address.map_or_else(|| "on this machine".to_owned(), |address| format!("at {address}"));
    info!(Subsystem::Bootstrap, "Bootstrap: rank {} calls the meeting point {place}", hello.rank);
    let doing = format!("calling the id's meeting point {place}");
    let rank_0_hosts = invitation.rank_0_hosts != 0;
    let awaited: &[usize] = if rank_0_hosts { &[0] } else { &[] };
    let call = |address: SockAddr, timer: &mut Timer| {
        let mut caller = Caller::new(address, invitation.secret, hello)
            .retrying_for(RETRY_TIME.min(config.link_timeout));
        loop {
            match caller.advance() {
                Ok(None) => caller.pause(INTERVAL),
                Err(Refusal::Failed(error)) if net::is_out_of_files(&error) => {
                    return Err(error).doing(&doing);
                }
                ended => return Ok(ended.map(|socket| socket.expect("the call has ended"))),
            }
            news().and_then(|()| timer.check(config, awaited))?;
            // The meeting point may be in this process, with no file left to accept the call.
            if timer.elapsed() > SLACK {
                std::fs::File::open("/").doing(&doing)?;
            }
        }
    };
    loop {
        let refusal = match (call(net::local_address(invitation.socket), &mut timer)?, address) {
            (Err(_), Some(address)) => call(address.into(), &mut timer)?,
            (locally, _) => locally,
        };
        let refusal = match refusal {
            Ok(socket) => return Ok(socket),
            Err(refusal) => refusal,
        };
        let advice = match (&refusal, rank_0_hosts) {
            (Refusal::Stranger, true) => "COMM_SECRET must be the same on all ranks",
            (_, true) => {
                news().and_then(|()| timer.check(config, awaited))?;
                timer.nap();
                continue;
            }
            (_, false) => {
                "the id has been used, or the process that made it has ended, perhaps after an error"
            }
        };
        return Err(Error::new(ErrorKind::System, format!("{doing}: {refusal}; {advice}")));
    }
}

fn hear_answer(
    socket: &Uninherited,
    config: &Config,
    mut timer: Timer,
    news: News,
) -> Result<Vec<u8>> {
    let mut read = |length: usize, missing: &[usize]| {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            news()?;
            if timer.elapsed() > config.timeout.saturating_add(SLACK) {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("the id's meeting point did not answer within {:?}", config.timeout),
                ));
            }
            timer.warn_if_due(JOINING, || missing.to_vec());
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
    let mut missing = Vec::new();
    loop {
        let header: Answer = bytemuck::pod_read_unaligned(&read(size_of::<Answer>(), &missing)?);
        let payload = read(usize::from(header.length as u16), &missing)?;
        match header.kind {
            ROSTER => return Ok(payload),
            MISSING => {
                let ranks = payload.chunks_exact(4).map(bytemuck::pod_read_unaligned::<u32>);
                missing = ranks.map(|rank| rank as usize).collect();
            }
            failed => {
                let kind =
                    FAILURES.get((failed - FAILED) as usize).ok_or_else(super::version_error)?;
                return Err(Error::new(*kind, String::from_utf8_lossy(&payload)));
            }
        }
    }
}
