//! A rank's side of the bootstrap: it connects to the root, and waits for the rank table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use super::AbortCheck;
use super::id::{BootstrapHandle, digest};
use super::rank_table::{RankInfo, RankTable, is_multi_node};
use super::root::{FAILED, JoinRequest, MISSING, RANK_TABLE, ReplyHeader, start_root_on_rank_0};
use super::timer::{INIT_STEP, InitWait, WaitTimer};
use crate::log::{Subsystem, info};
use crate::net::{self, ConnectError, Connector, Listener, interface};
use crate::os::fork::CloseOnFork;
use crate::types::Context;
use crate::{Config, Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// The root knows which ranks are missing, so its timeout should come first.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(1);
/// For how long an unreachable root is retried, as in NCCL. The limit is short since its address
/// may be wrong.
const RETRY_TIME: Duration = Duration::from_secs(60);

pub(crate) fn join(
    handle: &BootstrapHandle,
    rank: usize,
    size: usize,
    config: &Config,
    abort_check: AbortCheck,
) -> Result<RankTable> {
    let socket = own_ip(handle, config)?.map(net::listen_on_free_port).transpose()?;
    let request = JoinRequest {
        name: handle.name,
        info: RankInfo::here(
            config.machine.as_deref(),
            socket.as_deref().and_then(net::address_of).into(),
        )?,
        rank: rank as u32,
        size: size as u32,
        timeout_ms: config.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        settings: digest(&[config.wire_settings().as_bytes()]),
    };
    if rank == 0 && handle.root_is_on_rank_0 != 0 {
        start_root_on_rank_0(handle)?;
    }
    let timer = || WaitTimer::start(handle.name, rank, config.warn_interval);
    let wait = || InitWait { timer: timer(), config, abort_check };
    let reply = read_reply(&connect_to_root(handle, &request, wait())?, wait())?;
    let (comm_hash, ranks) = reply
        .split_first_chunk()
        .filter(|(_, ranks)| ranks.len() == size * size_of::<RankInfo>())
        .ok_or_else(super::version_error)?;
    let ranks: Vec<RankInfo> =
        ranks.chunks(size_of::<RankInfo>()).map(bytemuck::pod_read_unaligned).collect();

    let mut listener = None;
    if is_multi_node(&ranks) {
        if let Some(rank) = ranks.iter().position(|info| info.address.get().is_none()) {
            return Err(Error::usage(format!(
                "rank {rank} has no network address; set NCCL_SOCKET_IFNAME"
            )));
        }
        listener =
            socket.map(|socket| Listener::open(socket, handle.secret)).transpose()?.map(Arc::new);
    }
    Ok(RankTable { comm_hash: *comm_hash, secret: handle.secret, rank, ranks, listener })
}

/// The address at which ranks of other nodes can reach this one, if there may be any.
fn own_ip(handle: &BootstrapHandle, config: &Config) -> Result<Option<IpAddr>> {
    match (config.interfaces.as_deref(), handle.address.get()) {
        (None, Some(root)) => match source_of_route_to(root) {
            Err(error) if net::is_out_of_files(&error) => Err(error).context("looking up a route"),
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

fn connect_to_root(
    handle: &BootstrapHandle,
    request: &JoinRequest,
    mut wait: InitWait,
) -> Result<CloseOnFork> {
    let address = handle.address.get();
    let location =
        address.map_or_else(|| "on this node".to_owned(), |address| format!("at {address}"));
    info!(Subsystem::Bootstrap, "Bootstrap: rank {} connects to the root {location}", request.rank);
    let context = format!("connecting to the bootstrap root {location}");
    let root_is_on_rank_0 = handle.root_is_on_rank_0 != 0;
    let awaited: &[usize] = if root_is_on_rank_0 { &[0] } else { &[] };
    let connect = |address: SockAddr, wait: &mut InitWait| {
        let mut connector = Connector::new(address, handle.secret, request)
            .retrying_for(RETRY_TIME.min(wait.config.link_timeout));
        loop {
            match connector.advance() {
                Ok(None) => connector.pause(INTERVAL),
                Err(ConnectError::Failed(error)) if net::is_out_of_files(&error) => {
                    return Err(error).context(&context);
                }
                ended => return Ok(ended.map(|socket| socket.expect("the attempt has ended"))),
            }
            wait.check(awaited)?;
            // The root may be in this process, with no file descriptor left to accept the
            // connection.
            if wait.timer.elapsed() > TIMEOUT_MARGIN {
                std::fs::File::open("/").context(&context)?;
            }
        }
    };
    loop {
        let failure = match (connect(net::local_address(handle.socket), &mut wait)?, address) {
            (Err(_), Some(address)) => connect(address.into(), &mut wait)?,
            (locally, _) => locally,
        };
        let failure = match failure {
            Ok(socket) => return Ok(socket),
            Err(failure) => failure,
        };
        let advice = match (&failure, root_is_on_rank_0) {
            (ConnectError::AuthFailed, true) => "COMM_SECRET must be the same on all ranks",
            (_, true) => {
                wait.check(awaited)?;
                wait.timer.back_off();
                continue;
            }
            (_, false) => {
                "the id has been used, or the process that made it has ended, perhaps after an error"
            }
        };
        return Err(Error::new(ErrorKind::System, format!("{context}: {failure}; {advice}")));
    }
}

fn read_reply(socket: &CloseOnFork, mut wait: InitWait) -> Result<Vec<u8>> {
    let timeout = wait.config.timeout;
    let mut read = |length: usize, missing: &[usize]| {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            (wait.abort_check)()?;
            if wait.timer.elapsed() > timeout.saturating_add(TIMEOUT_MARGIN) {
                let message = format!("the bootstrap root did not answer within {timeout:?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            wait.timer.warn_if_due(INIT_STEP, || missing.to_vec());
            net::wait_for_input([socket], INTERVAL);
            filled += net::read_some(socket, &mut bytes[filled..]).map_err(|_| {
                let message =
                    format!("the process with the bootstrap root died during {INIT_STEP}");
                Error::new(ErrorKind::Remote, message)
            })?;
        }
        Ok(bytes)
    };
    let mut missing = Vec::new();
    loop {
        let header: ReplyHeader =
            bytemuck::pod_read_unaligned(&read(size_of::<ReplyHeader>(), &missing)?);
        let payload = read(usize::from(header.length as u16), &missing)?;
        match header.kind {
            RANK_TABLE => return Ok(payload),
            MISSING => {
                let ranks = payload.chunks_exact(4).map(bytemuck::pod_read_unaligned::<u32>);
                missing = ranks.map(|rank| rank as usize).collect();
            }
            FAILED => return Err(Error::from_bytes(&payload).unwrap_or_else(super::version_error)),
            _ => return Err(super::version_error()),
        }
    }
}
