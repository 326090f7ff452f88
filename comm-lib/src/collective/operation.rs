use crate::ReduceOp;

/// What a [`Call`](crate::Call) does. `count` is the call's, and `n` the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    /// Waits for every rank.
    Barrier,
    /// `count` in, `count` out.
    AllReduce { op: ReduceOp },
    /// `count` in at the root, `count` out.
    Broadcast { root: usize },
    /// `count` in, `count` out at the root.
    Reduce { op: ReduceOp, root: usize },
    /// `count` in, `n * count` out.
    AllGather,
    /// `n * count` in, `count` out.
    ReduceScatter { op: ReduceOp },
    /// `n * count` in, `n * count` out.
    AllToAll,
    /// `count` in, `n * count` out at the root.
    Gather { root: usize },
    /// `n * count` in at the root, `count` out.
    Scatter { root: usize },
    /// `count` in.
    Send { peer: usize },
    /// `count` out.
    Recv { peer: usize },
}

pub(crate) const NAMES: [&str; 11] = [
    "barrier",
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "send",
    "recv",
];

impl Operation {
    /// The index into [`NAMES`], the reduction and the root or peer.
    #[inline]
    pub(crate) fn parts(self) -> (u8, Option<ReduceOp>, Option<usize>) {
        match self {
            Self::Barrier => (0, None, None),
            Self::AllReduce { op } => (1, Some(op), None),
            Self::Broadcast { root } => (2, None, Some(root)),
            Self::Reduce { op, root } => (3, Some(op), Some(root)),
            Self::AllGather => (4, None, None),
            Self::ReduceScatter { op } => (5, Some(op), None),
            Self::AllToAll => (6, None, None),
            Self::Gather { root } => (7, None, Some(root)),
            Self::Scatter { root } => (8, None, Some(root)),
            Self::Send { peer } => (9, None, Some(peer)),
            Self::Recv { peer } => (10, None, Some(peer)),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES[usize::from(self.parts().0)]
    }

    #[inline]
    pub(crate) fn reduction(self) -> Option<ReduceOp> {
        self.parts().1
    }

    /// The other end of a send or a receive.
    #[inline]
    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Send { peer } | Self::Recv { peer } => Some(peer),
            _ => None,
        }
    }

    /// Calls with the same queue run in order. Collectives share one, and each peer has one for
    /// sends and one for receives.
    pub(crate) fn queue(self) -> Option<(u8, usize)> {
        self.peer().map(|peer| (self.parts().0, peer))
    }

    #[inline]
    pub(crate) fn pattern(self) -> Pattern {
        let (only_sender, only_receiver, scatters, gathers) = match self {
            Self::Barrier | Self::AllReduce { .. } => (None, None, false, false),
            Self::Broadcast { root } => (Some(root), None, false, false),
            Self::Reduce { root, .. } => (None, Some(root), false, false),
            Self::AllGather => (None, None, false, true),
            Self::ReduceScatter { .. } => (None, None, true, false),
            Self::AllToAll => (None, None, true, true),
            Self::Gather { root } => (None, Some(root), false, true),
            Self::Scatter { root } => (Some(root), None, true, false),
            Self::Send { .. } | Self::Recv { .. } => unreachable!("not a collective"),
        };
        Pattern { only_sender, only_receiver, scatters, gathers }
    }

    /// The lengths of the send and receive buffers on `rank`, in blocks of the call's count.
    #[inline]
    pub(crate) fn blocks(self, rank: usize, size: usize) -> (usize, usize) {
        let pattern = match self {
            Self::Barrier => return (0, 0),
            Self::Send { .. } => return (1, 0),
            Self::Recv { .. } => return (0, 1),
            _ => self.pattern(),
        };
        let blocks = |is_used, per_rank| usize::from(is_used) * if per_rank { size } else { 1 };
        (
            blocks(pattern.sends(rank), pattern.scatters),
            blocks(pattern.receives(rank), pattern.gathers),
        )
    }
}

/// Which ranks of a collective give which block to which others. A receiver that does not gather
/// reduces the senders' blocks, or has only one sender.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub only_sender: Option<usize>,
    pub only_receiver: Option<usize>,
    /// The send buffer has a block for each receiver.
    pub scatters: bool,
    /// The receive buffer has a block for each sender.
    pub gathers: bool,
}

impl Pattern {
    #[inline]
    pub fn sends(self, rank: usize) -> bool {
        self.only_sender.is_none_or(|sender| sender == rank)
    }

    #[inline]
    pub fn receives(self, rank: usize) -> bool {
        self.only_receiver.is_none_or(|receiver| receiver == rank)
    }
}
