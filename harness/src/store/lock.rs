//! Locks between processes that need no `flock` or `fcntl`. Shared file systems may lack those, or
//! keep them local to a node.
//!
//! A process creates an empty file, its claim, next to the path that it locks, and then lists the
//! directory. If it sees a conflicting claim, it removes its own and tries again. Of two that claim
//! at once, at least one sees the other. Claim names are unique, so anybody may remove a dead
//! holder's.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use rustix::process::{Pid, test_kill_process};

use harness_triage::text::digest;

const PREFIX: &str = ".harness-lock";
const EXCLUSIVE: &str = "exclusive";
const HEARTBEAT: Duration = Duration::from_secs(2);
/// A holder on another node or in another container is dead after this long without a heartbeat.
pub const LEASE: Duration = Duration::from_secs(30);
/// How long to wait for the other users of a file.
const WAIT_LIMIT: Duration = Duration::from_secs(600);

/// Identifies the node and pid namespace. Processes that share it see each other in `/proc`.
static NODE: LazyLock<String> = LazyLock::new(|| {
    let kernel = |name| std::fs::read(Path::new("/proc/sys/kernel").join(name)).unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let namespace = namespace.into_os_string().into_encoded_bytes();
    digest([kernel("hostname"), kernel("random/boot_id"), namespace])
});

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Exclusive,
    /// Shared with other holders that give the same key.
    Shared(&'a str),
}

/// A held lock, which is released on drop.
pub struct Lock {
    claim: PathBuf,
    /// Dropping it ends the heartbeat.
    _alive: mpsc::Sender<()>,
}

pub struct Holder {
    pid: i32,
    /// Whether `/proc` shows the holder. If not, it may have been dead for up to [`LEASE`].
    pub is_local: bool,
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let location = if self.is_local { "" } else { " of another node or container" };
        write!(f, "process {}{location}", self.pid)
    }
}

impl Lock {
    /// Locks `path`, of which only the directory must exist. `keeps_waiting` gets the holder and
    /// the time waited so far. If it returns false, the error has the kind `WouldBlock`.
    pub fn acquire(
        path: &Path,
        access: Access,
        mut keeps_waiting: impl FnMut(&Holder, Duration) -> bool,
    ) -> io::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let dir = path.parent().unwrap_or(&path);
        let name = digest([path.file_name().unwrap_or_default().as_encoded_bytes()]);
        let prefix = format!("{PREFIX}.{name}.");
        let group = match access {
            Access::Exclusive => EXCLUSIVE.to_owned(),
            Access::Shared(key) => digest([key]),
        };
        let (pid, started) = (std::process::id(), Instant::now());
        let stat = Process::myself().and_then(|process| process.stat());
        let start_time = stat.map(|stat| stat.starttime.to_string()).unwrap_or_default();
        let owner = format!("{}.{pid}.{start_time}", *NODE);
        loop {
            let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
            let claim = dir.join(format!("{prefix}{group}.{owner}.{serial}"));
            let (file, (alive, released)) = (File::create_new(&claim)?, mpsc::channel());
            let lock = Self { claim, _alive: alive };
            let Some(holder) = lock.conflicting_holder(&file, &prefix, &group)? else {
                std::thread::Builder::new().spawn(move || send_heartbeats(&file, &released))?;
                return Ok(lock);
            };
            drop((file, lock));
            let waited = started.elapsed();
            if !keeps_waiting(&holder, waited) {
                let message = format!("{holder} has locked it");
                return Err(io::Error::new(ErrorKind::WouldBlock, message));
            }
            // A random pause keeps two waiters from meeting again.
            let longest = (waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(500));
            let percent = (RandomState::new().hash_one(serial) % 100) as u32;
            std::thread::sleep(longest * percent / 100);
        }
    }

    /// Waits for the file's other users. Returns `None` in a read-only directory, which needs no
    /// lock: a list there cannot be replaced, and SQLite cannot write without a journal.
    pub fn on_file(path: &Path, access: Access) -> io::Result<Option<Self>> {
        let read_only = [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
        match Self::acquire(path, access, |_, waited| waited < WAIT_LIMIT) {
            Err(error) if read_only.contains(&error.kind()) => Ok(None),
            lock => lock.map(Some),
        }
    }

    /// The live holder of a claim that conflicts with this one.
    fn conflicting_holder(
        &self,
        own: &File,
        prefix: &str,
        own_group: &str,
    ) -> io::Result<Option<Holder>> {
        // Use the file system's clock, since the nodes' clocks may differ.
        let now = own.metadata()?.modified()?;
        for entry in self.claim.parent().unwrap_or(&self.claim).read_dir()? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(prefix)) else {
                continue;
            };
            let [group, node, pid, started, _] = rest.split('.').collect::<Vec<_>>()[..] else {
                continue;
            };
            let Some(pid) = pid.parse().ok().filter(|_| path != self.claim) else { continue };
            let is_alive = (node == *NODE).then(|| is_running(pid, started)).flatten();
            let has_heartbeat = || {
                // Opening the claim makes NFS ask the server, and not its cache.
                match File::open(&path).map_or_else(|_| path.metadata(), |file| file.metadata()) {
                    Ok(metadata) => metadata.modified().is_ok_and(|time| time + LEASE > now),
                    Err(error) => error.kind() != ErrorKind::NotFound,
                }
            };
            if !is_alive.unwrap_or_else(has_heartbeat) {
                let _ = std::fs::remove_file(&path);
            } else if group != own_group || group == EXCLUSIVE {
                return Ok(Some(Holder { pid, is_local: is_alive.is_some() }));
            }
        }
        Ok(None)
    }

    /// Fails if another process took this one for dead and removed its claim, as after a
    /// suspension.
    pub fn check(&self) -> io::Result<()> {
        self.claim.metadata().map(drop).map_err(|_| io::Error::other("this run has lost its lock"))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.claim);
    }
}

