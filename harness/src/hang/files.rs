//! Reads the directory in which a test's ranks write. A test may have put anything there.

use std::fs::{DirEntry, File};
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

const MAX_FILES: usize = 1 << 18;

pub fn list(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    // A symlink in place of the directory would lead to files that are not ours to remove.
    let is_dir = dir.symlink_metadata().is_ok_and(|found| found.is_dir());
    dir.read_dir().ok().filter(|_| is_dir).into_iter().flatten().take(MAX_FILES).flatten()
}

/// `None` unless it is a regular file of at most `max_bytes`.
pub fn open(path: &Path, max_bytes: u64) -> Option<File> {
    // Opening a named pipe would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= max_bytes)?;
    Some(file)
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    const MAX_BYTES: u64 = 256 << 10;
    let mut bytes = Vec::new();
    open(path, MAX_BYTES)?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}
