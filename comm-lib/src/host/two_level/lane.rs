//! The primitives of the two-level collectives: jobs on this rank's memory, steps within its group,
//! and messages to other groups.
//!
//! In a step, each member publishes an outbox and waits for all the others'. Two outboxes are
//! enough. A rank writes for step `s + 1` only when all have published `s`, and a rank that has
//! published `s` no longer reads `s - 1`.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::{Context, Groups, Partial};
use crate::host::device::{Action, Buffer, Job, Weights};
use crate::host::reduce::{self, Method};
use crate::host::task::{Task, Transfer};
use crate::net::ConnectionKind;
use crate::os::memory::Output;
use crate::transport::{Connection, Data};
use crate::tuning::two_level::{Algorithm, Plan};
use crate::{Call, Operation, Result};

#[derive(Default)]
pub(super) struct LaneState {
    steps: u64,
    connections: Vec<Box<dyn Connection>>,
    /// Indices into `connections`, by the peer and whether this rank sends.
    known: HashMap<(usize, bool), usize>,
}

impl LaneState {
    pub fn cancel(&mut self) {
        self.connections.iter_mut().for_each(|connection| connection.cancel());
    }
}

pub(super) struct Lane<'a> {
    context: Context<'a>,
    task: &'a Task<'a>,
    index: usize,
    state: &'a mut LaneState,
    pub call: &'a Call,
    pub rank: usize,
    pub groups: &'a Groups,
    pub plan: Plan,
    pub input: Buffer<'a>,
    pub output: Buffer<'a>,
    /// Host memory for a rail's share of a piece, and twice that for what arrives.
    pub work: Buffer<'a>,
    pub incoming: Buffer<'a>,
    /// For a device, the jobs since the last wait. None of them may depend on another.
    jobs: Vec<Job<'a>>,
    messages: SmallVec<[Transfer<'a>; 4]>,
}

impl<'a> Lane<'a> {
    pub fn new(
        context: Context<'a>,
        task: &'a Task<'a>,
        index: usize,
        state: &'a mut LaneState,
        scratch: Output<'a>,
    ) -> Self {
        let (call, rank, rail_bytes) = (task.call, task.comm.rank, context.capacity.rail_bytes);
        let scratch = Buffer::Host(scratch).block(index, 3 * rail_bytes);
        let (blocks_in, blocks_out) = call.operation.blocks(rank, task.comm.size);
        let on_gpu = |address: usize, blocks| Buffer::Gpu {
            address: address as u64,
            len: blocks * call.bytes(),
        };
        let (input, output) = match context.device {
            Some(_) => (on_gpu(call.send.addr(), blocks_in), on_gpu(call.recv.addr(), blocks_out)),
            None => (Buffer::Input(call.input), Buffer::Host(call.output)),
        };
        Self {
            context,
            task,
            index,
            state,
            call,
            rank,
            groups: &context.level.groups,
            plan: context.plan,
            input,
            output,
            work: scratch.slice(0..rail_bytes),
            incoming: scratch.slice(rail_bytes..3 * rail_bytes),
            jobs: Vec::new(),
            messages: SmallVec::new(),
        }
    }

    pub fn ranks(&self) -> usize {
        self.task.comm.size
    }

    pub fn is_on_a_device(&self) -> bool {
        self.context.device.is_some()
    }

    /// Whether [`load`](Self::load) changes the elements. On the host, the engine has done that.
    pub fn multiplies(&self) -> bool {
        self.is_on_a_device() && self.call.factor.is_some()
    }

    fn run(&mut self, action: Action, sources: &[Buffer<'a>], targets: &[Buffer<'a>]) {
        if sources[0].len() == 0 {
            return;
        }
        if self.is_on_a_device() {
            return self.jobs.push(Job {
                action,
                sources: sources.into(),
                targets: targets.into(),
            });
        }
        let mut result = sources[0].input();
        if let Action::Reduce(Weights { terms, count, unit }) = action {
            let op = self.call.operation.reduction().expect("a reduction");
            let method = Method::Reduce { op, weights: terms, divisor: count as f64 * unit };
            let sources =
                SmallVec::<[_; 16]>::from_iter(sources.iter().map(|source| source.input()));
            let (datatype, target) = (self.call.datatype, targets[0].output());
            reduce::Job { datatype, method, sources: &sources, target }.run();
            result = target.input();
        }
        targets.iter().for_each(|target| target.output().copy_from(result));
    }

