//! How far each rank has come, and what this one waits for.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};

use crate::collective::Signature;

/// Calls on host memory and calls on GPU streams have separate counters and connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Domain {
    Host,
    Stream,
}

impl Domain {
    pub const ALL: [Self; 2] = [Self::Host, Self::Stream];
}

/// Where ranks have heard differently, the later variant holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RankState {
    Joining,
    /// It holds a [`LivenessLock`](super::LivenessLock).
    Running,
    /// Nobody listens at its address. The news that it has left may have been lost.
    Vanished,
    Died,
    Unreachable,
    Left,
}

impl RankState {
    fn from_code(code: u8) -> Self {
        let all = [
            Self::Joining,
            Self::Running,
            Self::Vanished,
            Self::Died,
            Self::Unreachable,
            Self::Left,
        ];
        all[usize::from(code) % all.len()]
    }

    pub fn is_gone(self) -> bool {
        !matches!(self, Self::Joining | Self::Running)
    }
}

/// A lost rank that a call needed.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub rank: usize,
    pub state: RankState,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let how = match self.state {
            RankState::Left => "left the communicator",
            RankState::Unreachable => "became unreachable",
            RankState::Vanished => "exited or died",
            _ => "died",
        };
        write!(f, "rank {} {how}", self.rank)
    }
}

/// One rank's state and progress. For a rank of this node it is in the shared segment, and for any
/// other it is copied from gossip.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct RankStatus {
    /// 1 more than the number of the last collective that the rank has entered. Init has number 0.
    /// For calls between GPUs with peer access, it may lag until a kernel waits.
    pub entered: [AtomicU64; Domain::ALL.len()],
    /// 0, or the first [`Loss`] that failed one of its calls.
    loss_code: AtomicU32,
    state: AtomicU8,
    /// Whether it has destroyed the communicator or exited. One that only left can still shrink.
    pub has_ended: AtomicBool,
    /// Whether it has closed its mappings of its peers' GPU memory.
    pub has_unmapped: AtomicBool,
}

/// A [`RankStatus`] as it travels between nodes.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub(super) struct Record {
    pub entered: [u64; Domain::ALL.len()],
    pub loss_code: u32,
    pub rank: u16,
    pub state: u8,
    pub has_ended: u8,
}

impl Record {
    pub fn ended(rank: usize, state: RankState) -> Self {
        Self { rank: rank as u16, state: state as u8, has_ended: 1, ..Self::zeroed() }
    }

    pub fn state(&self) -> RankState {
        RankState::from_code(self.state)
    }

    pub fn is_blank(&self) -> bool {
        *self == Self { rank: self.rank, ..Self::zeroed() }
    }
}

/// In each domain, the first collective that cannot finish, and a rank that has gone or given it up.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct FirstFailing([AtomicU64; Domain::ALL.len()]);

impl FirstFailing {
    /// `cause` is the lost rank's state. Of two causes for one call, a death is the one to report.
    pub fn lower(&self, domain: Domain, number: u64, rank: usize, cause: RankState) {
        let doubt = match cause {
            RankState::Left => 1,
            RankState::Vanished => 2,
            _ => 0,
        };
        // Inverted, so that the earliest call has the largest code, and 0 is none.
        let code = !(number << 18 | doubt << 16 | rank as u64);
        self.0[domain as usize].fetch_max(code, Ordering::AcqRel);
    }

    /// The rank because of which collective `number` fails, if it does.
    pub fn rank_for(&self, domain: Domain, number: u64) -> Option<usize> {
        let code = !self.0[domain as usize].load(Ordering::Acquire);
        (code >> 18 <= number).then_some(usize::from(code as u16))
    }

    pub fn codes(&self) -> [u64; Domain::ALL.len()] {
        self.0.each_ref().map(|code| code.load(Ordering::Acquire))
    }

    pub fn merge(&self, codes: [u64; Domain::ALL.len()]) {
        self.0.iter().zip(codes).for_each(|(own, code)| _ = own.fetch_max(code, Ordering::AcqRel));
    }
}

impl RankStatus {
    pub fn state(&self) -> RankState {
        RankState::from_code(self.state.load(Ordering::Acquire))
    }

    pub fn loss(&self) -> Option<Loss> {
        let code = self.loss_code.load(Ordering::Acquire);
        let rank = (code as usize >> 8).checked_sub(1)?;
        Some(Loss { rank, state: RankState::from_code(code as u8) })
    }

    pub fn record_loss(&self, loss: Loss) {
        let code = (loss.rank as u32 + 1) << 8 | loss.state as u32;
        let _ = self.loss_code.compare_exchange(0, code, Ordering::AcqRel, Ordering::Relaxed);
    }

    pub fn set_state(&self, state: RankState) {
        self.state.store(state as u8, Ordering::Release);
    }

    pub fn has_entered(&self, domain: Domain, number: u64) -> bool {
        self.entered[domain as usize].load(Ordering::Acquire) > number
    }

    /// The fields are read in the reverse of the order in which they are set, so that no state is
    /// sent without its cause.
    pub fn record(&self, rank: usize) -> Record {
        Record {
            has_ended: self.has_ended.load(Ordering::Acquire).into(),
            state: self.state.load(Ordering::Acquire),
            loss_code: self.loss_code.load(Ordering::Acquire),
            entered: self.entered.each_ref().map(|number| number.load(Ordering::Acquire)),
            rank: rank as u16,
        }
    }

    /// Returns whether anything changed.
    pub fn merge(&self, record: &Record) -> bool {
        let before = self.record(record.rank.into());
        for (known, number) in self.entered.iter().zip(record.entered) {
            known.fetch_max(number, Ordering::AcqRel);
        }
        self.loss_code.fetch_max(record.loss_code, Ordering::AcqRel);
        self.state.fetch_max(record.state, Ordering::AcqRel);
        self.has_ended.fetch_or(record.has_ended != 0, Ordering::AcqRel);
        self.record(record.rank.into()) != before
    }
}

/// A call that has waited for some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub domain: Domain,
    pub signature: Signature,
    pub number: u64,
    /// For a send or a receive.
    pub peer: Option<usize>,
}

impl Wait {
    pub const INIT: Self =
        Self { domain: Domain::Host, signature: Signature::INIT, number: 0, peer: None };
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.signature.numbered(self.number))
    }
}
