//! The pool of supervisors. They are reused, so a test costs one new process and not two.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

use super::tree::{self, ProcessStart};
use super::wire::Inbox;
use super::{THIS_PROGRAM, subreaper};
use crate::sync::Locked;

static IDLE: Mutex<Vec<Connection>> = Mutex::new(Vec::new());
/// The pids of the running supervisors, by slot.
static LIVE: Mutex<BTreeMap<usize, Pid>> = Mutex::new(BTreeMap::new());
static SURVIVORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The original limit on open files. The harness raises its own, since hundreds of slots need more.
static OPEN_FILES: LazyLock<Option<u64>> = LazyLock::new(|| {
    let limit = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit.current
});

/// The harness's connection to a supervisor.
pub struct Connection {
    child: Child,
    started: ProcessStart,
    /// Unique among the running supervisors.
    pub slot: usize,
    pub socket: UnixStream,
    pub inbox: Inbox,
    pub output: PipeReader,
    pub captured: PipeReader,
}

impl Connection {
    pub fn acquire() -> io::Result<Self> {
        while let Some(mut idle) = pop_idle() {
            match idle.child.try_wait() {
                Ok(None) => return Ok(idle),
                _ => idle.discard(),
            }
        }
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut live = LIVE.locked();
        let slot = (0..).find(|slot| !live.contains_key(slot)).expect("a free number");
        let ((socket, child_socket), output, captured) =
            (UnixStream::pair()?, io::pipe()?, io::pipe()?);
        let started = ProcessStart::now();
        let child = Command::new(THIS_PROGRAM)
            .arg0(subreaper::NAME)
            .args(OPEN_FILES.map(|limit| limit.to_string()))
            .env("HARNESS_SLOT", slot.to_string())
            .stdin(OwnedFd::from(child_socket))
            .stdout(output.1)
            .stderr(captured.1)
            .spawn()?;
        live.insert(slot, Pid::from_child(&child));
        let (output, captured, inbox) = (output.0, captured.0, Inbox::default());
        Ok(Self { child, started, slot, socket, inbox, output, captured })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Returns a supervisor without descendants to the pool.
    pub fn release(self) {
        IDLE.locked().push(self);
    }

    /// Kills a dead or untrusted supervisor, and then its descendants, which the harness adopts.
    pub fn discard(mut self) {
        let _ = (self.child.kill(), self.child.wait());
        let mut live = LIVE.locked();
        live.remove(&self.slot);
        // The shell that started the harness may have left it children, such as a `tee`.
        let is_orphan = |info: &tree::ProcessInfo| {
            info.started > self.started && live.values().all(|supervisor| *supervisor != info.pid)
        };
        let since = Instant::now();
        loop {
            let orphans = tree::descendants(process::getpid(), is_orphan);
            if orphans.is_empty() || since.elapsed() > subreaper::GRACE_PERIOD {
                return SURVIVORS.locked().extend(orphans.iter().map(ToString::to_string));
            }
            for orphan in orphans {
                orphan.signal(Signal::KILL);
                let _ = process::waitpid(Some(orphan.pid), WaitOptions::NOHANG);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn pop_idle() -> Option<Connection> {
    IDLE.locked().pop()
}

/// The processes that SIGKILL did not end.
pub fn survivors() -> Vec<String> {
    let mut survivors = std::mem::take(&mut *SURVIVORS.locked());
    survivors.sort();
    survivors.dedup();
    survivors
}

/// Ends the idle supervisors, so that none outlives the harness.
pub fn shut_down() {
    while let Some(mut idle) = pop_idle() {
        let _ = (idle.child.kill(), idle.child.wait());
        LIVE.locked().remove(&idle.slot);
    }
}
