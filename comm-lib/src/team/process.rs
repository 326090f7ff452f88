//! Tells whether another rank's process is still alive.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use crate::error::Doing;
use crate::fork::Uninherited;
use crate::{Result, net};

/// A pid alone is not an identity: pids are reused, and differ between namespaces.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Process {
    pid: u64,
    started: u64,
    namespace: u64,
}

impl Process {
    pub fn current() -> Result<Self> {
        let pid = u64::from(std::process::id());
        Ok(Self {
            pid,
            started: optional(start_time_if_alive(pid))?.flatten().unwrap_or(0),
            namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino()),
        })
    }

    pub fn can_see(&self, other: &Self) -> bool {
        other.started != 0 && other.namespace == self.namespace
    }

    pub fn is_current(&self) -> bool {
        self.pid == u64::from(std::process::id())
    }

    /// False when in doubt.
    pub fn sees_dead(&self, other: &Self) -> bool {
        self.can_see(other)
            && other != self
            && match start_time_if_alive(other.pid) {
                Ok(started) => started != Some(other.started),
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            }
    }
}

/// A lock on one byte of a shared file, which goes with its process. It shows a death to ranks in
/// other PID namespaces.
pub(super) struct Pulse(Uninherited<std::fs::File>);

impl Pulse {
    pub fn hold(shared: &impl AsRawFd, place: usize) -> Result<Option<Self>> {
        // The lock belongs to an opening of the file, so each rank needs one of its own.
        let open = || std::fs::File::open(format!("/proc/self/fd/{}", shared.as_raw_fd()));
        let pulse = optional(Uninherited::open(open))?.map(Self);
        Ok(pulse.filter(|pulse| pulse.ask(libc::F_OFD_SETLK, libc::F_RDLCK, place).is_some()))
    }

    pub fn has_stopped(&self, place: usize) -> bool {
        self.ask(libc::F_OFD_GETLK, libc::F_WRLCK, place) == Some(libc::F_UNLCK)
    }

    fn ask(&self, command: i32, kind: i32, place: usize) -> Option<i32> {
        let mut lock =
            libc::flock { l_type: kind as _, l_whence: 0, l_start: place as _, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a `flock`, and the file is open.
        (unsafe { libc::fcntl(self.0.as_raw_fd(), command, &mut lock) } == 0)
            .then_some(lock.l_type.into())
    }
}

/// A sandbox may hide parts of `/proc`, which is no error. Running out of files is one.
pub(super) fn optional<T>(result: std::io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if net::is_out_of_files(&error) => Err(error).doing("reading /proc"),
        result => Ok(result.ok()),
    }
}

fn start_time_if_alive(pid: u64) -> std::io::Result<Option<u64>> {
    let stat = std::fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    // The fields after the command's name, which may itself hold spaces and brackets.
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or("").split_whitespace().collect();
    let (Some(state), Some(threads), Some(started)) =
        (fields.first(), fields.get(17), fields.get(19))
    else {
        return Err(std::io::ErrorKind::InvalidData.into());
    };
    // A main thread that ended before the others is a zombie too.
    let dead = matches!(*state, "Z" | "X") && matches!(*threads, "0" | "1");
    Ok(started.parse().ok().filter(|_| !dead))
}
