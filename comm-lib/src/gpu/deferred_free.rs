//! Frees a destroyed communicator's GPU memory once that is safe. Every init and destroy tries
//! again. It is safe when:
//!
//! - the communicator's graphs have been destroyed. Until then it keeps working.
//! - no communicator of this process has work queued. Freeing waits for all kernels of the GPU, and
//!   one of those may be waiting for the freeing thread.
//! - peers in other processes have closed their mappings of its arena.
//!
//! Unmapping a peer's registered memory is queued here too, since it waits in the same way. Both also
//! block the other threads' launches while they wait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::Engine;
use super::order::Order;
use crate::health::CommState;
use crate::os::fork::PerProcess;
use crate::os::monitor::Watch;

/// Ranks usually end together, so it is worth waiting this long for the peers' mappings.
const PEER_UNMAP_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Pending {
    /// The launch order of every live engine.
    orders: Vec<Weak<Mutex<Order>>>,
    /// Destroyed engines that graphs still use, each with its status file.
    with_graphs: Vec<(Engine, Option<Watch>)>,
    retired: Vec<Resources>,
    unmaps: Vec<Box<dyn FnOnce() + Send>>,
}

static PENDING: PerProcess<Pending> = PerProcess::new();
/// Spares each call the lock.
static HAS_UNMAPS: AtomicBool = AtomicBool::new(false);

struct Resources {
    comm: Arc<CommState>,
    imports: Vec<Box<dyn Send + Sync>>,
    /// Whether other processes may map some of `own`.
    is_exported: bool,
    own: Vec<Arc<dyn Send + Sync>>,
}

impl Resources {
    fn is_mapped_by_a_peer(&self) -> bool {
        let comm = &self.comm;
        let has_closed = |peer| {
            comm.shares_process_with(peer)
                || comm.has_unmapped(peer).load(Ordering::Acquire)
                || comm.process_has_ended(peer)
        };
        self.is_exported && !comm.rank_table.locals().all(has_closed)
    }
}

/// Keeps one communicator's memory, and queues it for freeing when dropped. It must be dropped
/// after the other references to that memory.
pub(super) struct DeferredFree(Resources);

impl DeferredFree {
    pub fn new(comm: &Arc<CommState>, order: &Arc<Mutex<Order>>) -> Self {
        free_what_is_safe();
        PENDING.lock().orders.push(Arc::downgrade(order));
        Self(Resources {
            comm: comm.clone(),
            imports: Vec::new(),
            is_exported: false,
            own: Vec::new(),
        })
    }

    pub fn keep<T: Send + Sync + 'static>(&mut self, resource: impl Into<Arc<T>>) -> Arc<T> {
        let resource = resource.into();
        self.0.own.push(resource.clone());
        resource
    }

    pub fn keep_import(&mut self, memory: impl Send + Sync + 'static) {
        self.0.imports.push(Box::new(memory));
    }

    pub fn note_export(&mut self) {
        self.0.is_exported = true;
    }
}

impl Drop for DeferredFree {
    fn drop(&mut self) {
        let (imports, own) = (std::mem::take(&mut self.0.imports), std::mem::take(&mut self.0.own));
        let resources =
            Resources { comm: self.0.comm.clone(), imports, is_exported: self.0.is_exported, own };
        PENDING.lock().retired.push(resources);
    }
}

pub(super) fn keep_for_graphs(engine: Engine, status_file: Option<Watch>) {
    PENDING.lock().with_graphs.push((engine, status_file));
}

/// Tries for a short time to free the memory of `comm`, whose engine has ended.
pub(super) fn free_after(comm: &Arc<CommState>) {
    let timer = comm.start_timer();
    let is_left = || PENDING.lock().retired.iter().any(|it| Arc::ptr_eq(&it.comm, comm));
    while free_what_is_safe() && is_left() && timer.elapsed() < PEER_UNMAP_WAIT {
        timer.back_off();
    }
}

/// Returns whether all communicators were idle.
fn free_what_is_safe() -> bool {
    let has_ended = |(engine, _): &mut (Engine, _)| !engine.order().has_graphs();
    let ended = Vec::from_iter(PENDING.lock().with_graphs.extract_if(.., has_ended));
    drop(ended);

    let mut pending = PENDING.lock();
    pending.orders.retain(|order| order.strong_count() > 0);
    if pending.retired.is_empty() && pending.unmaps.is_empty() {
        return true;
    }
    pending.while_idle(|pending, _| {
        pending.unmap();
        for resources in &mut pending.retired {
            resources.imports.clear();
            resources.comm.has_unmapped(resources.comm.rank).store(true, Ordering::Release);
        }
        pending.retired.retain(Resources::is_mapped_by_a_peer);
    })
}

pub(super) fn queue_unmap(unmap: impl FnOnce() + Send + 'static) {
    let mut pending = PENDING.lock();
    pending.unmaps.push(Box::new(unmap));
    HAS_UNMAPS.store(true, Ordering::Relaxed);
}

/// Tries the queued unmaps on a thread of the program, which launches no graph meanwhile.
#[inline]
pub(super) fn unmap_in_call() {
    if HAS_UNMAPS.load(Ordering::Relaxed) {
        PENDING.lock().while_idle(|pending, _| pending.unmap());
    }
}

/// Tries the queued unmaps on a thread of the library, and returns whether any is left.
///
/// A graph can be launched at any moment. Its kernel may wait for a later launch on another
/// communicator, which the unmap would block while it waits for that kernel.
pub(super) fn unmap_in_background() -> bool {
    if HAS_UNMAPS.load(Ordering::Relaxed) {
        PENDING.lock().while_idle(|pending, orders| {
            if orders.len() == 1 || !orders.iter().any(|order| order.has_graphs()) {
                pending.unmap();
            }
        });
    }
    HAS_UNMAPS.load(Ordering::Relaxed)
}

impl Pending {
    fn unmap(&mut self) {
        self.unmaps.drain(..).for_each(|unmap| unmap());
        HAS_UNMAPS.store(false, Ordering::Relaxed);
    }

    /// Runs `free` if no communicator of this process has work queued, and returns whether it did.
    fn while_idle(&mut self, free: impl FnOnce(&mut Self, &[MutexGuard<Order>])) -> bool {
        let orders = Vec::from_iter(self.orders.iter().filter_map(Weak::upgrade));
        // While these locks are held, no thread can make an eager call.
        let idle = orders.iter().map(|order| order.try_lock().ok().filter(|order| order.is_idle()));
        idle.collect::<Option<Vec<_>>>().map(|locked| free(self, &locked)).is_some()
    }
}
