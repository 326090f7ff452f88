//! The report of NCCL's RAS, a thread in each rank's process that answers on a TCP port.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

pub const ADDRESS_VARIABLE: &str = "NCCL_RAS_ADDR";
/// By default all jobs of a node share one port, and a question would reach any of them. With the
/// port 0, each process gets its own, and the loopback address tells it from other listeners.
pub const OWN_ADDRESS: &str = "127.0.28.28:0";

const TIMEOUT: Duration = Duration::from_secs(4);
/// RAS itself waits this many seconds for a rank that does not answer.
const REQUEST: &[u8] = b"TIMEOUT 1\nVERBOSE STATUS\n";
const MAX_BYTES: usize = 16 << 10;

/// `address` is the test's `NCCL_RAS_ADDR`. Only a socket that `pids` have to themselves is asked.
pub fn report(address: &str, pids: &BTreeSet<i32>) -> Option<String> {
    let is_wanted = |local: &SocketAddr| match address.parse::<SocketAddr>() {
        Ok(wanted) if wanted.port() == 0 => wanted.ip() == local.ip(),
        _ => address.rsplit(':').next() == Some(&local.port().to_string()),
    };
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let listeners = Vec::from_iter(
        sockets.filter(|it| it.state == TcpState::Listen && is_wanted(&it.local_address)),
    );
    listeners.first()?;
    let files = pids.iter().flat_map(|pid| Process::new(*pid)?.fd()).flatten().flatten();
    let own = BTreeSet::from_iter(files.filter_map(|file| match file.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    }));
    let is_own = |address: &SocketAddr| {
        listeners.iter().all(|it| it.local_address != *address || own.contains(&it.inode))
    };
    // A stopped process would not answer.
    listeners.iter().map(|listener| listener.local_address).filter(is_own).take(2).find_map(ask)
}

fn ask(address: SocketAddr) -> Option<String> {
    let (mut socket, deadline) =
        (TcpStream::connect_timeout(&address, TIMEOUT).ok()?, Instant::now() + TIMEOUT);
    socket.write_all(REQUEST).ok()?;
    let (mut report, mut buffer) = (Vec::new(), [0; 4096]);
    while report.len() < MAX_BYTES
        && socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()))).is_ok()
        && let Ok(count @ 1..) = socket.read(&mut buffer)
    {
        report.extend_from_slice(&buffer[..count]);
    }
    let text = String::from_utf8_lossy(&report);
    Some(text.strip_prefix("OK").unwrap_or(&text).trim().to_owned()).filter(|text| !text.is_empty())
}
