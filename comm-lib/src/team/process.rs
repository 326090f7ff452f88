//! Tells whether another rank's process is still alive.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use super::segment::Presence;

/// A pid alone is not an identity: pids are reused, and differ between namespaces.
#[derive(PartialEq, Eq)]
pub(super) struct Process {
    pid: u64,
    started: u64,
    namespace: u64,
}

impl Process {
    pub fn current() -> Self {
        let pid = u64::from(std::process::id());
        Self {
            pid,
            started: start_time_if_alive(pid).ok().flatten().unwrap_or(0),
            namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino()),
        }
    }

    /// A rank that has not arrived has pid 0.
    pub fn of(presence: &Presence) -> Self {
        Self {
            pid: presence.pid.load(Ordering::Acquire),
            started: presence.started.load(Ordering::Relaxed),
            namespace: presence.namespace.load(Ordering::Relaxed),
        }
    }

    pub fn announce(&self, presence: &Presence) {
        presence.started.store(self.started, Ordering::Relaxed);
        presence.namespace.store(self.namespace, Ordering::Relaxed);
        presence.pid.store(self.pid, Ordering::Release);
    }

    pub fn is_current(&self) -> bool {
        self.pid == u64::from(std::process::id())
    }

    /// False when in doubt: the timeout still bounds the wait.
    pub fn sees_dead(&self, other: &Self) -> bool {
        let visible = other.pid != 0 && other.started != 0 && other.namespace == self.namespace;
        visible
            && other != self
            && match start_time_if_alive(other.pid) {
                Ok(started) => started != Some(other.started),
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            }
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
