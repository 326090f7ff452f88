//! How far each rank has come, and what this one waits for.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RankState {
    Joining,
    /// It holds a [`LivenessLock`](super::LivenessLock).
    Running,
    Left,
    Died,
    Unreachable,
}

impl RankState {
    fn from_code(code: u8) -> Self {
        let all = [Self::Joining, Self::Running, Self::Left, Self::Died, Self::Unreachable];
        all[usize::from(code) % all.len()]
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
            _ => "died",
        };
        write!(f, "rank {} {how}", self.rank)
    }
}

/// One rank's state and progress. For a rank of this node it is in the shared segment, and for any
/// other it is copied from heartbeats.
#[repr(C, align(128))]
#[derive(Default, bytemuck::Zeroable)]
pub(super) struct RankStatus {
    state: AtomicU8,
    /// The number of the last collective that the rank has entered. For GPU calls it may lag until
    /// a kernel waits.
    pub entered: [AtomicU64; Domain::ALL.len()],
    /// 0, or 1 more than the number of the collective that it gave up for a lost rank.
    pub gave_up: [AtomicU64; Domain::ALL.len()],
    /// 0, or the first [`Loss`] that failed one of its calls.
    pub loss_code: AtomicU32,
    /// For a remote rank: how many polls have found heartbeats from it.
    pub heartbeats_received: AtomicU32,
    /// Whether it has destroyed the communicator or exited. One that only left can still shrink.
    pub has_ended: AtomicBool,
    /// Whether it has closed its mappings of its peers' GPU memory.
    pub has_unmapped: AtomicBool,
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
