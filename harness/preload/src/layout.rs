//! The format of a process's notes. The preload library writes them, and the harness reads them.
//! Both compile this file, and no notes outlive their run, so the format can change freely.
//!
//! The notes are 64-bit words: a header, a table of communicators, and a ring of calls. Each word
//! has 48 bits of value and 16 of checksum, so a single store keeps it valid, whenever the process
//! is killed.

// The reader and the writer each use their half.
#![allow(dead_code)]

pub const SUFFIX: &str = "calls";
/// In the notes' directory. Once it is not empty, the test is about to be killed.
pub const REQUEST_FILE: &str = "request";
/// In the same directory, followed by the index of a fault that has fired in this test.
pub const FAULT_PREFIX: &str = "fault-";
/// Beside a process's notes: what PyTorch's flight recorder holds.
pub const FLIGHT_RECORDER_SUFFIX: &str = "torch";

pub const MAX_COMMUNICATORS: usize = 256;
/// About twice as many calls as a stream can queue.
pub const MAX_CALLS: usize = 2048;
pub const WORDS: usize = CALLS + MAX_CALLS * CALL_WORDS;
pub const VALUE_MASK: u64 = (1 << 48) - 1;
const HISTORY_MASK: u32 = (1 << 24) - 1;

const COMMUNICATORS: usize = header::WORDS;
const CALLS: usize = COMMUNICATORS + MAX_COMMUNICATORS * communicator::WORDS;
pub const CALL_WORDS: usize = 6;

/// Indices of the header's words. A word that may be absent holds 0, or its value plus 1.
pub mod header {
    /// In milliseconds since 1970.
    pub const STARTED: usize = 0;
    /// The milliseconds since `STARTED` at which the process was last alive.
    pub const HEARTBEAT: usize = 1;
    pub const EXIT_CODE: usize = 2;
    pub const LAUNCHER_RANK: usize = 3;
    pub const LAUNCHER_SIZE: usize = 4;
    /// 1 once the process has answered the request.
    pub const HAS_ANSWERED: usize = 5;
    /// 1 if the table had no room for a communicator.
    pub const HAS_OVERFLOWED: usize = 6;
    /// Whole pairs of cache lines, which processors fetch together.
    pub const WORDS: usize = 16;
}

/// Indices of a communicator's words.
pub mod communicator {
    /// Counts the process's communicators from 1, and is 0 while the other words are not valid.
    pub const SERIAL: usize = 0;
    /// The same on all ranks.
    pub const ID: usize = 1;
    pub const RANK: usize = 2;
    pub const SIZE: usize = 3;
    /// In a process with several ranks, equal for the communicators of one.
    pub const OWNER: usize = 4;
    pub const COLLECTIVES: usize = 5;
    pub const SPLITS: usize = 6;
    /// The milliseconds since the process's start at which a destroy or an abort began, plus 1.
    pub const CLOSED: usize = 7;
    /// The first `ncclResult_t` that was an error in the low byte, and above it when that was.
    pub const ERROR: usize = 8;
    /// 1 if calls were made or finished while the process answered the request.
    pub const IS_PROGRESSING: usize = 9;
    /// Ranks that are threads share no cache line.
    pub const WORDS: usize = 16;
}

pub fn communicator_at(slot: usize) -> usize {
    COMMUNICATORS + slot * communicator::WORDS
}

pub fn call_at(sequence: u64) -> usize {
    CALLS + sequence as usize % MAX_CALLS * CALL_WORDS
}

pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(1, |hash, byte| mix(hash, (*byte).into())) >> 16
}

/// `key` is the word's index, or more, so that a word is valid only in its place. No word is 0.
pub fn seal(key: u64, value: u64) -> u64 {
    let value = value & VALUE_MASK;
    value | (mix(key + 1, value) >> 48).max(1) << 48
}

pub fn unseal(key: u64, word: u64) -> Option<u64> {
    (seal(key, word) == word).then_some(word & VALUE_MASK)
}

/// Equal for processes that see each other's pids.
pub fn pid_namespace() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    hash(&[&boot, namespace.as_os_str().as_encoded_bytes()].concat())
}

macro_rules! numbered {
    ($(#[$about:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident $text:literal,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$meta])* $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                [$($text,)*][self as usize]
            }

            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|each| each.name() == name)
            }
        }
    };
}

numbered! {
    /// With comm-lib's names. The collectives come first.
    Operation {
        AllReduce "all_reduce",
        Reduce "reduce",
        ReduceScatter "reduce_scatter",
        Broadcast "broadcast",
        AllGather "all_gather",
        AllToAll "all_to_all",
        AllToAllV "all_to_all_v",
        Gather "gather",
        Scatter "scatter",
        Barrier "barrier",
        Send "send",
        Recv "recv",
        Init "init",
        Split "split",
        Destroy "destroy",
    }
}

impl Operation {
    pub fn is_collective(self) -> bool {
        self <= Self::Barrier
    }

