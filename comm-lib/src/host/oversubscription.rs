//! Whether every rank of this node can have a core, and so may spin while it waits.

use rustix::thread::{CpuSet, sched_getaffinity};

use super::Engine;
use crate::Result;

const WORDS: usize = CpuSet::MAX_CPU / 64;

pub(super) fn is_oversubscribed(engine: &Engine) -> Result<bool> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let word = |index: usize| {
        (0..64).fold(0, |word, bit| word | u64::from(allowed.is_set(index * 64 + bit)) << bit)
    };
    // A launcher may bind each rank to one core, so the union of all ranks' masks is what counts.
    let masks = engine.exchange(&std::array::from_fn::<u64, WORDS, _>(word))?;
    let cores_in = |index: usize| {
        masks.iter().fold(0u64, |union, mask| union | mask[index]).count_ones() as usize
    };
    let cores: usize = (0..WORDS).map(cores_in).sum();
    // If this is less than the mask allows, a container's CPU quota is the limit.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = if usable < allowed.count() as usize { usable } else { cores };
    Ok(engine.comm.size > cores)
}
