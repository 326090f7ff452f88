//! Frees an ended communicator's memory once that is safe. Each start and each end tries again.
//!
//! - Its graphs must have been destroyed. Until then it goes on working.
//! - No communicator of this process may have work queued. Freeing waits for all kernels of the GPU,
//!   and one of those may be waiting for the freeing thread.
//! - Peers in other processes must have closed their mappings of its arena.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::Engine;
use super::device::Memory;
use super::order::Order;
use crate::fork::PerProcess;
use crate::team::Team;
use crate::thread::Background;

/// Ranks usually end together, so it is worth waiting this long for the peers' mappings.
const TIME_FOR_PEERS: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Retirement {
    /// Of every engine.
    orders: Vec<Weak<Mutex<Order>>>,
    /// Each with its team's monitor.
    with_graphs: Vec<(Engine, Option<Background>)>,
    retired: Vec<Resources>,
}

static RETIREMENT: PerProcess<Retirement> = PerProcess::new();

struct Resources {
    team: Arc<Team>,
    imports: Vec<Memory>,
    /// Whether other processes may map some of `own`.
    is_exported: bool,
    own: Vec<Arc<dyn Send + Sync>>,
}

impl Resources {
    fn is_mapped_by_a_peer(&self) -> bool {
        let team = &self.team;
        let has_closed = |peer| {
            team.shares_process_with(peer)
                || team.has_unmapped(peer).load(Ordering::Acquire)
                || team.process_has_ended(peer)
        };
        self.is_exported && !team.peers().all(has_closed)
    }
}

/// One communicator's memory. It must be dropped after the other references to it.
pub(super) struct Holdings(Resources);

impl Holdings {
    pub fn new(team: &Arc<Team>, order: &Arc<Mutex<Order>>) -> Self {
        free_what_is_safe();
        RETIREMENT.lock().orders.push(Arc::downgrade(order));
        Self(Resources {
            team: team.clone(),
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

    pub fn keep_import(&mut self, memory: Memory) {
        self.0.imports.push(memory);
    }

    pub fn note_export(&mut self) {
        self.0.is_exported = true;
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        let (imports, own) = (std::mem::take(&mut self.0.imports), std::mem::take(&mut self.0.own));
        let resources =
            Resources { team: self.0.team.clone(), imports, is_exported: self.0.is_exported, own };
        RETIREMENT.lock().retired.push(resources);
    }
}

pub(super) fn keep_for_graphs(engine: Engine, monitor: Option<Background>) {
    RETIREMENT.lock().with_graphs.push((engine, monitor));
}

/// After the end of `team`'s engine.
pub(super) fn free_after(team: &Arc<Team>) {
    let timer = team.start_timer();
    let is_left = || RETIREMENT.lock().retired.iter().any(|it| Arc::ptr_eq(&it.team, team));
    while free_what_is_safe() && is_left() && timer.elapsed() < TIME_FOR_PEERS {
        timer.nap();
    }
}

/// Returns whether all communicators were idle.
fn free_what_is_safe() -> bool {
    let has_ended = |(engine, _): &mut (Engine, _)| !engine.order().has_graphs();
    let ended = Vec::from_iter(RETIREMENT.lock().with_graphs.extract_if(.., has_ended));
    drop(ended);

    let mut retirement = RETIREMENT.lock();
    retirement.orders.retain(|order| order.strong_count() > 0);
    if retirement.retired.is_empty() {
        return true;
    }
    let orders = Vec::from_iter(retirement.orders.iter().filter_map(Weak::upgrade));
    // While these are held, no thread launches a kernel that waits.
    let idle = orders.iter().map(|order| order.try_lock().ok().filter(|order| order.is_idle()));
    let Some(_launches_held) = idle.collect::<Option<Vec<_>>>() else { return false };
    for resources in &mut retirement.retired {
        resources.imports.clear();
        resources.team.has_unmapped(resources.team.rank).store(true, Ordering::Release);
    }
    retirement.retired.retain(Resources::is_mapped_by_a_peer);
    true
}
