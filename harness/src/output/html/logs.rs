//! Reads logs from run directories, which are untrusted.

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
use crate::output::page::words;
use Absence::{Forbidden, NoDirectory, Unreadable};
use harness_triage::model::Run;
use harness_triage::text::counted;

const MAX_LOG_BYTES: usize = 64 << 10;
const MAX_TOTAL_BYTES: usize = 8 << 20;

/// Why a log is not in the page. The serialised name is the text that the page shows.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Absence {
    #[serde(rename = "the run was not read from its directory")]
    NoDirectory,
    #[serde(rename = "not a plain file among the run directory's logs")]
    Forbidden,
    #[serde(rename = "missing or unreadable")]
    Unreadable,
}

/// Colour codes, and carriage returns at the end of a line.
static TERMINAL_CODES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-9;?]*[A-Za-z]|(?m)\r+$").expect("a valid expression"));

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Log {
    Text(PoolIndex),
    Absent(Absence),
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Logs<'a> {
    pool: Pool,
    /// By the run's source and the log's name. All tests of one command share a log.
    #[serde(skip)]
    seen: HashMap<(&'a str, &'a str), Log>,
}

impl<'a> Logs<'a> {
    pub fn new() -> Self {
        Self { pool: Pool::new("log", MAX_LOG_BYTES, MAX_TOTAL_BYTES), seen: HashMap::default() }
    }

    pub fn add(&mut self, run: &'a Run, name: &'a str) -> Log {
        let embed = || embed(run, name, &mut self.pool).map_or_else(Log::Absent, Log::Text);
        *self.seen.entry((&run.source, name)).or_insert_with(embed)
    }

    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let absent = [NoDirectory, Forbidden, Unreadable].into_iter().filter_map(|why| {
            let has_reason = |log: &&Log| matches!(log, Log::Absent(own) if *own == why);
            let count = self.seen.values().filter(has_reason).count();
            (count > 0).then(|| format!("{}: {}.", counted(count, "log"), words(why)))
        });
        self.pool.omissions().chain(absent)
    }
}

fn embed(run: &Run, name: &str, pool: &mut Pool) -> Result<PoolIndex, Absence> {
    let file = open(&dir_of(run).ok_or(NoDirectory)?, name)?;
    if pool.is_full() { Ok(pool.omit()) } else { read(&file, pool).map_err(|_| Unreadable) }
}

/// `None` for a run from an archive or a pipe.
fn dir_of(run: &Run) -> Option<PathBuf> {
    let source = std::path::absolute(&run.source).ok()?;
    match source.is_dir() {
        true => Some(source),
        false => source.parent().filter(|_| source.is_file()).map(Path::to_owned),
    }
}

/// Opens one path component at a time and follows no symlink, so no check can be raced.
fn open(dir: &Path, name: &str) -> Result<File, Absence> {
    let parts: Vec<_> = name.split('/').collect();
    // A record inside a checkout must not expose the checkout's other files.
    let is_log = matches!(parts[..], ["logs", _, ..] | ["shards", _, "logs", _, ..]);
    if !is_log || parts.iter().any(|part| matches!(*part, "" | "." | "..")) {
        return Err(Forbidden);
    }
    let mut file = File::open(dir).map_err(|_| Unreadable)?;
    for part in parts {
        // Opening a named pipe would otherwise wait for a writer.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        file = match rustix::fs::openat(&file, part, OFlags::RDONLY | flags, Mode::empty()) {
            Ok(inner) => inner.into(),
            Err(Errno::LOOP) => return Err(Forbidden),
            Err(_) => return Err(Unreadable),
        };
    }
    if file.metadata().is_ok_and(|metadata| metadata.is_file()) { Ok(file) } else { Err(Forbidden) }
}

fn read(file: &File, pool: &mut Pool) -> std::io::Result<PoolIndex> {
    let size = file.metadata()?.len();
    if size <= MAX_LOG_BYTES as u64 {
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes)?;
        return Ok(pool.add_whole(&clean(&bytes)));
    }
    let (head, tail) = pool.ends();
    let (mut head, mut tail) = (vec![0; head], vec![0; tail]);
    file.read_exact_at(&mut head, 0)?;
    let tail_start = size - tail.len() as u64;
    file.read_exact_at(&mut tail, tail_start)?;
    Ok(pool.add_ends(&clean(&head), size - MAX_LOG_BYTES as u64, &clean(&tail)))
}

/// Masks secrets. Each update of a progress bar becomes a line, so that no output is lost.
fn clean(bytes: &[u8]) -> String {
    harness_triage::secrets::mask(&TERMINAL_CODES.replace_all(&String::from_utf8_lossy(bytes), ""))
        .replace('\r', "\n")
}