    pub fn copy(&mut self, from: Buffer<'a>, targets: &[Buffer<'a>]) {
        self.run(Action::Copy, &[from], targets);
    }

    /// Copies a part of the input, and multiplies it for a pre-multiplied sum.
    pub fn load(&mut self, from: Buffer<'a>, to: Buffer<'a>) {
        self.run(if self.multiplies() { Action::Multiply } else { Action::Copy }, &[from], &[to]);
    }

    /// Returns `from` in host memory. If it is not there, it is loaded into `spare`.
    pub fn stage(&mut self, from: Buffer<'a>, spare: Buffer<'a>) -> Buffer<'a> {
        let staged = Self::on_host(from, spare);
        if !from.is_on_host() {
            self.load(from, staged);
        }
        staged
    }

    /// `buffer` if it is in host memory, or else as much of `spare`.
    pub fn on_host(buffer: Buffer<'a>, spare: Buffer<'a>) -> Buffer<'a> {
        if buffer.is_on_host() { buffer } else { spare.slice(0..buffer.len()) }
    }

    /// The [`Partial::scale`] for a sum of at most so many ranks.
    pub fn scale_for(&self, ranks: usize) -> usize {
        ranks.min(self.ranks()).next_power_of_two()
    }

    /// Reduces `sources`, of which the first and the others have `scales`, to a [`Partial`].
    pub fn reduce(&mut self, sources: &[Buffer<'a>], scales: [usize; 2], result: Partial<'a>) {
        let terms = scales.map(|scale| self.weight(scale, result.scale));
        self.run(Action::Reduce(Weights { terms, count: 1, unit: 1.0 }), sources, &[result.data]);
    }

    /// The same for sources that together hold every rank's elements.
    pub fn finish_reduction(
        &mut self,
        sources: &[Buffer<'a>],
        scales: [usize; 2],
        targets: &[Buffer<'a>],
    ) {
        let (count, full) = (self.ranks(), self.scale_for(self.ranks()));
        let terms = scales.map(|scale| self.weight(scale, full));
        self.run(
            Action::Reduce(Weights { terms, count, unit: self.weight(1, full) }),
            sources,
            targets,
        );
    }

    fn weight(&self, from: usize, to: usize) -> f64 {
        if self.call.datatype.is_float() { from as f64 / to as f64 } else { 1.0 }
    }

    /// For the call's last jobs, which the end of the kernel waits for.
    pub fn start_jobs(&mut self) -> Result<()> {
        self.context.device.map_or(Ok(()), |device| device.start(&self.jobs).map(drop))
    }

    pub async fn finish_jobs(&mut self) -> Result<()> {
        let Some(device) = self.context.device.filter(|_| !self.jobs.is_empty()) else {
            return Ok(());
        };
        let ticket = device.start(&self.jobs)?;
        self.jobs.clear();
        self.task.until_done(device, &ticket).await
    }

    fn host_slot(&self, member: usize, step: u64) -> Output<'a> {
        self.context.level.slots.lane_slot(member, self.index, step).whole()
    }

    fn slot(&self, member: usize, step: u64) -> Buffer<'a> {
        match self.context.device {
            Some(device) => device.outbox(member, self.index, step),
            None => Buffer::Host(self.host_slot(member, step)),
        }
    }

    /// Where to write this rank's part of the next step. It is on the device, if there is one.
    pub fn outbox(&self) -> Buffer<'a> {
        self.slot(self.groups.index, self.state.steps + 1)
    }

    /// What `member` published in the last step. It stays valid until the next step.
    pub fn inbox(&self, member: usize) -> Buffer<'a> {
        self.slot(member, self.state.steps)
    }

    /// The same two in host memory.
    pub fn host_outbox(&self) -> Output<'a> {
        self.host_slot(self.groups.index, self.state.steps + 1)
    }

    pub fn host_inbox(&self, member: usize) -> Output<'a> {
        self.host_slot(member, self.state.steps)
    }

    /// Finishes the jobs, publishes the outbox, and waits for every other member's.
    pub async fn step(&mut self) -> Result<()> {
        self.finish_jobs().await?;
        self.state.steps += 1;
        let (task, groups, step) = (self.task, self.groups, self.state.steps);
        let slot_of = |member| self.context.level.slots.lane_slot(member, self.index, step);
        if groups.size > 1 {
            slot_of(groups.index).publish(step, task.signature);
            slot_of(groups.index).wake();
        }
        for member in (0..groups.size).filter(|member| *member != groups.index) {
            let (peer, mut theirs) = (groups.member(member), None);
            let has_arrived = || {
                theirs = slot_of(member).peek(step);
                if theirs.is_none() {
                    task.backoff.block_with(|longest| {
                        slot_of(member).block(step, longest);
                        true
                    });
                }
                theirs.is_some()
            };
            task.until_with(peer, groups.partition.ranks_of(groups.own), has_arrived).await?;
            if let Some(theirs) = theirs.filter(|theirs| !theirs.agrees_with(task.signature)) {
                return Err(task.mismatch(peer, theirs));
            }
        }
        Ok(())
    }

    fn post(&mut self, peer: usize, data: Data<'a>) {
        let (LaneState { connections, known, .. }, is_sender) =
            (&mut *self.state, matches!(data, Data::Send(_)));
        let connection = *known.entry((peer, is_sender)).or_insert_with(|| {
            connections.push(self.context.transports.open(
                ConnectionKind::Lane(self.index),
                peer,
                is_sender,
            ));
            connections.len() - 1
        });
        self.messages.push(Transfer { peer, connection, data });
    }

    /// Adds a message to the next [`exchange`](Self::exchange). Those to or from one peer are added
    /// one after another.
    pub fn send(&mut self, peer: usize, data: Buffer<'a>) {
        self.post(peer, Data::Send(data.input()));
    }

    pub fn receive(&mut self, peer: usize, data: Buffer<'a>) {
        self.post(peer, Data::Receive(data.output()));
    }

    /// Finishes the jobs, and then moves all the messages at the same time.
    pub async fn exchange(&mut self) -> Result<()> {
        self.finish_jobs().await?;
        // These calls have a step after each message, so no member can finish before it.
        let step_follows = self.plan.algorithm == Algorithm::Bruck
            || matches!(self.call.operation, Operation::AllReduce { .. } | Operation::AllGather);
        let members =
            if step_follows { self.groups.partition.ranks_of(self.groups.own) } else { &[] };
        self.task.exchange(&mut self.state.connections, self.messages.drain(..), members).await
    }
}
