//! Each rank's own GPU memory, and how its peers come to address it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::gpu::device::{Gpu, Memory};
use crate::gpu::driver::Ticket;
use crate::gpu::retirement::Holdings;
use crate::log::{Subsystem, info};
use crate::team::{Team, Wait};
use crate::{Result, host};

/// Ranks of one process share each other's arenas, so none is freed under a peer's kernel.
static ARENAS: Mutex<Vec<(u64, Weak<Memory>)>> = Mutex::new(Vec::new());

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Offer {
    serial: u64,
    ticket: Ticket,
}

fn register(arena: &Arc<Memory>) -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
    let mut arenas = ARENAS.lock().unwrap_or_else(PoisonError::into_inner);
    arenas.retain(|(_, arena)| arena.strong_count() > 0);
    arenas.push((serial, Arc::downgrade(arena)));
    serial
}

fn find(serial: u64) -> Option<Arc<Memory>> {
    let arenas = ARENAS.lock().unwrap_or_else(PoisonError::into_inner);
    arenas.iter().find(|arena| arena.0 == serial)?.1.upgrade()
}

/// The address of every rank's new arena, unless some rank cannot reach another's.
pub(super) fn share(
    gpu: &'static Gpu,
    team: &Team,
    host: &host::Engine,
    bytes: usize,
    holdings: &mut Holdings,
) -> Result<Option<Vec<u64>>> {
    let own = holdings.keep::<Memory>(Memory::zeroed(gpu, bytes)?);
    let one_process = team.peers().all(|peer| team.shares_process_with(peer));
    let ticket = if one_process { Ok([0; _]) } else { own.export() };
    let offers =
        host.exchange(&Offer { serial: register(&own), ticket: ticket.clone().unwrap_or([0; _]) })?;
    let map = |(rank, offer): (usize, &Offer)| {
        let arena = match team.shares_process_with(rank) {
            true => find(offer.serial).ok_or_else(|| team.gone_error(rank, &Wait::INIT))?,
            false => Arc::new(Memory::import(gpu, offer.ticket)?),
        };
        gpu.allow_access_to(arena.gpu)?;
        Ok(holdings.keep::<Memory>(arena).address)
    };
    let addresses =
        ticket.and_then(|_| offers.iter().enumerate().map(map).collect::<Result<Vec<_>>>());
    if let Err(error) = &addresses {
        info!(Subsystem::Init, "rank {} cannot address every peer's GPU: {error}", team.rank);
    }
    let successes = host.exchange(&u8::from(addresses.is_ok()))?;
    Ok(addresses.ok().filter(|_| !successes.contains(&0)))
}
