//! Finds or compiles the kernels, and loads them. All communicators of a GPU share them.

mod cache;
mod compiler;
mod source;

use super::device::{Gpu, Kernel};
use super::layout::{
    CollectiveArgs, CopyArgs, ProxyArgs, SendRecvArgs, SimpleArgs, StoreTransfersArgs,
};
use crate::os::fork::PerProcess;
use crate::tuning::gpu::Scope;
use crate::types::Protocol;
use crate::{Call, DataType, Result};
pub use cache::package_kernels;

/// The entry points of `kernels/kernels.cu`, each with the type of its argument there.
pub(super) struct KernelSet {
    /// By unit.
    collectives: Vec<CollectiveKernels>,
    pub send_recv: Kernel<SendRecvArgs>,
    pub await_peers: Kernel<CollectiveArgs>,
    pub arm_collective_wait: Kernel<CollectiveArgs>,
    pub arm_send_recv_wait: Kernel<SendRecvArgs>,
    pub copy_bytes: Kernel<CopyArgs>,
    pub store_transfers: Kernel<StoreTransfersArgs>,
}

pub(super) struct CollectiveKernels {
    ll: Kernel<CollectiveArgs>,
    ll128: Kernel<CollectiveArgs>,
    pub simple: Kernel<SimpleArgs>,
    /// With [`Scope::System`].
    proxy: Option<Kernel<ProxyArgs>>,
}

impl CollectiveKernels {
    /// `protocol` is LL or LL128.
    pub fn with_flags(&self, protocol: Protocol) -> &Kernel<CollectiveArgs> {
        if protocol == Protocol::Ll { &self.ll } else { &self.ll128 }
    }
}

/// The compilation units: the kernels that only move bytes, and then the reductions of each type.
fn units() -> Vec<Option<DataType>> {
    [None].into_iter().chain(DataType::ALL.iter().copied().map(Some)).collect()
}

impl KernelSet {
    pub fn shared(gpu: &'static Gpu, scope: Scope) -> Result<&'static Self> {
        static LOADED: PerProcess<Vec<(&Gpu, Scope, &KernelSet)>> = PerProcess::new();
        let mut loaded = LOADED.lock();
        if let Some((.., set)) =
            loaded.iter().find(|set| std::ptr::eq(set.0, gpu) && set.1 == scope)
        {
            return Ok(set);
        }
        let load = |images: Vec<_>| Self::load(gpu, scope, &images);
        let set = Box::leak(Box::new(cache::load_first(&gpu.props, scope, &units(), load)?));
        loaded.push((gpu, scope, set));
        Ok(set)
    }

    fn load(gpu: &'static Gpu, scope: Scope, images: &[Vec<u8>]) -> Result<Self> {
        let modules = images.iter().map(|image| gpu.load(image)).collect::<Result<Vec<_>>>()?;
        let collectives = modules.iter().map(|module| {
            Ok(CollectiveKernels {
                ll: module.kernel(c"collective_ll")?,
                ll128: module.kernel(c"collective_ll128")?,
                simple: module.kernel(c"collective_simple")?,
                proxy: (scope == Scope::System).then(|| module.kernel(c"proxy")).transpose()?,
            })
        });
        Ok(Self {
            collectives: collectives.collect::<Result<_>>()?,
            send_recv: modules[0].kernel(c"send_recv")?,
            await_peers: modules[0].kernel(c"await_peers")?,
            arm_collective_wait: modules[0].kernel(c"arm_collective_wait")?,
            arm_send_recv_wait: modules[0].kernel(c"arm_send_recv_wait")?,
            copy_bytes: modules[0].kernel(c"copy_bytes")?,
            store_transfers: modules[0].kernel(c"store_transfers")?,
        })
    }

    pub fn proxy(&self, call: &Call) -> &Kernel<ProxyArgs> {
        self.collectives(call).proxy.as_ref().expect("the proxy loads the kernels of its scope")
    }

    /// Collectives that do not reduce only move bytes, whatever their type.
    pub fn collectives(&self, call: &Call) -> &CollectiveKernels {
        &self.collectives[call.operation.reduction().map_or(0, |_| call.datatype as usize + 1)]
    }
}
