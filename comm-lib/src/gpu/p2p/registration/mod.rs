//! Which of a rank's buffers its peers can address, and by which addresses.
//!
//! The driver shares whole allocations. One is exported while a registration or a graph uses it.
//! Its id is checked at each use, because a later allocation can have a freed one's address. A buffer
//! that cannot be shared is no error: its calls take the pipelined path.

mod mapper;
mod table;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use crate::gpu::device::Gpu;
use crate::gpu::driver::ShareableAllocation;
use crate::gpu::order::{GraphLifetime, Order};
use crate::gpu::{Init, deferred_free};
use crate::health::CommState;
use crate::log::{Subsystem, info};
use crate::os::fork::PerProcess;
use crate::tuning::gpu::MAX_P2P_RANKS;
use crate::{Error, ErrorKind, Result, os};
pub(super) use mapper::Mapper;
use table::{MAX_OFFERS, Offer, Table};

/// The waits for the peers are bounded, because a peer's driver may be waiting for this rank. What
/// is left is done in the background.
const MAP_WAIT: Duration = Duration::from_secs(1);
const UNMAP_WAIT: Duration = Duration::from_millis(200);

static REGISTRIES: PerProcess<Vec<Weak<Registry>>> = PerProcess::new();

/// A buffer's address in each rank that can reach it.
pub(super) type Addresses = [Option<u64>; MAX_P2P_RANKS];

pub(in crate::gpu) struct Registry {
    gpu: &'static Gpu,
    comm: Arc<CommState>,
    order: Arc<Mutex<Order>>,
    table: Arc<Table>,
    /// The peers that have to map an allocation. The others use this rank's addresses.
    other_processes: Vec<usize>,
    shares_unregistered: bool,
    registers_graphs: bool,
    exports: Mutex<Exports>,
}

#[derive(Default)]
struct Exports {
    /// By address.
    live: BTreeMap<u64, Export>,
    /// Offers to withdraw once the rank's queued calls, which may use them, have ended.
    retired: Vec<usize>,
}

struct Export {
    allocation: ShareableAllocation,
    /// `None` if there is no other process, or if the allocation could not be offered.
    offer: Option<usize>,
    registered: Vec<Range<u64>>,
    graphs: Vec<GraphLifetime>,
}

/// Ends the registration when it is dropped.
pub(crate) struct Registration {
    registry: Weak<Registry>,
    allocation: ShareableAllocation,
    buffer: Range<u64>,
}

fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl Exports {
    fn of(&mut self, allocation: &ShareableAllocation) -> Option<&mut Export> {
        self.live.get_mut(&allocation.range.start).filter(|export| export.allocation == *allocation)
    }

    /// The allocation in which `buffer` was registered, which may have been freed since.
    fn registered_in(&self, buffer: &Range<u64>) -> Option<ShareableAllocation> {
        let (_, export) = self.live.range(..=buffer.start).next_back()?;
        export
            .registered
            .iter()
            .any(|range| covers(range, buffer))
            .then(|| export.allocation.clone())
    }

    /// Also retires the exports that nothing uses.
    fn retire(&mut self, is_freed: impl Fn(&ShareableAllocation) -> bool) {
        self.live.retain(|_, export| {
            export.graphs.retain(|graph| graph.strong_count() > 0);
            let is_used = !export.registered.is_empty() || !export.graphs.is_empty();
            let stays = is_used && !is_freed(&export.allocation);
            self.retired.extend(export.offer.filter(|_| !stays));
            stays
        });
    }
}

impl Registry {
    pub(super) fn new(&Init { gpu, comm, config, order, .. }: &Init) -> Result<Arc<Self>> {
        let other_processes =
            Vec::from_iter(comm.peers().filter(|peer| !comm.shares_process_with(*peer)));
        let registry = Arc::new(Self {
            gpu,
            comm: comm.clone(),
            order: order.clone(),
            table: Arc::new(Table::map(comm)?),
            shares_unregistered: config.direct && other_processes.is_empty(),
            other_processes,
            registers_graphs: config.graph_registration,
            exports: Mutex::default(),
        });
        let mut registries = REGISTRIES.lock();
        registries.retain(|registry| registry.strong_count() > 0);
        registries.push(Arc::downgrade(&registry));
        Ok(registry)
    }

