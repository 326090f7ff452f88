//! The proxy's pinned host memory, and the parts of its arenas.

use std::sync::Arc;

use crate::Result;
use crate::gpu::Init;
use crate::gpu::device::Pinned;
use crate::gpu::layout::ProxyMailbox;
use crate::host::device::Buffer;
use crate::os::memory::SharedBytes;
use crate::transport::MemoryRegistration;
use crate::tuning::gpu::MAX_P2P_RANKS;
use crate::tuning::two_level::GPU;

/// An arena has two outboxes for each lane, a ring for each sender of the group, and a word for each
/// member with which access is tested.
const RINGS_OFFSET: usize = GPU.lanes * 2 * GPU.step_bytes;
const RINGS_BYTES: usize = 16 << 20;
pub(super) const PROBE_OFFSET: usize = RINGS_OFFSET + RINGS_BYTES;
pub(super) const ARENA_BYTES: usize = PROBE_OFFSET + MAX_P2P_RANKS * size_of::<u64>();

/// The scratch memory comes first, so that it is aligned to a page.
#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct PinnedMemory {
    pub scratch: SharedBytes<{ GPU.scratch_bytes() }>,
    pub mailbox: ProxyMailbox,
}

pub(super) struct ProxyMemory {
    _registration: MemoryRegistration,
    pub pinned: Arc<Pinned<PinnedMemory>>,
    /// By member of this rank's group. There are none if every rank is alone.
    arenas: Vec<u64>,
}

impl ProxyMemory {
    pub fn new(init: &mut Init, arenas: Vec<u64>) -> Result<Self> {
        let pinned = init.deferred.keep::<Pinned<PinnedMemory>>(Pinned::zeroed(init.gpu)?);
        let _registration = init.host.transports.network.register(&pinned.mapping)?;
        Ok(Self { _registration, pinned, arenas })
    }

    fn in_arena(&self, member: usize, offset: usize, len: usize) -> Buffer<'_> {
        Buffer::Gpu { address: self.arenas[member] + offset as u64, len }
    }

    pub fn outbox(&self, member: usize, lane: usize, step: u64) -> Buffer<'_> {
        self.in_arena(member, (lane * 2 + step as usize % 2) * GPU.step_bytes, GPU.step_bytes)
    }

    pub fn ring(&self, sender: usize, receiver: usize) -> Buffer<'_> {
        let bytes = RINGS_BYTES / self.arenas.len().next_power_of_two();
        self.in_arena(receiver, RINGS_OFFSET + sender * bytes, bytes)
    }

    /// The kernel's address of `buffer`.
    pub fn address_of(&self, buffer: Buffer) -> u64 {
        if let Buffer::Gpu { address, .. } = buffer {
            return address;
        }
        let (scratch, start) = (self.pinned.scratch.view(), buffer.input().as_ptr());
        let offset = start.addr().wrapping_sub(scratch.as_ptr().addr());
        assert!(offset <= scratch.len() && buffer.len() <= scratch.len() - offset);
        self.pinned.address_of(start)
    }
}
