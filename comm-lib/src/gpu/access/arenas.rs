//! Allocates each rank's arena, and maps it into its peers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::Result;
use crate::gpu::Init;
use crate::gpu::device::Memory;
use crate::gpu::driver::IpcHandle;
use crate::health::Wait;
use crate::os::fork::PerProcess;

/// Ranks of one process hold references to each other's arenas, so none is freed while a peer's
/// kernel uses it.
static ARENAS: PerProcess<HashMap<u64, Weak<Memory>>> = PerProcess::new();

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct IpcExport {
    serial: u64,
    ipc_handle: IpcHandle,
}

fn register(arena: &Arc<Memory>) -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let (serial, mut arenas) = (SERIALS.fetch_add(1, Ordering::Relaxed), ARENAS.lock());
    arenas.retain(|_, arena| arena.strong_count() > 0);
    arenas.insert(serial, Arc::downgrade(arena));
    serial
}

/// Returns the address of this rank's arena, and those of all `members`'. The inner error says why
/// this rank cannot map one.
pub(super) fn share(
    init: &mut Init,
    members: &[usize],
    bytes: usize,
) -> Result<(u64, Result<Vec<u64>>)> {
    let Init { gpu, comm, host, deferred, .. } = init;
    let own = deferred.keep::<Memory>(Memory::zeroed(gpu, bytes)?);
    let ipc_handle = match members.iter().all(|rank| comm.shares_process_with(*rank)) {
        true => Ok([0; _]),
        false => gpu.export(own.address).inspect(|_| deferred.note_export()),
    };
    let exports = host.exchange(&IpcExport {
        serial: register(&own),
        ipc_handle: ipc_handle.clone().unwrap_or([0; _]),
    })?;
    let map = |&rank: &usize| {
        let export = exports[rank];
        if !comm.shares_process_with(rank) {
            let arena = Memory::import(gpu, export.ipc_handle)?;
            let address = arena.address;
            deferred.keep_import(arena);
            return Ok(address);
        }
        let arena = ARENAS.lock().get(&export.serial).and_then(Weak::upgrade);
        let arena = deferred
            .keep::<Memory>(arena.ok_or_else(|| comm.fail_call_for_lost_peer(rank, &Wait::INIT))?);
        gpu.allow_access_to(arena.gpu).map(|()| arena.address)
    };
    Ok((own.address, ipc_handle.and_then(|_| members.iter().map(map).collect())))
}
