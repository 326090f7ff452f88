//! This process's notes: a file that is mapped into memory, so that it outlasts a SIGKILL.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use crate::layout::{self, CALL_WORDS, Call, MAX_CALLS, State, VALUE_MASK, WORDS, header, seal};

const BYTES: usize = WORDS * size_of::<u64>();
/// Ranks that are threads take the ring's places in blocks. One by one, a call costs three times as much.
const BLOCK: u64 = 32;
const CURSORS: usize = 16;
const READ_AND_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MADV_DONTFORK: c_int = 10;
const MADV_POPULATE_WRITE: c_int = 23;
const CLOCK_MONOTONIC_COARSE: c_int = 6;
const MS_SYNC: c_int = 4;

unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        bytes: usize,
        access: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    safe fn clock_gettime(clock: c_int, time: &mut [u64; 2]) -> c_int;
    fn madvise(at: *mut c_void, bytes: usize, advice: c_int) -> c_int;
    fn msync(at: *mut c_void, bytes: usize, flags: c_int) -> c_int;
}

/// In milliseconds. It takes a quarter of the time of `Instant::now`, and is a few of them behind.
fn clock() -> u64 {
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC_COARSE, &mut time);
    time[0] * 1000 + time[1] / 1_000_000
}

pub struct Notes {
    pub path: PathBuf,
    words: &'static [AtomicU64; WORDS],
    /// By [`clock`].
    started: u64,
    /// Whether the process holds several ranks of one communicator.
    pub has_several_ranks: AtomicBool,
    /// The first sequence that no cursor has taken.
    unreserved: Cursor,
    /// Each has the next sequence of its block, for the ranks that share it.
    cursors: [Cursor; CURSORS],
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicU64);

impl Notes {
    pub fn create(dir: &Path) -> Option<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_millis() as u64;
        let (namespace, pid) = (layout::pid_namespace(), std::process::id());
        let path = dir.join(format!("{namespace}-{pid}-{now}.{}", layout::SUFFIX));
        let mut file = File::create_new(&path).ok()?;
        // Every block is written now, since a full disk would later be a SIGBUS.
        let word = |index| seal(index as u64, if index == header::STARTED { now } else { 0 });
        file.write_all(&Vec::from_iter((0..WORDS).map(word).flat_map(u64::to_le_bytes))).ok()?;
        // SAFETY: the file has `BYTES` bytes, and its mapping is page-aligned and never removed. A
        // forked child does not inherit it, and drops its recorder before it runs.
        let words = unsafe {
            let at =
                mmap(std::ptr::null_mut(), BYTES, READ_AND_WRITE, MAP_SHARED, file.as_raw_fd(), 0);
            if at as isize == -1 {
                return None;
            }
            // The harness learns from the end of the mapping when this process has died.
            madvise(at, BYTES, MADV_DONTFORK);
            // This spares the first calls their page faults, on Linux 5.14 and later.
            madvise(at, BYTES, MADV_POPULATE_WRITE);
            &*at.cast()
        };
        let (started, unreserved) = (clock(), Cursor(AtomicU64::new(BLOCK)));
        let (has_several_ranks, cursors) = Default::default();
        Some(Self { path, words, started, has_several_ranks, unreserved, cursors })
    }

    pub fn get(&self, index: usize) -> u64 {
        self.words[index].load(Ordering::Acquire) & VALUE_MASK
    }

    pub fn set(&self, index: usize, value: u64) {
        self.words[index].store(seal(index as u64, value), Ordering::Release);
    }

    pub fn milliseconds(&self) -> u64 {
        clock() - self.started
    }

    /// The sequences of one rank ascend, whichever of its threads takes them.
    fn next_sequence(&self, owner: u32) -> u64 {
        let is_one_of_several = self.has_several_ranks.load(Ordering::Relaxed);
        let Cursor(cursor) =
            &self.cursors[if is_one_of_several { 1 + owner as usize % (CURSORS - 1) } else { 0 }];
        loop {
            let next = cursor.load(Ordering::Acquire);
            // While a rank is idle, the others may go round the ring.
            let is_usable = !next.is_multiple_of(BLOCK)
                && next + MAX_CALLS as u64 / 2 > self.unreserved.0.load(Ordering::Relaxed);
            let sequence = if is_usable { next } else { self.reserve_block() };
            if cursor
                .compare_exchange(next, sequence + 1, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
            {
                return sequence;
            }
        }
    }

    fn reserve_block(&self) -> u64 {
        let start = self.unreserved.0.fetch_add(BLOCK, Ordering::Relaxed);
        (start..start + BLOCK).for_each(|sequence| self.set(layout::call_at(sequence), 0));
        start
    }

    /// Gives the call its sequence and time, and returns the sequence.
    pub fn add(&self, call: Call, owner: u32) -> u64 {
        let sequence = self.next_sequence(owner);
        let time = self.milliseconds() as u32;
        let (at, words) = (layout::call_at(sequence), Call { sequence, time, ..call }.encode());
        for word in (0..CALL_WORDS).rev() {
            self.words[at + word].store(words[word], Ordering::Release);
        }
        sequence
    }

    /// `None` if a later call has taken its place.
    pub fn state(&self, sequence: u64) -> Option<State> {
        let value = self.get(layout::call_at(sequence));
        State::ALL
            .get(value as usize & 15)
            .copied()
            .filter(|_| value >> 4 == sequence && sequence != 0)
    }

    /// Does nothing if the call has finished, or if a later call has taken its place. In the moment
    /// between the check and the store, that would only make the notes count as damaged.
    pub fn set_state(&self, sequence: u64, state: State) {
        if self.state(sequence).is_some_and(|old| old != State::Finished) {
            self.words[layout::call_at(sequence)]
                .store(Call::state_word(sequence, state), Ordering::Release);
        }
    }

    /// Lets another node read the notes through a shared file system.
    pub fn flush(&self) {
        // SAFETY: this is the whole mapping.
        unsafe { msync(self.words.as_ptr().cast_mut().cast(), BYTES, MS_SYNC) };
    }
}
