//! The loaded kernels, shared by all communicators of a GPU.

use std::ffi::CStr;

use super::device::{Gpu, Kernel};
use super::images;
use super::layout::Path;
use crate::config::choices::Protocol;
use crate::fork::PerProcess;
use crate::{DataType, Result};

/// Every unit has the first three, by [`Protocol`]. The one without a type has the rest.
const NAMES: [&CStr; 9] = [
    c"collect_ll",
    c"collect_ll128",
    c"collect_simple",
    c"pass_messages",
    c"gate_collective",
    c"gate_messages",
    c"serve_relay",
    c"stage",
    c"store_transfers",
];

/// An index into [`NAMES`].
#[derive(Clone, Copy)]
pub(super) enum Untyped {
    PassMessages = 3,
    GateCollective,
    GateMessages,
    ServeRelay,
    Stage,
    StoreTransfers,
}

/// By unit, and then by name.
pub(super) struct KernelSet(Vec<Vec<Kernel>>);

/// What is compiled apart, so that it can be compiled in parallel.
pub(super) fn units() -> Vec<Option<DataType>> {
    [None].into_iter().chain(DataType::ALL.iter().copied().map(Some)).collect()
}

pub(super) fn names(unit: Option<DataType>) -> &'static [&'static CStr] {
    if unit.is_some() { &NAMES[..Protocol::ALL.len()] } else { &NAMES }
}

impl KernelSet {
    /// Without a `path`, only the kernels that move bytes.
    pub fn shared(gpu: &'static Gpu, path: Option<Path>) -> Result<&'static Self> {
        static LOADED: PerProcess<Vec<(&Gpu, Option<Path>, &KernelSet)>> = PerProcess::new();
        let mut loaded = LOADED.lock();
        if let Some((.., set)) = loaded.iter().find(|set| std::ptr::eq(set.0, gpu) && set.1 == path)
        {
            return Ok(set);
        }
        let units = if path.is_some() { units() } else { vec![None] };
        let kernels =
            images::load_first(&gpu.facts, path.unwrap_or(Path::Staged), &units, |images| {
                units
                    .iter()
                    .zip(images)
                    .map(|(unit, image)| gpu.load(&image, names(*unit)))
                    .collect()
            })?;
        let set = Box::leak(Box::new(Self(kernels)));
        loaded.push((gpu, path, set));
        Ok(set)
    }

    /// Without a type, the one that only moves bytes.
    pub fn collective(&self, protocol: Protocol, reduced: Option<DataType>) -> Kernel {
        self.0[reduced.map_or(0, |datatype| datatype as usize + 1)][protocol as usize]
    }

    pub fn untyped(&self, which: Untyped) -> Kernel {
        self.0[0][which as usize]
    }
}
