//! Each rank's own GPU memory, and how its peers come to address it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::driver::{Context, Memory, Pinned, Ticket};
use super::layout::Status;
use crate::team::Team;
use crate::{Result, host};

/// Ranks of one process share each other's arenas, so the last to leave frees them all. Nothing
/// is freed under a peer's kernel, and leaving does not wait for one.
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

/// Maps every rank's arena, in rank order.
pub(super) fn map_all(team: &Team, host: &host::Engine, own: &Arena) -> Result<Vec<Mapping>> {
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
