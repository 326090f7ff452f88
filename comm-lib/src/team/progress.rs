//! How far each rank has come, and what this one waits for.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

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
}

/// In the shared segment for a rank of this machine, and from its messages for any other.
#[repr(C, align(128))]
#[derive(Default)]
pub(super) struct Presence {
    fate: AtomicU8,
    /// The last collective that it is known to have entered. On a GPU that may lag, until it waits.
    pub entered: [AtomicU64; Plane::ALL.len()],
}

impl Presence {
    pub fn fate(&self) -> Fate {
        [Fate::Joining, Fate::Pulsing, Fate::Left, Fate::Died]
            [usize::from(self.fate.load(Ordering::Acquire) % 4)]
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
