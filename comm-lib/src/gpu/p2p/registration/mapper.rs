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
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// How often it looks for this rank's allocations that have been freed, or that no graph needs.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// By peer and offer.
type Imports = Mutex<HashMap<(usize, usize), Memory>>;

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
            let (has_exports, is_done) = (shared.sweep(), serve_peers(&shared, &imports));
            pause =
                if is_done { has_exports.then_some(SWEEP_INTERVAL) } else { Some(RETRY_INTERVAL) };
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

/// Returns whether no request is left.
fn serve_peers(
    Registry { gpu, comm, table, other_processes, .. }: &Registry,
    imports: &Imports,
) -> bool {
    let (rank, mut imports) = (comm.rank, os::lock(imports));
    let requests = other_processes.iter().flat_map(|&peer| {
        let offers = table.offers(peer).iter().enumerate();
        offers
            .filter_map(move |(index, offer)| Some(((peer, index), offer, offer.request_to(rank)?)))
    });
    let (unmaps, maps): (Vec<_>, Vec<_>) =
        requests.partition(|(.., request)| matches!(request, Request::Unmap));
    let is_done = unmaps.is_empty()
        || deferred_free::while_idle(|| {
            for (key, offer, _) in unmaps {
                imports.remove(&key);
                offer.release(rank);
            }
        });
    for (key @ (peer, _), offer, request) in maps {
        let Request::Map(handle) = request else { continue };
        let mapped = Memory::import(gpu, handle);
        match &mapped {
            Ok(_) => info!(Subsystem::Reg, "rank {rank} mapped an allocation of rank {peer}"),
            Err(why) => {
                info!(Subsystem::Reg, "rank {rank} cannot map an allocation of rank {peer}: {why}")
            }
        }
        offer.answer(rank, mapped.as_ref().ok().map(|memory| memory.address));
        imports.extend(mapped.map(|memory| (key, memory)));
    }
    is_done
}
