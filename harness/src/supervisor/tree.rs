//! The process tree, as /proc shows it.

use std::collections::HashMap;

use procfs::process::{Process, Stat};
use procfs::{Current, LoadAverage};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

pub struct ProcessInfo {
    pub pid: Pid,
    pub parent: i32,
    /// The program's name. A command line could hold a secret.
    pub name: String,
    state: char,
    pub started: ProcessStart,
}

/// Orders process starts by the kernel's clock ticks, and within one tick by pid.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct ProcessStart(u64, i32);

impl ProcessStart {
    pub fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let rate = rustix::param::clock_ticks_per_second();
        let ticks = time.tv_sec as u64 * rate + time.tv_nsec as u64 * rate / 1_000_000_000;
        Self(ticks, LoadAverage::current().map_or(0, |load| load.latest_pid as i32))
    }
}

impl ProcessInfo {
    /// `None` if the process has vanished.
    fn read(process: Process) -> Option<Self> {
        let Stat { pid, ppid: parent, comm: name, state, starttime, .. } = process.stat().ok()?;
        let started = ProcessStart(starttime, pid);
        Some(Self { pid: Pid::from_raw(pid)?, parent, name, state, started })
    }

    /// This fails only if the process is gone or another user's, and the next scan shows which.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process(self.pid, signal);
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    /// Whether the process has a handler for `signal`. True also if /proc does not tell.
    pub fn may_catch(&self, signal: Signal) -> bool {
        let status = Process::new(self.pid.as_raw_pid()).and_then(|process| process.status());
        status.ok().is_none_or(|status| has_signal(status.sigcgt, signal))
    }
}

/// Whether the harness was started with SIGHUP ignored.
pub fn is_under_nohup() -> bool {
    let status = Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| has_signal(status.sigign, Signal::HUP))
}

fn has_signal(mask: u64, signal: Signal) -> bool {
    mask >> (signal.as_raw() - 1) & 1 == 1
}

impl std::fmt::Display for ProcessInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let state = match self.state {
            'R' => "running",
            'D' => "waiting in the kernel",
            'T' | 't' => "stopped",
            'Z' | 'X' => "ended",
            _ => "sleeping",
        };
        write!(f, "process {} ({}, {state})", self.pid, self.name)
    }
}

pub fn is_alive(pid: i32) -> bool {
    Process::new(pid).ok().and_then(ProcessInfo::read).is_some_and(|info| !info.is_dead())
}

/// By a signal, and not by a debugger.
pub fn is_stopped(pid: i32) -> bool {
    Process::new(pid).ok().and_then(ProcessInfo::read).is_some_and(|info| info.state == 'T')
}

pub fn find_ancestor(pid: i32, is_wanted: &dyn Fn(i32) -> bool) -> Option<i32> {
    let parent =
        |pid: &i32| Some(Process::new(*pid).ok()?.stat().ok()?.ppid).filter(|parent| *parent > 0);
    std::iter::successors(Some(pid), parent).find(|pid| is_wanted(*pid))
}

/// Parents come before their children. A process that is not `wanted` is skipped with its subtree.
pub fn descendants(root: Pid, wanted: impl Fn(&ProcessInfo) -> bool) -> Vec<ProcessInfo> {
    let mut children: HashMap<i32, Vec<ProcessInfo>> = HashMap::new();
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    for info in processes.filter_map(ProcessInfo::read).filter(wanted) {
        children.entry(info.parent).or_default().push(info);
    }
    let mut found = children.remove(&root.as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    found
}

#[test]
fn an_odd_name_and_a_vanished_process_are_handled() {
    use std::os::unix::ffi::OsStrExt;
    let dir = tempfile::tempdir().unwrap();
    let shell = dir.path().join(std::ffi::OsStr::from_bytes(b"a) Z 1\n(\xff"));
    std::os::unix::fs::symlink("/bin/sh", &shell).unwrap();
    let child = duct::cmd!(shell, "-c", "echo; while :; do :; done").reader().unwrap();
    std::io::Read::read_exact(&mut &child, &mut [0]).unwrap();
    let pid = child.pids()[0] as i32;
    let found = descendants(rustix::process::getpid(), |info| info.pid.as_raw_pid() == pid);
    let opened = Process::new(pid).unwrap();
    child.kill().and_then(|()| std::io::read_to_string(&child)).unwrap_err();
    assert_eq!((&*found[0].name, found[0].is_dead()), ("a) Z 1\n(\u{fffd}", false));
    assert!(ProcessInfo::read(opened).is_none() && !is_alive(pid));
}
