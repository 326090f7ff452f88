//! Whether every rank of this machine can have a core, and so may spin while it waits.

use rustix::thread::{CpuSet, sched_getaffinity};

use super::Engine;
use crate::Result;

const WORDS: usize = CpuSet::MAX_CPU / 64;

pub(super) fn is_crowded(engine: &Engine) -> Result<bool> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let word = |index: usize| {
        (0..64).fold(0, |word, bit| word | u64::from(allowed.is_set(index * 64 + bit)) << bit)
    };
    // A launcher may bind each rank to one core, so it is all ranks' cores together that count.
    let masks = engine.exchange(&std::array::from_fn::<u64, WORDS, _>(word))?;
    let cores_in = |index: usize| {
        masks.iter().fold(0u64, |union, mask| union | mask[index]).count_ones() as usize
    };
    let cores: usize = (0..WORDS).map(cores_in).sum();
    // Fewer than the mask allows means that a container has a quota.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = if usable < allowed.count() as usize { usable } else { cores };
    // A look at a socket is a system call already, and the kernel's own work needs a core too.
    Ok(engine.team.spans_machines() || engine.team.size > cores)
}
