//! One rank of one communicator, as the recorder follows it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::layout::communicator::{CLOSED, COLLECTIVES, ERROR, SERIAL, SPLITS, WORDS};
use crate::layout::{self, Call, Operation, Signature, State, communicator as word};
use crate::notes::Notes;
use crate::streams::Events;

/// How many of its streams are remembered.
const MAX_STREAMS: usize = 8;

#[derive(Clone, Copy)]
pub struct Identity {
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub owner: u32,
}

/// On cache lines of its own, since each call writes to it.
#[repr(align(128))]
pub struct Communicator {
    pub notes: &'static Notes,
    pub identity: Identity,
    pub serial: u64,
    pub events: Events,
    /// The index of its first word in the notes.
    at: usize,
    /// The sequence of the init or the split that makes it, or 0.
    pub creation: AtomicU64,
    /// Whether the library has said that it can be used.
    pub is_ready: AtomicBool,
    /// No thread holds this lock while it is in the library.
    counters: Mutex<Counters>,
}

#[derive(Default)]
struct Counters {
    calls: u64,
    history: u32,
    /// By operation and peer.
    messages: BTreeMap<(Operation, u32), u64>,
    /// Each stream with the sequence of its latest call, or with 0.
    streams: [(usize, u64); MAX_STREAMS],
}

/// A call that is in the notes.
#[derive(Clone, Copy)]
pub struct Recorded {
    pub communicator: &'static Communicator,
    pub sequence: u64,
    pub signature: Signature,
    pub stream: usize,
    history: u32,
}

impl Communicator {
    pub fn new(
        notes: &'static Notes,
        slot: usize,
        serial: u64,
        identity: Identity,
        events: Events,
    ) -> Self {
        let (at, creation, counters) =
            (layout::communicator_at(slot), AtomicU64::new(0), Mutex::default());
        let this = Self {
            notes,
            identity,
            serial,
            events,
            at,
            creation,
            is_ready: AtomicBool::new(false),
            counters,
        };
        (SERIAL..WORDS).for_each(|index| this.set(index, 0));
        this.set(word::ID, identity.id);
        this.set(word::RANK, identity.rank.into());
        this.set(word::SIZE, identity.size.into());
        this.set(word::OWNER, identity.owner.into());
        this.set(SERIAL, serial);
        this
    }

    /// Once it is closed, another communicator may get its words.
    fn has_slot(&self) -> bool {
        self.get(SERIAL) == self.serial
    }

    pub fn get(&self, index: usize) -> u64 {
        self.notes.get(self.at + index)
    }

    pub fn set(&self, index: usize, value: u64) {
        self.notes.set(self.at + index, value);
    }

    fn counters(&self) -> MutexGuard<'_, Counters> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_open(&self) -> bool {
        self.has_slot() && self.get(CLOSED) == 0
    }

    pub fn close(&self) {
        if self.is_open() {
            self.set(CLOSED, self.notes.milliseconds() + 1);
        }
    }

    pub fn note_error(&self, status: i32) {
        if self.has_slot() && self.get(ERROR) == 0 {
            self.set(ERROR, self.notes.milliseconds() << 8 | u64::from(status as u8));
        }
    }

    pub fn call_count(&self) -> u64 {
        self.counters().calls
    }

    pub fn latest_calls(&self) -> [(usize, u64); MAX_STREAMS] {
        self.counters().streams
    }

    /// The number that a call with this signature would get.
    pub fn next_number(&self, signature: Signature) -> u64 {
        let number = self.count(&mut self.counters(), signature, 0);
        number + 1
    }

    /// Adds `step` to the counter that numbers such calls, and returns it.
    fn count(&self, counters: &mut Counters, signature: Signature, step: i64) -> u64 {
        let index = match signature.operation {
            operation if operation.is_message() => {
                let count = counters.messages.entry((operation, signature.rank)).or_default();
                *count = count.saturating_add_signed(step);
                return *count;
            }
            Operation::Init | Operation::Destroy => return 0,
            Operation::Split => SPLITS,
            _ => COLLECTIVES,
        };
        let count = self.get(index).saturating_add_signed(step);
        self.set(index, count);
        count
    }

    pub fn record(&'static self, signature: Signature, stream: usize, group: u16) -> Recorded {
        let mut counters = self.counters();
        let (number, history) = (self.count(&mut counters, signature, 1), counters.history);
        let call = Call {
            sequence: 0,
            state: if group == 0 { State::Entered } else { State::Grouped },
            communicator: self.serial as u16,
            signature,
            number,
            history,
            stream: (layout::mix(1, stream as u64) >> 40) as u32,
            group,
            time: 0,
        };
        let sequence = self.notes.add(call, self.identity.owner);
        counters.calls += 1;
        if signature.operation.is_collective() {
            counters.history = signature.after(history);
        }
        if signature.operation.is_on_stream() {
            let streams = &mut counters.streams;
            let oldest = || (0..MAX_STREAMS).min_by_key(|at| streams[*at].1);
            let at = streams.iter().position(|(other, _)| *other == stream).or_else(oldest);
            streams[at.unwrap_or(0)] = (stream, sequence);
        }
        Recorded { communicator: self, sequence, signature, stream, history }
    }
}

impl Recorded {
    pub fn set_state(&self, state: State) {
        self.communicator.notes.set_state(self.sequence, state);
    }

    /// Gives the call's number back. The calls of a group must be refused last to first.
    pub fn refuse(&self) {
        let mut counters = self.communicator.counters();
        self.set_state(State::Refused);
        self.communicator.count(&mut counters, self.signature, -1);
        counters.history = self.history;
    }
}
