//! How far each rank has come, and what this one waits for.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

use crate::signature::Signature;

/// Calls on host memory and calls on streams are numbered and carried apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plane {
    Host,
    Stream,
}

impl Plane {
    pub const ALL: [Self; 2] = [Self::Host, Self::Stream];
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Joining,
    /// It holds a [`Pulse`](super::process::Pulse).
    Pulsing,
    Left,
    Died,
    Unreachable,
}

impl Fate {
    fn from_code(code: u8) -> Self {
        let all = [Self::Joining, Self::Pulsing, Self::Left, Self::Died, Self::Unreachable];
        all[usize::from(code) % all.len()]
    }
}

/// A rank without which a call could not end.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub rank: usize,
    pub fate: Fate,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let how = match self.fate {
            Fate::Left => "left the communicator",
            Fate::Unreachable => "became unreachable",
            _ => "died",
        };
        write!(f, "rank {} {how}", self.rank)
    }
}

/// In the shared segment for a rank of this machine, and from its messages for any other.
#[repr(C, align(128))]
#[derive(Default)]
pub(super) struct Presence {
    fate: AtomicU8,
    /// The last collective that it is known to have entered. On a GPU that may lag, until it waits.
    pub entered: [AtomicU64; Plane::ALL.len()],
    /// 0, or 1 more than the number of the collective that it gave up for a lost rank.
    pub gave_up: [AtomicU64; Plane::ALL.len()],
    /// 0, or the first [`Loss`] that failed one of its calls.
    pub loss_code: AtomicU32,
    /// For a remote rank: on how many of this rank's looks it had sent something.
    pub times_heard: AtomicU32,
    /// Whether it has destroyed the communicator or exited. One that only left can still shrink.
    pub has_ended: AtomicBool,
    /// Whether it has closed its mappings of its peers' GPU memory.
    pub has_unmapped: AtomicBool,
}

impl Presence {
    pub fn fate(&self) -> Fate {
        Fate::from_code(self.fate.load(Ordering::Acquire))
    }

    pub fn loss(&self) -> Option<Loss> {
        let code = self.loss_code.load(Ordering::Acquire);
        let rank = (code as usize >> 8).checked_sub(1)?;
        Some(Loss { rank, fate: Fate::from_code(code as u8) })
    }

    pub fn note_loss(&self, loss: Loss) {
        let code = (loss.rank as u32 + 1) << 8 | loss.fate as u32;
        let _ = self.loss_code.compare_exchange(0, code, Ordering::AcqRel, Ordering::Relaxed);
    }

    pub fn set_fate(&self, fate: Fate) {
        self.fate.store(fate as u8, Ordering::Release);
    }
}

/// A call that has waited for some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub plane: Plane,
    pub signature: Signature,
    pub number: u64,
    /// For a send or a receive.
    pub peer: Option<usize>,
}

impl Wait {
    pub const INIT: Self =
        Self { plane: Plane::Host, signature: Signature::INIT, number: 0, peer: None };
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.signature.numbered(self.number))
    }
}