fn send_heartbeats(claim: &File, released: &mpsc::Receiver<()>) {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    while released.recv_timeout(HEARTBEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
        let _ = rustix::fs::futimens(claim, &times);
    }
}

/// `start_time` tells the process from a later one with its pid. `None` if `/proc` hides the
/// process, as it may for another user's.
fn is_running(pid: i32, start_time: &str) -> Option<bool> {
    if test_kill_process(Pid::from_raw(pid.max(0))?) == Err(rustix::io::Errno::SRCH) {
        return Some(false);
    }
    let stat = Process::new(pid).and_then(|process| process.stat()).ok()?;
    Some(!matches!(stat.state, 'Z' | 'X') && stat.starttime.to_string() == start_time)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn try_lock(path: &Path, access: Access) -> io::Result<Lock> {
        Lock::acquire(path, access, |_, _| false)
    }

    #[test]
    fn only_holders_with_one_key_share() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        let held = [0, 1].map(|_| try_lock(&path, Access::Shared("a")).unwrap());
        for access in [Access::Shared("b"), Access::Exclusive] {
            assert_eq!(try_lock(&path, access).err().unwrap().kind(), ErrorKind::WouldBlock);
        }
        try_lock(&dir.path().join("other"), Access::Exclusive).unwrap();
        drop(held);
        let _held = try_lock(&path, Access::Exclusive).unwrap();
        assert!(try_lock(&path, Access::Exclusive).is_err());
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_holder_on_another_node_is_dead_without_a_heartbeat() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        let lock = try_lock(&path, Access::Exclusive).unwrap();
        let remote = lock.claim.to_str().unwrap().replace(&*NODE, "elsewhere");
        std::fs::rename(&lock.claim, &remote).unwrap();
        assert!(lock.check().is_err());
        let (claim, long_ago) = (File::open(&remote).unwrap(), SystemTime::now() - LEASE * 2);
        claim.set_modified(long_ago).unwrap();
        while claim.metadata().unwrap().modified().unwrap() + LEASE < SystemTime::now() {
            std::thread::sleep(HEARTBEAT / 20);
        }
        assert!(try_lock(&path, Access::Exclusive).is_err());
        drop(lock);
        claim.set_modified(long_ago).unwrap();
        try_lock(&path, Access::Exclusive).unwrap();
        assert!(!Path::new(&remote).exists());
    }

    #[test]
    fn no_increment_is_lost() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("count");
        std::fs::write(&path, "0").unwrap();
        crate::sync::map_on_threads(vec![(); 200], 8, |()| {
            let _lock = Lock::acquire(&path, Access::Exclusive, |_, _| true).unwrap();
            let count: u32 = std::fs::read_to_string(&path).unwrap().parse().unwrap();
            std::fs::write(&path, (count + 1).to_string()).unwrap();
        });
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "200");
    }
}
