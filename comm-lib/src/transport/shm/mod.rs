//! Shared memory between the ranks of a node.
//!
//! A domain's part of the segment has [`RankSlots`] for each local rank, and then a channel of each
//! kind for each ordered pair. The file is sparse, and a rank maps only the parts that it uses.

mod channel;
mod slot;

use super::{Connection, Link, Transport};
use crate::Result;
use crate::health::{CommState, Domain};
use crate::net::ConnectionKind;
use crate::os::memory::Mapping;
pub(crate) use channel::SLOTS as CHANNEL_SLOTS;
use channel::{Channel, ChannelEnd};
pub(crate) use slot::INLINE_BYTES;
use slot::{LINE_BYTES, Slot, WORD_BYTES};

/// The most that one rank publishes in one step of a collective on one node.
pub(crate) const STEP_BYTES: usize = 256 << 10;
/// The same in one lane of a two-level collective.
pub(crate) const LANE_STEP_BYTES: usize = 4 << 20;

/// Large buffers start near a page boundary. Copies between addresses that are nearly equal modulo
/// 4 KiB are slow on x86, so the slots start in the middle of a page.
const PAGE_SKEW: usize = 2048;

pub(crate) type StepSlot =
    Slot<STEP_BYTES, { STEP_BYTES / WORD_BYTES }, { STEP_BYTES.div_ceil(LINE_BYTES) }>;
pub(crate) type LaneSlot = Slot<LANE_STEP_BYTES, 0, 0>;

/// Steps alternate between the two slots of a pair.
#[repr(C)]
#[derive(bytemuck::Zeroable)]
struct RankSlots {
    steps: [StepSlot; 2],
    lanes: [[LaneSlot; 2]; ConnectionKind::LANES],
}

pub(super) struct SharedMemory;

impl Transport for SharedMemory {
    fn name(&self) -> &str {
        "shared memory"
    }

    fn listen(&self, link: Link) -> Box<dyn Connection> {
        let offset = channel_offset(&link, [link.peer, link.comm.rank]);
        Box::new(ChannelEnd::new(link.comm, offset))
    }

    fn connect(&self, link: Link) -> Box<dyn Connection> {
        let offset = channel_offset(&link, [link.comm.rank, link.peer]);
        Box::new(ChannelEnd::new(link.comm, offset))
    }
}

fn domain_bytes(ranks: usize) -> usize {
    ranks * (size_of::<RankSlots>() + ranks * ConnectionKind::FOR_DATA * size_of::<Channel>())
}

/// The size of all domains' buffers on a node with so many ranks.
pub(crate) fn segment_bytes(ranks: usize) -> usize {
    PAGE_SKEW + Domain::ALL.len() * domain_bytes(ranks)
}

fn slots_offset(comm: &CommState, domain: Domain, local_rank: usize) -> usize {
    let domain_offset = domain as usize * domain_bytes(comm.local_size());
    PAGE_SKEW + domain_offset + local_rank * size_of::<RankSlots>()
}

fn channel_offset(Link { comm, domain, kind, .. }: &Link, pair: [usize; 2]) -> usize {
    let ranks = comm.local_size();
    let [from, to] = pair.map(|rank| comm.local_rank(rank).expect("a rank of this node"));
    let index = (from * ranks + to) * ConnectionKind::FOR_DATA + kind.index();
    slots_offset(comm, *domain, ranks) + index * size_of::<Channel>()
}

/// The slots in which some consecutive local ranks publish their parts of steps.
pub(crate) struct StepSlots(Mapping);

impl StepSlots {
    pub fn map(comm: &CommState, domain: Domain, first: usize, ranks: usize) -> Result<Self> {
        let offset = slots_offset(comm, domain, first);
        comm.map_transport(offset, ranks * size_of::<RankSlots>()).map(Self)
    }

    #[inline]
    fn of(&self, index: usize) -> &RankSlots {
        self.0.at(index * size_of::<RankSlots>())
    }

    #[inline]
    pub fn slot(&self, index: usize, step: u64) -> &StepSlot {
        &self.of(index).steps[step as usize % 2]
    }

    #[inline]
    pub fn lane_slot(&self, index: usize, lane: usize, step: u64) -> &LaneSlot {
        &self.of(index).lanes[lane][step as usize % 2]
    }
}
