//! How the ranks of a new communicator find each other. They form a [`tree`] below the root that
//! their id names, and get the rank table through it. The ranks of each node then share one memory
//! segment.

mod id;
mod join;
mod launcher;
mod process;
mod rank_table;
mod rendezvous;
mod root;
mod segment_exchange;
mod timer;
mod tree;

use crate::{Error, Result};
pub use id::UniqueId;
#[cfg(feature = "hip")]
pub(crate) use id::digest;
pub(crate) use join::join;
pub(crate) use launcher::Launch;
pub(crate) use process::optional;
pub(crate) use rank_table::{RankTable, short_name};
pub(crate) use segment_exchange::SegmentExchange;
use timer::INIT_STEP;
pub(crate) use timer::{InitWait, WaitTimer, name_ranks, timeout_error};

pub(crate) const MAX_RANKS: usize = 1 << 16;

/// Polled during init. It fails if init must stop, for example because a rank of the parent died.
pub(crate) type AbortCheck<'a> = &'a dyn Fn() -> Result<()>;

pub(crate) fn validate_rank(rank: usize, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(Error::argument(format!("there is no rank {rank} among {size}"))),
        _ => Err(Error::argument(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

pub(crate) fn died_during_init(peer: usize) -> Error {
    Error::lost(peer, format!("rank {peer} died or failed before it finished {INIT_STEP}"))
}

pub(crate) fn version_error() -> Error {
    Error::usage("the ranks use different versions of the library")
}
