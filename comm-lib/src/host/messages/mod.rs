//! The collectives as point-to-point messages, for ranks on several nodes.
//!
//! Every call opens with the rounds of [`bruck`], whatever its operation. So ranks that disagree
//! see each other's signatures, and none finishes before all have entered. A small call's inputs
//! travel in those rounds, and it needs no more.

mod bruck;
mod direct;
mod ring;
mod tree;

use std::ops::Range;

use futures_lite::future::try_zip;

use super::HostCall;
use super::reduce::{Job, Method};
use super::task::Task;
use crate::os::memory::{Input, Output};
use crate::transport::Connection;
use crate::tuning::host::{Algorithm, CHUNK_BYTES};
use crate::{Operation, ReduceOp, Result};

/// One rank's connections and memory during a collective.
pub(super) struct Peers<'a> {
    task: &'a Task<'a>,
    call: &'a HostCall<'a>,
    rank: usize,
    size: usize,
    /// The ranks in ring order, node by node.
    order: &'a [usize],
    outgoing: &'a mut [Box<dyn Connection>],
    incoming: &'a mut [Box<dyn Connection>],
    /// Two chunks.
    scratch: Output<'a>,
}

/// The reduction of some ranks' elements.
#[derive(Clone, Copy)]
struct Partial<'a> {
    data: Input<'a>,
    ranks: usize,
}

impl<'a> Peers<'a> {
    pub fn new(
        task: &'a Task<'a>,
        order: &'a [usize],
        outgoing: &'a mut [Box<dyn Connection>],
        incoming: &'a mut [Box<dyn Connection>],
        scratch: &'a mut Vec<u8>,
    ) -> Self {
        if scratch.is_empty() {
            *scratch = vec![0; 2 * CHUNK_BYTES];
        }
        let (call, rank, size) = (task.call, task.comm.rank, task.comm.size);
        Self { task, call, rank, size, order, outgoing, incoming, scratch: Output::new(scratch) }
    }

    pub async fn run(&mut self, algorithm: Algorithm) -> Result<()> {
        if algorithm == Algorithm::Bruck || self.size == 1 {
            return bruck::run(self).await;
        }
        bruck::barrier(self).await?;
        let call = self.call;
        match (call.operation, algorithm) {
            (Operation::AllReduce { op }, Algorithm::Tree) => {
                tree::reduce(self, op, 0).await?;
                tree::broadcast(self, call.output.input(), 0).await
            }
            (Operation::Reduce { op, root }, Algorithm::Tree) => tree::reduce(self, op, root).await,
            (Operation::Broadcast { root }, Algorithm::Tree) => {
                tree::broadcast(self, call.input, root).await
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
            _ => bruck::run(self).await,
        }
    }

    /// A chunk of one block of the send buffer.
    fn input(&self, block: usize, chunk: &Range<usize>) -> Input<'a> {
        self.call.input.block(block, self.call.bytes()).slice(chunk.clone())
    }

    /// A chunk of one block of the receive buffer.
    fn output(&self, block: usize, chunk: &Range<usize>) -> Output<'a> {
        self.call.output.block(block, self.call.bytes()).slice(chunk.clone())
    }

    /// The start of scratch chunk 0 or 1.
    fn scratch(&self, index: usize, bytes: usize) -> Output<'a> {
        self.scratch.block(index, CHUNK_BYTES).slice(0..bytes)
    }

    /// How many hops after `origin` this rank is in the ring.
    fn distance_from(&self, origin: usize) -> usize {
        (self.position_of(self.rank) + self.size - self.position_of(origin)) % self.size
    }

    fn rank_after(&self, origin: usize, hops: usize) -> usize {
        self.order[(self.position_of(origin) + hops) % self.size]
    }

    fn position_of(&self, rank: usize) -> usize {
        self.order.iter().position(|other| *other == rank).expect("every rank is in the ring")
    }

    async fn send(&mut self, to: usize, data: Input<'_>) -> Result<()> {
        self.task.send(self.outgoing[to].as_mut(), to, data).await
    }

    async fn receive(&mut self, from: usize, data: Output<'_>) -> Result<()> {
        self.task.receive(self.incoming[from].as_mut(), from, data).await
    }

    async fn sendrecv(
        &mut self,
        (to, send): (usize, Input<'_>),
        (from, recv): (usize, Output<'_>),
    ) -> Result<()> {
        let sending = self.task.send(self.outgoing[to].as_mut(), to, send);
        try_zip(sending, self.task.receive(self.incoming[from].as_mut(), from, recv))
            .await
            .map(drop)
    }

    /// Combines two partial results into `target`.
    fn combine(&self, op: ReduceOp, parts: [Partial; 2], target: Output<'a>) -> Partial<'a> {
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
        let method = Method::Reduce { op, weights, divisor };
        Job { datatype, method, sources: &parts.map(|part| part.data), target }.run();
        Partial { data: target.input(), ranks }
    }
}
