//! The processes below one, as /proc shows them.

use std::collections::HashMap;

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

pub struct Member {
    pub pid: Pid,
    pub parent: i32,
    /// The program's name. A command line could hold a secret.
    pub name: String,
    state: char,
    pub started: ProcessStart,
}

/// Orders the starts of processes: by the kernel's clock ticks, and within one tick by pid.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct ProcessStart(u64, i32);

impl ProcessStart {
    pub fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let rate = rustix::param::clock_ticks_per_second();
        let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let last_pid = load.split_whitespace().nth(4).and_then(|pid| pid.parse().ok());
        Self(
            time.tv_sec as u64 * rate + time.tv_nsec as u64 * rate / 1_000_000_000,
            last_pid.unwrap_or(0),
        )
    }
}

impl Member {
    fn read(pid: i32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        Some(Self {
            pid: Pid::from_raw(pid)?,
            parent: fields.get(1)?.parse().ok()?,
            name: name.to_owned(),
            state: rest.chars().next()?,
            started: ProcessStart(fields.get(19)?.parse().ok()?, pid),
        })
    }

    /// It fails only if the process is gone or another user's, and the next look shows which.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process(self.pid, signal);
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    /// True too where the kernel does not say.
    pub fn may_catch(&self, signal: Signal) -> bool {
        has_signal(&self.pid.to_string(), "SigCgt:", signal.as_raw()) != Some(false)
    }
}

/// Whether `signal` is in one of the masks of a process's status.
pub fn has_signal(process: &str, mask: &str, signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix(mask))?;
    Some(u64::from_str_radix(mask.trim(), 16).ok()? >> (signal - 1) & 1 == 1)
}

impl std::fmt::Display for Member {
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
    Member::read(pid).is_some_and(|member| !member.is_dead())
}

/// Parents before their children. Nothing is taken at or below a process that is not `wanted`.
pub fn below(root: Pid, wanted: impl Fn(&Member) -> bool) -> Vec<Member> {
    let mut children: HashMap<i32, Vec<Member>> = HashMap::new();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for member in pids.filter_map(Member::read).filter(wanted) {
        children.entry(member.parent).or_default().push(member);
    }
    let mut found = children.remove(&root.as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    found
}
