//! One process's notes, as `preload/` writes them.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::hang::files;
use crate::preload::layout::{
    self, CALL_WORDS, Call, MAX_CALLS, MAX_COMMUNICATORS, State, WORDS, communicator, header,
    unseal,
};

const WORD_BYTES: usize = size_of::<u64>();
const BYTES: usize = WORDS * WORD_BYTES;
/// In milliseconds. Ranks always enter a call at different times, so a younger call is not stuck.
pub const RECENT: u64 = 500;
/// How many milliseconds the recorder's clock may be behind.
const CLOCK_LAG: u64 = 10;
const MAX_RANKS: u64 = 1 << 20;

/// A file of notes, with what its name says.
pub struct NotesFile {
    pub path: PathBuf,
    /// `None` for a process of another node or container.
    pub pid: Option<i32>,
}

pub struct Notes {
    /// In milliseconds since 1970.
    pub started: u64,
    /// When the process was last alive, in milliseconds since its start.
    pub heartbeat: u64,
    pub exit_code: Option<u8>,
    /// Its rank and the number of ranks, as its launcher gives them.
    pub launched: Option<(u32, u32)>,
    pub has_answered: bool,
    pub has_overflowed: bool,
    pub memberships: Vec<Membership>,
    /// The oldest first.
    pub calls: Vec<Call>,
}

/// One rank of one communicator.
pub struct Membership {
    pub serial: u64,
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub owner: u32,
    pub collectives: u64,
    pub splits: u64,
    /// In milliseconds since the process's start.
    pub closed: Option<u64>,
    /// The first `ncclResult_t` that was an error, and when.
    pub error: Option<(u8, u64)>,
    pub is_progressing: bool,
}

impl NotesFile {
    pub fn list(dir: &Path) -> Vec<Self> {
        let own_namespace = std::cell::LazyCell::new(|| layout::pid_namespace().to_string());
        let named = |path: PathBuf| {
            let mut parts = path.file_stem()?.to_str()?.split('-');
            let is_local = parts.next() == Some(&own_namespace);
            let pid = parts.next().and_then(|pid| pid.parse().ok()).filter(|_| is_local);
            Some(Self { path, pid })
        };
        let paths = files::list(dir).map(|file| file.path());
        let mut paths = Vec::from_iter(
            paths.filter(|path| path.extension().is_some_and(|it| it == layout::SUFFIX)),
        );
        paths.sort();
        paths.into_iter().filter_map(named).collect()
    }

    /// True also for a damaged file, which no answer could mend.
    pub fn has_answered(&self) -> bool {
        let mut word = [0; WORD_BYTES];
        let read = files::open(&self.path, BYTES as u64).and_then(|file| {
            file.read_exact_at(&mut word, (header::HAS_ANSWERED * WORD_BYTES) as u64).ok()
        });
        read.and_then(|()| unseal(header::HAS_ANSWERED as u64, u64::from_le_bytes(word))) != Some(0)
    }

    /// `None` if any part is damaged. `buffer` only saves allocations.
    pub fn read(&self, buffer: &mut Vec<u8>) -> Option<Notes> {
        buffer.resize(BYTES, 0);
        files::open(&self.path, BYTES as u64)?.read_exact_at(buffer, 0).ok()?;
        Notes::decode(buffer.as_chunks().0)
    }
}

impl Notes {
    fn decode(words: &[[u8; WORD_BYTES]]) -> Option<Self> {
        let word = |index: usize| u64::from_le_bytes(words[index]);
        let values = (0..layout::call_at(0)).map(|index| unseal(index as u64, word(index)));
        let values: Vec<u64> = values.collect::<Option<_>>()?;
        let slots = (0..MAX_COMMUNICATORS).map(|slot| &values[layout::communicator_at(slot)..]);
        let slots = slots.filter(|slot| slot[communicator::SERIAL] != 0);
        let mut calls = Vec::new();
        for at in (0..MAX_CALLS as u64).map(layout::call_at) {
            calls.extend(Call::decode(
                at,
                std::array::from_fn::<_, CALL_WORDS, _>(|offset| word(at + offset)),
            )?);
        }
        calls.sort_by_key(|call| call.sequence);
        infer_finished(&mut calls);
        // The process may have ended before it looked at a recent call's event again.
        let is_recent =
            |call: &&mut Call| u64::from(call.time) + RECENT > values[header::HEARTBEAT];
        for call in calls.iter_mut().filter(is_recent).filter(|it| it.state == State::Unfinished) {
            call.state = State::Launched;
        }
        let launcher_rank = values[header::LAUNCHER_RANK].checked_sub(1);
        Some(Self {
            started: values[header::STARTED],
            heartbeat: values[header::HEARTBEAT],
            exit_code: values[header::EXIT_CODE].checked_sub(1).map(|code| code as u8),
            launched: launcher_rank.map(|rank| (rank as u32, values[header::LAUNCHER_SIZE] as u32)),
            has_answered: values[header::HAS_ANSWERED] != 0,
            has_overflowed: values[header::HAS_OVERFLOWED] != 0,
            memberships: slots.filter_map(Membership::decode).collect(),
            calls,
        })
    }

    /// In milliseconds since 1970.
    pub fn last_alive(&self) -> u64 {
        self.started + self.heartbeat
    }

    /// `time` counts from the process's start, and `since` from 1970.
    pub fn is_since(&self, time: impl Into<u64>, since: u64) -> bool {
        self.started + time.into() + CLOCK_LAG >= since
    }

    /// For how many milliseconds the process lived after it made the call.
    pub fn age_of(&self, call: &Call) -> u64 {
        self.heartbeat.saturating_sub(u64::from(call.time))
    }
}

impl Membership {
    fn decode(slot: &[u64]) -> Option<Self> {
        use communicator::*;
        (slot[RANK] < slot[SIZE] && slot[SIZE] <= MAX_RANKS).then(|| Self {
            serial: slot[SERIAL],
            id: slot[ID],
            rank: slot[RANK] as u32,
            size: slot[SIZE] as u32,
            owner: slot[OWNER] as u32,
            collectives: slot[COLLECTIVES],
            splits: slot[SPLITS],
            closed: slot[CLOSED].checked_sub(1),
            error: Some((slot[ERROR] as u8, slot[ERROR] >> 8)).filter(|(code, _)| *code != 0),
            is_progressing: slot[IS_PROGRESSING] != 0,
        })
    }

    pub fn has(&self, call: &Call) -> bool {
        call.communicator == self.serial as u16
    }
}

/// A call has finished if a later one on its stream has, or its communicator's destroy.
fn infer_finished(calls: &mut [Call]) {
    use layout::Operation::Destroy;
    let (mut streams, mut destroyed) = (Vec::new(), Vec::new());
    for call in calls.iter_mut().rev() {
        // Each GPU has its own default stream, under the same handle.
        let (operation, stream) = (call.signature.operation, (call.communicator, call.stream));
        let is_behind = || destroyed.contains(&call.communicator) || streams.contains(&stream);
        match call.state {
            State::Finished if operation == Destroy => destroyed.push(call.communicator),
            _ if !operation.is_on_stream() => {}
            State::Finished if !streams.contains(&stream) => streams.push(stream),
            State::Launched | State::Deferred | State::Unfinished if is_behind() => {
                call.state = State::Finished
            }
            _ => {}
        }
    }
}
