//! Finds or compiles the kernels, and loads them. All communicators of a GPU share them.

mod cache;
mod compiler;
mod source;

use super::device::{Gpu, Kernel};
use super::layout::{CollectiveArgs, ProxyArgs, SendRecvArgs, StageArgs, StoreTransfersArgs};
use crate::os::fork::PerProcess;
use crate::tuning::gpu::Path;
use crate::types::Protocol;
use crate::{DataType, Result};
pub use cache::package_kernels;

/// The entry points of `kernels/kernels.cu`, each with the type of its argument there.
pub(super) struct KernelSet {
    /// By unit, and then by [`Protocol`].
    collectives: Vec<[Kernel<CollectiveArgs>; 3]>,
    pub send_recv: Kernel<SendRecvArgs>,
    pub arm_collective_wait: Kernel<CollectiveArgs>,
    pub arm_send_recv_wait: Kernel<SendRecvArgs>,
    pub proxy_copy: Kernel<ProxyArgs>,
    pub stage: Kernel<StageArgs>,
    pub store_transfers: Kernel<StoreTransfersArgs>,
}

/// The compilation units: the kernels that only move bytes, and then the reductions of each type.
fn units() -> Vec<Option<DataType>> {
    [None].into_iter().chain(DataType::ALL.iter().copied().map(Some)).collect()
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
        let load = |images: Vec<_>| Self::load(gpu, &images);
        let set = Box::leak(Box::new(cache::load_first(
            &gpu.props,
            path.unwrap_or(Path::Staged),
            &units,
            load,
        )?));
        loaded.push((gpu, path, set));
        Ok(set)
    }

    fn load(gpu: &'static Gpu, images: &[Vec<u8>]) -> Result<Self> {
        let modules = images.iter().map(|image| gpu.load(image)).collect::<Result<Vec<_>>>()?;
        let collectives = modules.iter().map(|module| {
            let kernel = |name| module.kernel(name);
            Ok([
                kernel(c"collective_ll")?,
                kernel(c"collective_ll128")?,
                kernel(c"collective_simple")?,
            ])
        });
        Ok(Self {
            collectives: collectives.collect::<Result<_>>()?,
            send_recv: modules[0].kernel(c"send_recv")?,
            arm_collective_wait: modules[0].kernel(c"arm_collective_wait")?,
            arm_send_recv_wait: modules[0].kernel(c"arm_send_recv_wait")?,
            proxy_copy: modules[0].kernel(c"proxy_copy")?,
            stage: modules[0].kernel(c"stage")?,
            store_transfers: modules[0].kernel(c"store_transfers")?,
        })
    }

    /// `reduced` is the type of a reduction. Other collectives only move bytes.
    pub fn collective(
        &self,
        protocol: Protocol,
        reduced: Option<DataType>,
    ) -> &Kernel<CollectiveArgs> {
        &self.collectives[reduced.map_or(0, |datatype| datatype as usize + 1)][protocol as usize]
    }
}
