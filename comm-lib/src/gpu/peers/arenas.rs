//! Each rank's own GPU memory, and how its peers come to address it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::fork::PerProcess;
use crate::gpu::device::{Gpu, Memory};
use crate::gpu::driver::Ticket;
use crate::gpu::retirement::Holdings;
use crate::team::{Team, Wait};
use crate::{Result, host};

/// Ranks of one process share each other's arenas, so none is freed under a peer's kernel.
static ARENAS: PerProcess<HashMap<u64, Weak<Memory>>> = PerProcess::new();

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Offer {
    serial: u64,
    ticket: Ticket,
}

fn register(arena: &Arc<Memory>) -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let (serial, mut arenas) = (SERIALS.fetch_add(1, Ordering::Relaxed), ARENAS.lock());
    arenas.retain(|_, arena| arena.strong_count() > 0);
    arenas.insert(serial, Arc::downgrade(arena));
    serial
}

/// The address of every rank's new arena. The inner error is why this rank cannot reach one.
pub(super) fn share(
    gpu: &'static Gpu,
    team: &Team,
    host: &host::Engine,
    bytes: usize,
    holdings: &mut Holdings,
) -> Result<Result<Vec<u64>>> {
    let own = holdings.keep::<Memory>(Memory::zeroed(gpu, bytes)?);
    let ticket = match team.peers().all(|peer| team.shares_process_with(peer)) {
        true => Ok([0; _]),
        false => own.export().inspect(|_| holdings.note_export()),
    };
    let offers =
        host.exchange(&Offer { serial: register(&own), ticket: ticket.clone().unwrap_or([0; _]) })?;
    let map = |(rank, offer): (usize, &Offer)| {
        if !team.shares_process_with(rank) {
            let arena = Memory::import(gpu, offer.ticket)?;
            let address = arena.address;
            holdings.keep_import(arena);
            return Ok(address);
        }
        let arena = ARENAS.lock().get(&offer.serial).and_then(Weak::upgrade);
        let arena = holdings.keep::<Memory>(arena.ok_or_else(|| team.lose(rank, &Wait::INIT))?);
        gpu.allow_access_to(arena.gpu).map(|()| arena.address)
    };
    Ok(ticket.and_then(|_| offers.iter().enumerate().map(map).collect()))
}
