//! The loaded kernels, shared by all communicators of a GPU.

use std::sync::{Arc, Mutex, PoisonError};

use super::compile;
use super::driver::{Context, Kernel, Module};
use super::layout::Path;
use super::plan::Protocol;
use crate::{DataType, Error, ErrorKind, Result};

pub(super) struct KernelSet {
    /// Whether a kernel may start while its predecessor is ending.
    pub starts_early: bool,
    kernels: Vec<Kernel>,
    _module: Module,
}

/// In the order that [`KernelSet::get`] expects.
pub(super) fn names() -> impl Iterator<Item = String> {
    let both =
        |datatype| ["ll", "simple"].map(|protocol| format!("all_reduce_{protocol}_{datatype}"));
    DataType::ALL.iter().flat_map(both)
}

impl KernelSet {
    /// A set stays loaded for good: loading and unloading wait for running kernels, which may in
    /// turn be waiting for this thread.
    pub fn shared(context: &Arc<Context>, path: Path) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<(usize, Path, &KernelSet)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., set)) = loaded.iter().find(|set| (set.0, set.1) == (context.ordinal, path))
        {
            return Ok(set);
        }
        let arch = context.arch()?;
        if arch < 80 {
            let message =
                format!("GPU {} is sm_{arch}, and sm_80 is the oldest supported", context.ordinal);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let module = Module::load(context, &compile::image(arch, path)?)?;
        let kernels = names().map(|name| module.kernel(&name)).collect::<Result<_>>()?;
        let starts_early = arch >= 90;
        let set = Box::leak(Box::new(Self { starts_early, kernels, _module: module }));
        loaded.push((context.ordinal, path, set));
        Ok(set)
    }

    pub fn get(&self, protocol: Protocol, datatype: DataType) -> Kernel {
        self.kernels[datatype as usize * 2 + protocol as usize]
    }
}
