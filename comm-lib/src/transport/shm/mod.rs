//! Shared memory between the ranks of a node.

mod channel;
mod slot;

use crate::Result;
use crate::health::{CommState, Domain};
use crate::net::ConnectionKind;
use crate::os::memory::Mapping;
use channel::Channel;
pub(super) use channel::ChannelEnd;
pub(crate) use slot::INLINE_BYTES;
use slot::{LINE_BYTES, Slot, WORD_BYTES};

/// The most that one rank publishes in one step of a collective.
pub(crate) const STEP_BYTES: usize = 256 << 10;

/// Large buffers start near a page boundary. Copies between addresses that are nearly equal modulo
/// 4 KiB are slow on x86, so the slots start in the middle of a page.
const PAGE_SKEW: usize = 2048;

pub(crate) type StepSlot =
    Slot<STEP_BYTES, { STEP_BYTES / WORD_BYTES }, { STEP_BYTES.div_ceil(LINE_BYTES) }>;
/// Steps alternate between the two.
type StepSlots = [StepSlot; 2];
/// One for collectives, and one for sends and receives.
type Channels = [Channel; 2];

/// One domain's buffers: [`StepSlots`] for each local rank, then [`Channels`] for each ordered pair.
pub(crate) struct Segment {
    mapping: Mapping,
    ranks: usize,
}

fn domain_bytes(ranks: usize) -> usize {
    ranks * (size_of::<StepSlots>() + ranks * size_of::<Channels>())
}

/// The size of all domains' buffers on a node with so many ranks.
pub(crate) fn segment_bytes(ranks: usize) -> usize {
    PAGE_SKEW + Domain::ALL.len() * domain_bytes(ranks)
}

impl Segment {
    pub(super) fn map(comm: &CommState, domain: Domain) -> Result<Self> {
        let ranks = comm.rank_table.ranks_on_node_of(comm.rank).count();
        let bytes = domain_bytes(ranks);
        Ok(Self { mapping: comm.map_transport(PAGE_SKEW + domain as usize * bytes, bytes)?, ranks })
    }

    /// Where a rank publishes its part of `step`.
    #[inline]
    pub fn slot(&self, local_rank: usize, step: u64) -> &StepSlot {
        &self.mapping.at::<StepSlots>(local_rank * size_of::<StepSlots>())[step as usize % 2]
    }

    #[inline]
    fn channel(&self, kind: ConnectionKind, (from, to): (usize, usize)) -> &Channel {
        let offset =
            self.ranks * size_of::<StepSlots>() + (from * self.ranks + to) * size_of::<Channels>();
        &self.mapping.at::<Channels>(offset)[kind as usize]
    }
}