    pub fn reduces(self) -> bool {
        self <= Self::ReduceScatter
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    pub fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    pub fn is_on_stream(self) -> bool {
        self <= Self::Recv
    }

    pub fn has_count(self) -> bool {
        self.is_on_stream() && !matches!(self, Self::AllToAllV | Self::Barrier)
    }
}

numbered! {
    State {
        /// Its group has not ended, so the library has not begun it.
        Grouped "in an open group",
        /// The library has not returned from it.
        Entered "has not returned",
        /// The library has returned, and nothing is known of the stream.
        Launched "launched",
        /// A non-blocking communicator has returned, and may launch it later.
        Deferred "in progress",
        Captured "captured in a graph",
        /// Its stream was seen not to have finished it.
        Unfinished "unfinished",
        Finished "finished",
        Failed "failed",
        /// The library never began it, so the next call has its number.
        Refused "refused",
    }
}

/// Names and sizes, by `ncclDataType_t`.
pub const DATATYPES: [(&str, u64); 12] = [
    ("int8", 1),
    ("uint8", 1),
    ("int32", 4),
    ("uint32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("bfloat16", 2),
    ("float8e4m3", 1),
    ("float8e5m2", 1),
];
/// By `ncclRedOp_t`. The last stands for all that a program creates, which each rank numbers itself.
pub const REDUCTIONS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "premul_sum"];

/// The arguments of a call on which ranks must agree. Those that it lacks are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    pub operation: Operation,
    pub count: u64,
    pub datatype: u8,
    pub reduction: u8,
    /// The root, or the peer.
    pub rank: u32,
}

impl Signature {
    pub fn of(operation: Operation) -> Self {
        Self { operation, count: 0, datatype: 0, reduction: 0, rank: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.count * DATATYPES.get(usize::from(self.datatype)).map_or(1, |(_, size)| *size)
    }

    /// Equal for calls that fit together. One that only moves data moves bytes, of whatever type.
    pub fn essence(&self) -> Self {
        match self.operation.reduces() {
            true => *self,
            false => Self { count: self.bytes(), datatype: 0, ..*self },
        }
    }

    /// A hash of the collectives up to this one, from the hash of those before it.
    pub fn after(&self, history: u32) -> u32 {
        let essence = self.essence();
        (mix(mix(history.into(), essence.packed()), essence.count) >> 40) as u32
    }

    fn packed(&self) -> u64 {
        let Self { operation, datatype, reduction, rank, .. } = *self;
        let [datatype, reduction] = [datatype.min(31), reduction.min(7)].map(u64::from);
        operation as u64 | datatype << 4 | reduction << 9 | u64::from(rank.min(0xf_ffff)) << 12
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Ascends with the calls of one rank, and gives the call's place in the ring.
    pub sequence: u64,
    pub state: State,
    /// The low bits of its communicator's serial.
    pub communicator: u16,
    pub signature: Signature,
    /// From 1, among the communicator's collectives, its splits, or its sends or receives with one
    /// peer. 0 for an init or a destroy.
    pub number: u64,
    /// For a collective, a hash of the earlier ones. It outlasts them in the ring.
    pub history: u32,
    /// A hash of the stream.
    pub stream: u32,
    /// Equal for the calls of one group, and 0 outside groups.
    pub group: u16,
    /// Milliseconds since the process's start.
    pub time: u32,
}

impl Call {
    /// The first word, which is written last, and again for each change of state.
    pub fn state_word(sequence: u64, state: State) -> u64 {
        seal(call_at(sequence) as u64, sequence << 4 | state as u64)
    }

    /// The key includes the sequence, so that words of two calls never pass as one.
    fn key(sequence: u64, word: usize) -> u64 {
        sequence << 3 | word as u64
    }

    pub fn encode(&self) -> [u64; CALL_WORDS] {
        let sealed = |word, value| seal(Self::key(self.sequence, word), value);
        [
            Self::state_word(self.sequence, self.state),
            sealed(1, self.signature.packed() | u64::from(self.communicator) << 32),
            sealed(2, self.signature.count.min(VALUE_MASK)),
            sealed(3, self.number),
            sealed(4, u64::from(self.history & HISTORY_MASK) | u64::from(self.stream) << 24),
            sealed(5, u64::from(self.time) << 16 | u64::from(self.group)),
        ]
    }

    /// `None` if the words at `index` are damaged, and `Some(None)` if they hold no call.
    pub fn decode(index: usize, words: [u64; CALL_WORDS]) -> Option<Option<Self>> {
        let first = unseal(index as u64, words[0])?;
        let sequence = first >> 4;
        if sequence == 0 {
            return Some(None);
        }
        let value = |word: usize| unseal(Self::key(sequence, word), words[word]);
        let (packed, hashes, last) = (value(1)?, value(4)?, value(5)?);
        let (history, stream) = (hashes as u32 & HISTORY_MASK, (hashes >> 24) as u32);
        let (group, time) = (last as u16, (last >> 16) as u32);
        let signature = Signature {
            operation: *Operation::ALL.get(packed as usize & 15)?,
            count: value(2)?,
            datatype: (packed >> 4 & 31) as u8,
            reduction: (packed >> 9 & 7) as u8,
            rank: packed as u32 >> 12,
        };
        let (state, number) = (*State::ALL.get(first as usize & 15)?, value(3)?);
        let communicator = (packed >> 32) as u16;
        let call =
            Self { sequence, state, communicator, signature, number, history, stream, group, time };
        Some(Some(call))
    }
}

numbered! {
    FaultKind {
        Error "error",
        Kill "kill",
        Hang "hang",
        Delay "delay",
    }
}