    /// Returns `None` if the buffer cannot be shared.
    pub fn register(self: &Arc<Self>, buffer: Range<u64>) -> Option<Registration> {
        let allocation = self.allocation_to_share(&buffer)?;
        self.export(&allocation, |export| export.registered.push(buffer.clone()));
        info!(Subsystem::Reg, "rank {} registered {buffer:#x?}", self.comm.rank);
        Some(Registration { registry: Arc::downgrade(self), allocation, buffer })
    }

    /// Where the ranks find a call's buffer. If the call is captured, that holds as long as `graph`.
    pub(super) fn locate(
        &self,
        buffer: Range<u64>,
        graph: Option<&GraphLifetime>,
    ) -> Option<Addresses> {
        if self.shares_unregistered {
            return self.allocation_of(&buffer).map(|_| [Some(buffer.start); _]);
        }
        let allocation = if graph.is_some() && self.registers_graphs {
            self.allocation_to_share(&buffer)?
        } else {
            let registered = self.exports().registered_in(&buffer);
            registered.filter(|allocation| self.is_live(allocation))?
        };
        if let Some(graph) = graph {
            self.export(&allocation, |export| {
                if !export.graphs.iter().any(|known| known.ptr_eq(graph)) {
                    export.graphs.push(graph.clone());
                }
            });
        }
        let (mut exports, mut addresses) = (self.exports(), [Some(buffer.start); _]);
        let offer = exports.of(&allocation)?.offer.map(|index| self.offer(index));
        for &peer in &self.other_processes {
            let mapped = offer.and_then(|offer| offer.address_in(peer));
            addresses[peer] = mapped.map(|start| start + (buffer.start - allocation.range.start));
        }
        Some(addresses)
    }

