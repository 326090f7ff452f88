//! The status files, in which a collective library writes what its ranks wait for.
//! docs/harness/reference/running.md has the format.

mod diagnosis;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{DirEntry, File};
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use serde::Deserialize;
use tempfile::TempDir;

pub use diagnosis::HangDiagnosis;

use super::tree;

pub const DIR_VARIABLE: &str = "COMM_STATUS_DIR";

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_RANKS: u32 = 1 << 16;
const MAX_FILES: usize = 1 << 17;
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct RankStatus {
    version: u32,
    communicator: String,
    rank: u32,
    ranks: u32,
    pid: Option<i32>,
    waiting: Vec<Wait>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Wait {
    operation: String,
    number: u64,
    call: Option<String>,
    peer: Option<u32>,
    missing: BTreeSet<u32>,
}

#[derive(Default)]
struct Communicator {
    /// Taken from the file names, so that a rank with an unreadable file does not count as absent.
    present: BTreeSet<u32>,
    statuses: Vec<RankStatus>,
}

/// The status directory of one supervised command. It is removed when dropped.
pub struct StatusDir(pub TempDir);

impl StatusDir {
    /// Removes the files before a worker's next test. A rank still in use rewrites its file.
    pub fn clear(&self) {
        // The last test may have removed the directory.
        let _ = std::fs::create_dir(self.0.path());
        for file in self.files() {
            let _ = std::fs::remove_file(file.path());
        }
    }

    /// Diagnoses a hang. The descendants of `supervisor` must still be running.
    pub fn read(&self, supervisor: Pid) -> HangDiagnosis {
        let (mut communicators, started) = (BTreeMap::<_, Communicator>::new(), Instant::now());
        for file in self.files() {
            let Some((id, rank)) = writer_of(&file) else { continue };
            let communicator = communicators.entry(id.clone()).or_default();
            communicator.present.insert(rank);
            if started.elapsed() < READ_TIMEOUT {
                let matches_name = |read: &RankStatus| read.communicator == id && read.rank == rank;
                communicator.statuses.extend(read_status(&file.path()).filter(matches_name));
            }
        }
        let processes = tree::descendants(supervisor, |_| true);
        let live = processes.iter().filter(|process| !process.is_dead());
        HangDiagnosis::of(&communicators, &live.map(|process| process.pid.as_raw_pid()).collect())
    }

    fn files(&self) -> impl Iterator<Item = DirEntry> {
        // A symlink in place of the directory would lead to files that are not ours to remove.
        let is_dir = self.0.path().symlink_metadata().is_ok_and(|found| found.is_dir());
        let entries = self.0.path().read_dir().ok().filter(|_| is_dir).into_iter().flatten();
        let is_status = |entry: &DirEntry| entry.file_name().as_encoded_bytes().ends_with(b".json");
        entries.take(MAX_FILES).flatten().filter(is_status)
    }
}

/// The communicator and the rank in a status file's name.
fn writer_of(file: &DirEntry) -> Option<(String, u32)> {
    let name = file.file_name();
    let (communicator, rank) = name.to_str()?.strip_suffix(".json")?.rsplit_once('-')?;
    Some((communicator.to_owned(), rank.parse().ok()?))
}

fn read_status(path: &Path) -> Option<RankStatus> {
    // Opening a named pipe would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE_BYTES)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let status: RankStatus = serde_json::from_slice(&bytes).ok()?;
    let is_valid = status.rank < status.ranks && status.ranks <= MAX_RANKS;
    (status.version == VERSION && is_valid).then_some(status)
}
