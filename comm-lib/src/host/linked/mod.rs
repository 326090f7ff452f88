//! The collectives as messages over links, for ranks on several machines.
//!
//! Every call opens with the rounds of [`spread`], whatever its operation. So ranks that disagree
//! meet each other's signatures, and none finishes before all have entered. A small call's inputs
//! travel in those rounds, and it needs no more.
//!
//! Each function needs a validated call on host memory, which is its safety condition: offsets
//! stay within the lengths that the call implies, or that were asked of the scratch memory.

mod direct;
mod ring;
mod spread;
mod tree;

use super::executor::both;
use super::link::End;
use super::reduction::{self, Job};
use super::task::Task;
use crate::config::choices::Algorithms;
use crate::{Call, Operation, ReduceOp, Result};

/// The piece that is in flight on one link. It fills a channel, and stays in a core's cache.
const CHUNK_BYTES: usize = 256 << 10;
/// Up to this, the steps that a tree saves outweigh the bytes that a ring saves.
const TREE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Spread,
    Tree,
    /// Or messages straight to their destinations, where a ring would move more.
    Ring,
}

impl std::fmt::Display for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["Bruck", "Tree", "Ring"][*self as usize])
    }
}

pub(super) fn choose(call: &Call, size: usize, allowed: &Algorithms) -> Algorithm {
    let is_small = call.bytes() <= spread::longest_piece(call.operation, size);
    let has_tree = matches!(
        call.operation,
        Operation::AllReduce { .. } | Operation::Reduce { .. } | Operation::Broadcast { .. }
    );
    let suits_a_tree = has_tree && size > 4 && call.bytes() <= TREE_BYTES;
    match allowed.choose_ring(call.operation, !is_small && !suits_a_tree) {
        true => Algorithm::Ring,
        false if has_tree && !is_small => Algorithm::Tree,
        false => Algorithm::Spread,
    }
}

pub(super) struct Links<'a> {
    pub task: &'a Task<'a>,
    pub call: &'a Call,
    pub rank: usize,
    pub size: usize,
    /// The ranks, machine by machine.
    pub order: &'a [usize],
    pub outgoing: &'a mut [End],
    pub incoming: &'a mut [End],
    pub scratch: &'a mut Vec<u8>,
}

/// The reduction of some ranks' elements.
#[derive(Clone, Copy)]
struct Partial {
    data: *const u8,
    ranks: usize,
}

impl Links<'_> {
    pub async unsafe fn run(&mut self, algorithm: Algorithm) -> Result<()> {
        // SAFETY: the module's condition.
        unsafe {
            if algorithm == Algorithm::Spread || self.size == 1 {
                return spread::run(self).await;
            }
            spread::open(self).await?;
            match (self.call.operation, algorithm) {
                (Operation::AllReduce { op }, Algorithm::Tree) => tree::all_reduce(self, op).await,
                (Operation::Reduce { op, root }, Algorithm::Tree) => {
                    tree::reduce(self, op, root).await
                }
                (Operation::Broadcast { root }, Algorithm::Tree) => {
                    tree::broadcast(self, self.call.send, root).await
                }
                (Operation::AllReduce { op }, _) => ring::all_reduce(self, op).await,
                (Operation::Reduce { op, root }, _) => ring::reduce(self, op, root).await,
                (Operation::Broadcast { root }, _) => ring::broadcast(self, root).await,
                (Operation::ReduceScatter { op }, _) => ring::reduce_scatter(self, op).await,
                (Operation::AllGather, _) => ring::all_gather(self).await,
                (Operation::AllToAll, _) => direct::all_to_all(self).await,
                (Operation::Gather { root }, _) => direct::gather(self, root).await,
                (Operation::Scatter { root }, _) => direct::scatter(self, root).await,
                (Operation::Barrier, _) => Ok(()),
                (Operation::Send { .. } | Operation::Recv { .. }, _) => {
                    unreachable!("not a collective")
                }
            }
        }
    }

    /// Valid until the next call of this.
    fn scratch(&mut self, bytes: usize) -> *mut u8 {
        if self.scratch.len() < bytes {
            self.scratch.resize(bytes, 0);
        }
        self.scratch.as_mut_ptr()
    }

    /// How many places after `origin` this rank is in the order.
    fn distance_from(&self, origin: usize) -> usize {
        (self.place_of(self.rank) + self.size - self.place_of(origin)) % self.size
    }

    fn rank_after(&self, origin: usize, places: usize) -> usize {
        self.order[(self.place_of(origin) + places) % self.size]
    }

    fn place_of(&self, rank: usize) -> usize {
        self.order.iter().position(|other| *other == rank).expect("every rank has a place")
    }

    async unsafe fn send(&mut self, to: usize, data: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the module's condition.
        unsafe { self.outgoing[to].send(self.task, to, data, bytes).await }
    }

    async unsafe fn receive(&mut self, from: usize, data: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the module's condition.
        unsafe { self.incoming[from].receive(self.task, from, data, bytes).await }
    }

    /// Sends and receives at once. Each side is a peer, an address and a length.
    async unsafe fn trade(
        &mut self,
        out: (usize, *const u8, usize),
        back: (usize, *mut u8, usize),
    ) -> Result<()> {
        // SAFETY: the module's condition.
        unsafe {
            let sending = self.outgoing[out.0].send(self.task, out.0, out.1, out.2);
            both(sending, self.incoming[back.0].receive(self.task, back.0, back.1, back.2)).await
        }
    }

    /// Combines two partial results into `target`.
    unsafe fn combine(
        &self,
        op: ReduceOp,
        parts: [Partial; 2],
        target: *mut u8,
        bytes: usize,
    ) -> Partial {
        let (datatype, ranks) = (self.call.datatype, parts[0].ranks + parts[1].ranks);
        let scale = datatype.average_scale(self.size);
        // A narrow float could not hold the sum, so its partial results are averages. Those of
        // other types are scaled sums, and only a single rank's elements are still to be scaled.
        let (weights, divisor) = match datatype.is_narrow_float() {
            true => (parts.map(|part| part.ranks as f64 * scale), ranks as f64 * scale),
            false => (
                parts.map(|part| if part.ranks == 1 { scale } else { 1.0 }),
                if ranks == self.size { ranks as f64 * scale } else { 1.0 },
            ),
        };
        let source = &|index: usize| parts[index].data;
        // SAFETY: the module's condition.
        unsafe {
            reduction::reduce(&Job {
                weights,
                divisor,
                ..Job::new(datatype, op, 2, source, target, bytes)
            })
        };
        Partial { data: target, ranks }
    }
}
