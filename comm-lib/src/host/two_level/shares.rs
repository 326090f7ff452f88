//! The end of a piece whose result arrives in shares, one on each rail.

use std::ops::Range;

use smallvec::SmallVec;

use super::Lane;
use crate::Result;
use crate::host::device::Buffer;

/// The places of this rank's share of a piece's result.
pub(super) struct Share<'a> {
    /// The host memory in which it arrives. It may be one of the others.
    pub landing: Buffer<'a>,
    /// The outbox from which the group's other members read it, if there are groups, and the output.
    homes: SmallVec<[Buffer<'a>; 2]>,
}

/// The two parts of `0..len` that are not in `range`.
pub(super) fn around(
    range: &Range<usize>,
    len: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    [0..range.start, range.end..len].into_iter()
}

impl<'a> Share<'a> {
    /// It is valid until the lane's next step.
    pub fn of(lane: &Lane<'a>, piece: &Range<usize>) -> Self {
        let share = lane.groups.share(lane.groups.index, piece.len());
        let homes = (!lane.groups.is_flat())
            .then(|| lane.outbox())
            .into_iter()
            .chain([lane.output.slice(piece.clone())]);
        let homes = SmallVec::from_iter(homes.map(|home| home.slice(share.clone())));
        Self { landing: Lane::on_host(homes[0], lane.work), homes }
    }

    /// Every place of a part that this rank computes itself.
    pub fn places(&self, part: Range<usize>) -> SmallVec<[Buffer<'a>; 3]> {
        [&self.landing]
            .into_iter()
            .chain(&self.homes)
            .map(|place| place.slice(part.clone()))
            .collect()
    }

    /// Gives all members what has arrived. The part that this rank has `computed` is in its places.
    pub async fn spread(
        self,
        lane: &mut Lane<'a>,
        piece: &Range<usize>,
        computed: Range<usize>,
    ) -> Result<()> {
        for part in around(&computed, self.landing.len()) {
            let places = self.places(part);
            lane.copy(places[0], &places[1..]);
        }
        let groups = lane.groups;
        if !groups.is_flat() {
            lane.step().await?;
            collect_shares(lane, piece, (0..groups.rails).filter(|member| *member != groups.index));
        }
        Ok(())
    }
}

/// Copies the shares that `members` have published into the output.
pub(super) fn collect_shares(
    lane: &mut Lane,
    piece: &Range<usize>,
    members: impl Iterator<Item = usize>,
) {
    for member in members {
        let share = lane.groups.share(member, piece.len());
        lane.copy(
            lane.inbox(member).slice(share.clone()),
            &[lane.output.slice(piece.clone()).slice(share)],
        );
    }
}
