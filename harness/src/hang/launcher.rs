//! What a process's launcher has told it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::preload::variables::LAUNCHERS;

/// The process's rank and the number of ranks, unless it has only inherited them from the harness.
pub fn rank_and_size(pid: i32) -> Option<(u32, u32)> {
    let variables = procfs::process::Process::new(pid).and_then(|it| it.environ()).ok()?;
    let names =
        LAUNCHERS.map(|(rank, size)| [rank, size].map(|name| OsStr::from_bytes(name.to_bytes())));
    let is_new = |name: &&OsStr| variables.get(*name) != std::env::var_os(name).as_ref();
    let pair = names.into_iter().find(|pair| pair.iter().any(is_new))?;
    let [rank, size] = pair.map(|name| variables.get(name)?.to_str()?.parse().ok());
    rank.zip(size)
}