    fn exports(&self) -> MutexGuard<'_, Exports> {
        os::lock(&self.exports)
    }

    fn offer(&self, index: usize) -> &Offer {
        &self.table.offers(self.comm.rank)[index]
    }

    fn allocation_of(&self, buffer: &Range<u64>) -> Option<ShareableAllocation> {
        self.gpu.shareable_allocation_at(buffer.start).filter(|found| covers(&found.range, buffer))
    }

    fn allocation_to_share(&self, buffer: &Range<u64>) -> Option<ShareableAllocation> {
        let allocation = self.allocation_of(buffer);
        if allocation.is_none() {
            const WHY: &str = "it is not within one allocation of cudaMalloc or ncclMemAlloc on that rank's GPU; expandable segments and cudaMallocAsync cannot be shared";
            info!(Subsystem::Reg, "rank {} cannot share {buffer:#x?}: {WHY}", self.comm.rank);
        }
        allocation
    }

    fn is_live(&self, allocation: &ShareableAllocation) -> bool {
        self.allocation_of(&allocation.range).as_ref() == Some(allocation)
    }

    /// Adds a user to the export of `allocation`. If that is new, waits for the peers to map it.
    fn export(&self, allocation: &ShareableAllocation, add_user: impl FnOnce(&mut Export)) {
        let (mut exports, range) = (self.exports(), &allocation.range);
        if let Some(export) = exports.of(allocation) {
            return add_user(export);
        }
        exports.retire(|old| old.range.start < range.end && range.start < old.range.end);
        self.withdraw_retired(&mut exports);
        info!(Subsystem::Reg, "rank {} shares the allocation {range:#x?}", self.comm.rank);
        let offer = self.open_offer(range.start).unwrap_or_else(|why| {
            info!(Subsystem::Reg, "rank {} cannot share {:#x}: {why}", self.comm.rank, range.start);
            None
        });
        let export = Export {
            allocation: allocation.clone(),
            offer,
            registered: Vec::new(),
            graphs: Vec::new(),
        };
        add_user(exports.live.entry(range.start).or_insert(export));
        drop(exports);
        if let Some(offer) = offer.map(|index| self.offer(index)) {
            self.wait_for_peers(MAP_WAIT, |peer| offer.is_answered_by(peer));
        }
    }

    fn open_offer(&self, allocation: u64) -> Result<Option<usize>> {
        if self.other_processes.is_empty() {
            return Ok(None);
        }
        let handle = self.gpu.export(allocation)?;
        let index = self.table.find_free(self.comm.rank).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                format!("{MAX_OFFERS} allocations are shared already"),
            )
        })?;
        self.offer(index).open(handle, &self.other_processes);
        self.wake_mappers();
        Ok(Some(index))
    }

    /// Whether no peer can still be given, or find, an address from one of this rank's calls so far.
    /// A call holds the lock from `locate` on. A kernel that a GPU fault has ended revokes nothing.
    fn have_calls_ended(&self) -> bool {
        self.order.try_lock().is_ok_and(|order| order.latest_work.is_complete().unwrap_or(false))
    }

    /// Returns the offers that it has withdrawn.
    fn withdraw_retired(&self, exports: &mut Exports) -> Vec<usize> {
        if exports.retired.is_empty() || !self.have_calls_ended() {
            return Vec::new();
        }
        exports.retired.iter().for_each(|index| self.offer(*index).withdraw());
        self.wake_mappers();
        std::mem::take(&mut exports.retired)
    }

    /// Applies `change`, which may retire exports, and waits for the peers to unmap those. It does not
    /// wait again for a peer that has yet to unmap an earlier one.
    fn release(&self, change: impl FnOnce(&mut Exports)) {
        if self.comm.is_inherited_by_fork() {
            return;
        }
        let mut exports = self.exports();
        let offers = self.table.offers(self.comm.rank);
        let is_behind = |peer: &usize| {
            offers.iter().any(|offer| !offer.is_open() && !offer.is_released_by(*peer))
        };
        let behind = Vec::from_iter(self.other_processes.iter().copied().filter(is_behind));
        change(&mut exports);
        let withdrawn = self.withdraw_retired(&mut exports);
        drop(exports);
        self.wait_for_peers(UNMAP_WAIT, |peer| {
            // The peer may be waiting for this rank in the same way.
            deferred_free::unmap_in_call();
            behind.contains(&peer)
                || withdrawn.iter().all(|index| offers[*index].is_released_by(peer))
        });
    }

    /// Withdraws what has been freed or is no longer used. Returns whether any export is left.
    fn sweep(&self) -> bool {
        let mut exports = self.exports();
        exports.retire(|allocation| !self.is_live(allocation));
        self.withdraw_retired(&mut exports);
        !exports.live.is_empty() || !exports.retired.is_empty()
    }

    fn wake_mappers(&self) {
        self.other_processes
            .iter()
            .chain([&self.comm.rank])
            .for_each(|rank| self.table.wake(*rank));
    }

    fn wait_for_peers(&self, longest: Duration, is_done: impl Fn(usize) -> bool) {
        let timer = self.comm.start_timer();
        let is_awaited = |peer: &usize| !is_done(*peer) && !self.comm.has_ended(*peer);
        while self.other_processes.iter().any(is_awaited) && timer.elapsed() < longest {
            timer.back_off();
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        if self.have_calls_ended() {
            self.table.offers(self.comm.rank).iter().for_each(Offer::withdraw);
            self.wake_mappers();
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Some(registry) = self.registry.upgrade() else { return };
        info!(Subsystem::Reg, "rank {} deregisters {:#x?}", registry.comm.rank, self.buffer);
        registry.release(|exports| {
            if let Some(Export { registered, .. }) = exports.of(&self.allocation)
                && let Some(index) = registered.iter().position(|range| *range == self.buffer)
            {
                registered.swap_remove(index);
            }
            exports.retire(|_| false);
        });
    }
}

/// Has the peers of every communicator unmap the allocation at `address`, which is about to be freed.
pub(crate) fn stop_sharing(address: u64) {
    let registries = Vec::from_iter(REGISTRIES.lock().iter().filter_map(Weak::upgrade));
    for registry in registries {
        registry.release(|exports| exports.retire(|allocation| allocation.range.start == address));
    }
}
