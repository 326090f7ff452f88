//! Each rank's own GPU memory, and how its peers come to address it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::driver::{Context, Memory, Pinned, Ticket};
use super::layout::Status;
use crate::team::Team;
use crate::{Result, host};

/// Ranks of one process share each other's arenas, so none is freed under a peer's kernel.
pub(super) struct Arena {
    pub memory: Memory,
    pub status: Pinned<Status>,
    serial: u64,
}

static ARENAS: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

impl Arena {
    pub fn new(context: &Arc<Context>, bytes: usize, zeroed: usize) -> Result<Arc<Self>> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let arena = Arc::new(Self {
            memory: Memory::new(context, bytes, zeroed)?,
            status: Pinned::new(context)?,
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
        });
        let mut arenas = ARENAS.lock().unwrap_or_else(PoisonError::into_inner);
        arenas.retain(|arena| arena.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        Ok(arena)
    }

    fn find(serial: u64) -> Option<Arc<Self>> {
        let arenas = ARENAS.lock().unwrap_or_else(PoisonError::into_inner).clone();
        arenas.iter().filter_map(Weak::upgrade).find(|arena| arena.serial == serial)
    }
}

/// A rank's arena as this rank sees it.
pub(super) enum Mapping {
    Local(Arc<Arena>),
    Imported(Memory),
}

impl Mapping {
    pub fn address(&self) -> u64 {
        match self {
            Self::Local(arena) => arena.memory.address,
            Self::Imported(memory) => memory.address,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Offer {
    serial: u64,
    ticket: Ticket,
}

/// Every rank's arena, in rank order.
///
/// Freeing waits for all kernels of the GPU, and one of another communicator may be waiting for
/// the freeing thread. So arenas are only retired, and freed when no communicator is left or the
/// next one starts.
pub(super) struct Mappings(Vec<Mapping>);

struct Retirement {
    in_use: usize,
    retired: Vec<Mapping>,
}

fn retirement() -> MutexGuard<'static, Retirement> {
    static RETIREMENT: Mutex<Retirement> =
        Mutex::new(Retirement { in_use: 0, retired: Vec::new() });
    RETIREMENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn free_retired() {
    let retired = std::mem::take(&mut retirement().retired);
    // After the lock is released, since this can block.
    drop(retired);
}

impl Mappings {
    pub fn new(team: &Team, host: &host::Engine, own: &Arena) -> Result<Self> {
        let mappings = map_all(team, host, own)?;
        retirement().in_use += 1;
        Ok(Self(mappings))
    }

    pub fn get(&self, rank: usize) -> Option<&Mapping> {
        self.0.get(rank)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        let mut state = retirement();
        state.retired.append(&mut self.0);
        state.in_use -= 1;
        if state.in_use == 0 {
            drop(state);
            free_retired();
        }
    }
}

fn map_all(team: &Team, host: &host::Engine, own: &Arena) -> Result<Vec<Mapping>> {
    let context = &own.memory.context;
    let one_process = team.peers().all(|peer| team.shares_process_with(peer));
    let ticket = if one_process { [0; _] } else { own.memory.export()? };
    let offers = host.exchange(&Offer { serial: own.serial, ticket })?;
    let map = |(rank, offer): (usize, &Offer)| {
        if !team.shares_process_with(rank) {
            return Memory::import(context, offer.ticket).map(Mapping::Imported);
        }
        let arena = Arena::find(offer.serial).ok_or_else(|| team.gone_error(rank, "joining"))?;
        context.allow_access_to(&arena.memory.context)?;
        Ok(Mapping::Local(arena))
    };
    offers.iter().enumerate().map(map).collect()
}
