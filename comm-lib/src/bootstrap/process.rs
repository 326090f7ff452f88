//! Tells whether another rank's process is still alive.

use std::os::unix::fs::MetadataExt;

use procfs_core::{FromRead, process::Stat};

use crate::types::Context;
use crate::{Result, net};

/// A pid alone is not an identity: pids are reused, and differ between namespaces.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Process {
    pid: u32,
    /// The low bits of its start time, in clock ticks.
    started: u32,
    namespace: u32,
}

impl Process {
    pub fn current() -> Result<Self> {
        let pid = std::process::id();
        Ok(Self {
            pid,
            started: optional(start_time_if_alive(pid))?.flatten().unwrap_or(0),
            namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino() as u32),
        })
    }

    pub fn can_see(&self, other: &Self) -> bool {
        other.started != 0 && other.namespace == self.namespace
    }

    /// Whether `other` is known to have ended. It is false if `/proc` cannot tell.
    pub fn sees_dead(&self, other: &Self) -> bool {
        self.can_see(other)
            && other != self
            && match start_time_if_alive(other.pid) {
                Ok(started) => started != Some(other.started),
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            }
    }
}

/// A sandbox may hide parts of `/proc`, which is no error. Running out of file descriptors is one.
pub(crate) fn optional<T>(result: std::io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if net::is_out_of_files(&error) => Err(error).context("reading /proc"),
        result => Ok(result.ok()),
    }
}

fn start_time_if_alive(pid: u32) -> std::io::Result<Option<u32>> {
    let stat = Stat::from_read(&std::fs::read(format!("/proc/{pid}/stat"))?[..])
        .map_err(std::io::Error::other)?;
    // A main thread that ended before the others is a zombie too.
    let is_dead = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    Ok((!is_dead).then_some(stat.starttime as u32))
}
