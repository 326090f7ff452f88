//! The thread that maps the allocations that other processes offer, and unmaps those that they
//! withdraw. A rank registers alone, so it cannot count on its peers to call the library then.
//!
//! A dead peer's allocations stay mapped until the communicator is destroyed, because the addresses
//! of its last call may still be waiting for this rank's kernel.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Registry;
use super::table::Request;
use crate::gpu::deferred_free::{self, DeferredFree};
use crate::gpu::device::Memory;
use crate::log::{Subsystem, info};
use crate::os::thread::BackgroundThread;
use crate::{Result, os};

/// How soon it tries again to unmap, when kernels were running.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How often it looks for this rank's allocations that have been freed, or that no graph needs.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// By peer and offer. `None` while its unmap is queued.
type Imports = Mutex<HashMap<(usize, usize), Option<Memory>>>;

pub(in crate::gpu::p2p) struct Mapper {
    registry: Arc<Registry>,
    thread: BackgroundThread,
}

impl Mapper {
    /// Returns `None` if all ranks are in this process.
    pub fn start(registry: &Arc<Registry>, deferred: &mut DeferredFree) -> Result<Option<Self>> {
        if registry.other_processes.is_empty() {
            return Ok(None);
        }
        let (imports, shared) = (Arc::<Imports>::default(), registry.clone());
        deferred.keep_import(imports.clone());
        let (mut wakes, mut pause) = (0, None);
        let thread = BackgroundThread::start(c"comm-mapper", move || {
            wakes = shared.table.sleep(shared.comm.rank, wakes, pause);
            serve_peers(&shared, &imports);
            let has_exports = shared.sweep();
            pause = match deferred_free::unmap_in_background() {
                true => Some(RETRY_INTERVAL),
                false => has_exports.then_some(SWEEP_INTERVAL),
            };
            Duration::ZERO
        })?;
        Ok(Some(Self { registry: registry.clone(), thread }))
    }
}

impl Drop for Mapper {
    fn drop(&mut self) {
        self.thread.request_stop();
        self.registry.table.wake(self.registry.comm.rank);
    }
}

fn serve_peers(registry: &Registry, imports: &Arc<Imports>) {
    let Registry { gpu, comm, table, other_processes, .. } = registry;
    let (rank, mut withdrawn, mut mapped) = (comm.rank, Vec::new(), os::lock(imports));
    for &peer in other_processes {
        for (index, offer) in table.offers(peer).iter().enumerate() {
            let key = (peer, index);
            match (offer.request_to(rank), mapped.get_mut(&key)) {
                (None, _) => {}
                (Some(Request::Map(handle)), _) => {
                    let memory = Memory::import(gpu, handle);
                    match &memory {
                        Ok(Memory { address, .. }) => {
                            info!(
                                Subsystem::Reg,
                                "rank {rank} mapped an allocation of rank {peer} at {address:#x}"
                            )
                        }
                        Err(why) => info!(
                            Subsystem::Reg,
                            "rank {rank} cannot map an allocation of rank {peer}: {why}"
                        ),
                    }
                    offer.answer(rank, memory.as_ref().ok().map(|memory| memory.address));
                    mapped.extend(memory.map(|memory| (key, Some(memory))));
                }
                (Some(Request::Unmap), Some(memory)) => {
                    withdrawn.extend(memory.take().map(|memory| (key, memory)))
                }
                (Some(Request::Unmap), None) => offer.release(rank),
            }
        }
    }
    drop(mapped);
    for (key @ (peer, index), memory) in withdrawn {
        let (table, imports) = (table.clone(), imports.clone());
        deferred_free::queue_unmap(move || {
            info!(
                Subsystem::Reg,
                "rank {rank} unmaps the allocation of rank {peer} at {:#x}", memory.address
            );
            drop(memory);
            let mut mapped = os::lock(&imports);
            mapped.remove(&key);
            table.offers(peer)[index].release(rank);
        });
    }
}
