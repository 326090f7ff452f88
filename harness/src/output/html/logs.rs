//! Reads logs from run folders, which may come from anyone.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use foldhash::HashMap;
use regex::Regex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::pool::{Pool, PoolIndex};
use harness_triage::model::Run;
use harness_triage::text::counted;

const LONGEST: usize = 64 << 10;
const ALL: usize = 8 << 20;

const NO_DIR: &str = "the run was not read from its folder";
const OUTSIDE: &str = "not a plain file among the run folder's logs";
const MISSING: &str = "missing or unreadable";

/// Colour codes, and the first half of a terminal's line end.
static NOISE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]|(?m)\r+$").expect("a valid expression"));

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Log {
    Text(PoolIndex),
    Absent(&'static str),
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Logs<'a> {
    pool: Pool,
    /// By the run's source and the log's name. All tests of a command share one.
    #[serde(skip)]
    seen: HashMap<(&'a str, &'a str), Log>,
}

impl<'a> Logs<'a> {
    pub fn new() -> Self {
        Self { pool: Pool::new("log", LONGEST, ALL), seen: HashMap::default() }
    }

    pub fn add(&mut self, run: &'a Run, name: &'a str) -> Log {
        *self
            .seen
            .entry((&run.source, name))
            .or_insert_with(|| embed(run, name, &mut self.pool).map_or_else(Log::Absent, Log::Text))
    }

    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let absent = [NO_DIR, OUTSIDE, MISSING].into_iter().filter_map(|why| {
            let is_so = |log: &&Log| matches!(log, Log::Absent(own) if *own == why);
            let count = self.seen.values().filter(is_so).count();
            (count > 0).then(|| format!("{}: {why}.", counted(count, "log")))
        });
        self.pool.omissions().chain(absent)
    }
}

fn embed(run: &Run, name: &str, pool: &mut Pool) -> Result<PoolIndex, &'static str> {
    let file = open(&dir_of(run).ok_or(NO_DIR)?, name)?;
    if pool.is_full() { Ok(pool.refuse()) } else { read(&file, pool).map_err(|_| MISSING) }
}

/// None for a run from an archive or a pipe, whose source is no file.
fn dir_of(run: &Run) -> Option<PathBuf> {
    let source = std::path::absolute(&run.source).ok()?;
    match source.is_dir() {
        true => Some(source),
        false => source.parent().filter(|_| source.is_file()).map(Path::to_owned),
    }
}

/// Goes one folder at a time and through no link, so nothing can be swapped in after a check.
fn open(dir: &Path, name: &str) -> Result<File, &'static str> {
    let parts: Vec<_> = name.split('/').collect();
    // A record that lies in a checkout must not get at the files beside it.
    let is_log = matches!(parts[..], ["logs", _, ..] | ["shards", _, "logs", _, ..]);
    if !is_log || parts.iter().any(|part| matches!(*part, "" | "." | "..")) {
        return Err(OUTSIDE);
    }
    let mut file = File::open(dir).map_err(|_| MISSING)?;
    for part in parts {
        // Opening a named pipe would otherwise wait for a writer.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        file = match rustix::fs::openat(&file, part, OFlags::RDONLY | flags, Mode::empty()) {
            Ok(inner) => inner.into(),
            Err(Errno::LOOP) => return Err(OUTSIDE),
            Err(_) => return Err(MISSING),
        };
    }
    if file.metadata().is_ok_and(|about| about.is_file()) { Ok(file) } else { Err(OUTSIDE) }
}

fn read(file: &File, pool: &mut Pool) -> std::io::Result<PoolIndex> {
    let size = file.metadata()?.len();
    if size <= LONGEST as u64 {
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes)?;
        return Ok(pool.add_whole(&plain(&bytes)));
    }
    let (head, tail) = pool.ends();
    let (mut head, mut tail) = (vec![0; head], vec![0; tail]);
    file.read_exact_at(&mut head, 0)?;
    let tail_start = size - tail.len() as u64;
    file.read_exact_at(&mut tail, tail_start)?;
    Ok(pool.add_ends(&plain(&head), size - LONGEST as u64, &plain(&tail)))
}

/// Each state of a progress bar gets a line, so that nothing printed is lost.
fn plain(bytes: &[u8]) -> String {
    harness_triage::secrets::hide(&NOISE.replace_all(&String::from_utf8_lossy(bytes), ""))
        .replace('\r', "\n")
}
