//! The host back end: operations on ordinary memory.
//!
//! Each operation is a future that yields where it would wait for a peer. One thread can
//! therefore drive a whole group, even one that holds several ranks of a communicator.

mod elements;
mod executor;
mod messages;
mod oversubscription;
mod reduce;
mod shared;
mod task;

use std::ptr::{null, null_mut};
use std::sync::Arc;

use try_lock::TryLock;

use crate::collective::{ParentCall, Signature};
use crate::config::Limits;
use crate::health::{CommState, Domain};
use crate::log::{self, Subsystem, info};
use crate::net::ConnectionKind;
use crate::os::memory::{Input, Output};
use crate::transport::{Connection, Transport, Transports, shm::StepSlots};
use crate::tuning::host::{self as tuning, PROTOCOL_LIMITS};
use crate::types::{Context, Protocol};
use crate::{Algorithms, Call, Config, DataType, Error, Factor, Operation, Protocols, Result};
pub(crate) use executor::{Backoff, block_on_all, lock};
use messages::Peers;
use task::Task;

/// A validated call on host memory, with views of the lengths that its operation implies.
#[derive(Clone, Copy)]
pub struct HostCall<'a> {
    pub(crate) call: Call,
    pub(crate) input: Input<'a>,
    pub(crate) output: Output<'a>,
    /// The element that a [`Factor::At`] points to. Otherwise it is empty.
    pub(crate) factor_at: Input<'a>,
}

impl std::ops::Deref for HostCall<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

pub(crate) struct Engine {
    comm: Arc<CommState>,
    domain: Domain,
    pub transports: Transports,
    slots: StepSlots,
    protocols: Protocols,
    collective_limits: Limits,
    message_limits: Limits,
    /// The allowed algorithms and the ring order, if collectives are made of point-to-point messages.
    messages: Option<(Algorithms, Vec<usize>)>,
    /// Each queue has a lock of its own, so threads can use different queues at once.
    collectives: TryLock<Queue<CollectiveState>>,
    sends: Vec<MessageQueue>,
    receives: Vec<MessageQueue>,
    /// With more ranks than cores, spinning only keeps the awaited rank off its core.
    oversubscribed: bool,
}

/// Calls that run in order.
#[derive(Default)]
struct Queue<T> {
    calls: u64,
    /// A call that failed may have moved a part of its data, so no later call can follow it.
    error: Option<Error>,
    state: T,
}

type MessageQueue = TryLock<Queue<Option<Box<dyn Connection>>>>;

#[derive(Default)]
struct CollectiveState {
    steps: u64,
    outgoing: Vec<Box<dyn Connection>>,
    incoming: Vec<Box<dyn Connection>>,
    scratch: Vec<u8>,
}

impl Engine {
    /// Returns once every rank has come this far.
    pub fn start(
        comm: Arc<CommState>,
        domain: Domain,
        network: Arc<dyn Transport>,
        config: &Config,
    ) -> Result<Self> {
        let queues = || (0..comm.size).map(|_| TryLock::default()).collect();
        let uses_messages = comm.is_multi_node() || !config.algorithms.are_unrestricted();
        let mut engine = Self {
            domain,
            transports: Transports::new(&comm, domain, network),
            slots: StepSlots::map(&comm, domain, 0, comm.local_size())?,
            protocols: config.protocols,
            collective_limits: config.collective_thresholds.or(PROTOCOL_LIMITS),
            message_limits: config.message_thresholds.or(PROTOCOL_LIMITS),
            messages: uses_messages.then(|| (config.algorithms, comm.rank_table.ordered_by_node())),
            collectives: TryLock::default(),
            sends: queues(),
            receives: queues(),
            oversubscribed: true,
            comm,
        };
        engine.oversubscribed = oversubscription::is_oversubscribed(&engine)?;
        let (collectives, messages) = (engine.collective_limits, engine.message_limits);
        info!(
            Subsystem::Tuning,
            "host thresholds: collectives {collectives}; send and recv {messages}"
        );
        Ok(engine)
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.oversubscribed)
    }

    /// Runs one validated call to its end.
    #[inline]
    pub fn run(&self, call: &HostCall) -> Result<()> {
        let backoff = self.backoff();
        executor::block_on(&backoff, self.run_async(call, &backoff))
    }

    /// All-gathers one value from each rank, as a part of the communicator's init.
    pub fn exchange<T: bytemuck::Pod>(&self, own: &T) -> Result<Vec<T>> {
        self.exchange_in(ParentCall { signature: Signature::INIT, is_first_piece: false }, own)
    }

    pub fn exchange_in<T: bytemuck::Pod>(&self, parent: ParentCall, own: &T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.comm.size];
        let input = Input::new(bytemuck::bytes_of(own));
        let output = Output::new(bytemuck::cast_slice_mut(&mut all));
        let mut call =
            Call::new(Operation::AllGather, null(), null_mut(), input.len(), DataType::Uint8);
        call.parent = Some(parent);
        self.run(&HostCall { call, input, output, factor_at: Input::EMPTY })?;
        Ok(all)
    }

    #[inline]
    pub async fn run_async(&self, call: &HostCall<'_>, backoff: &Backoff) -> Result<()> {
        match (call.operation.peer(), call.factor) {
            (Some(peer), _) => self.send_or_recv(call, backoff, peer).await,
            (None, None) => self.collective(call, backoff).await,
            (None, Some(_)) => Box::pin(self.pre_multiplied_sum(call, backoff)).await,
        }
    }

    #[inline]
    fn begin<'a, T>(
        &'a self,
        call: &'a HostCall,
        backoff: &'a Backoff,
        queue: &mut Queue<T>,
        limits: Limits,
    ) -> Result<Task<'a>> {
        self.comm.check()?;
        queue.error.clone().map_or(Ok(()), Err)?;
        queue.calls += u64::from(call.is_first_piece());
        Ok(Task {
            comm: &self.comm,
            domain: self.domain,
            backoff,
            call,
            signature: call.signature(),
            number: queue.calls,
            protocol: self.protocols.choose(call.operation, call.bytes(), limits),
        })
    }

    async fn send_or_recv(
        &self,
        call: &HostCall<'_>,
        backoff: &Backoff,
        peer: usize,
    ) -> Result<()> {
        let (rank, is_send) = (self.comm.rank, matches!(call.operation, Operation::Send { .. }));
        let mut queue = lock(if is_send { &self.sends[peer] } else { &self.receives[peer] }).await;
        let task = self.begin(call, backoff, &mut queue, self.message_limits)?;
        match self.comm.local_rank(peer) {
            Some(_) => log::route(call, rank, task.protocol, "shared memory"),
            None => log::route(call, rank, Protocol::Simple, self.transports.network.name()),
        }
        let open = || self.transports.open(ConnectionKind::Messages, peer, is_send);
        let connection = queue.state.get_or_insert_with(open).as_mut();
        let result = match is_send {
            true => {
                task.send(connection, peer, call.input).await.inspect_err(|_| connection.cancel())
            }
            false => task.receive(connection, peer, call.output).await,
        };
        result.inspect_err(|error| queue.error = Some(error.clone()))
    }

    #[inline]
    async fn collective(&self, call: &HostCall<'_>, backoff: &Backoff) -> Result<()> {
        let (rank, size) = (self.comm.rank, self.comm.size);
        let mut queue = lock(&self.collectives).await;
        let task = &self.begin(call, backoff, &mut queue, self.collective_limits)?;
        let CollectiveState { steps, outgoing, incoming, scratch } = &mut queue.state;
        self.comm.enter(self.domain, task.number);
        let result = match &self.messages {
            None => {
                log::route(call, rank, task.protocol, "shared memory");
                shared::run(&mut shared::Steps::new(task, &self.slots, steps, scratch)).await
            }
            Some((algorithms, order)) => {
                let algorithm = tuning::algorithm(call, size, algorithms);
                let (and, network) = match self.comm.is_multi_node() {
                    true => (", and Simple via ", self.transports.network.name()),
                    false => ("", ""),
                };
                let route = format_args!("shared memory{and}{network}, algorithm {algorithm:?}");
                log::route(call, rank, task.protocol, route);
                let open = |peer, is_sender| {
                    self.transports.open(ConnectionKind::Lane(0), peer, is_sender)
                };
                outgoing.extend((outgoing.len()..size).map(|peer| open(peer, true)));
                incoming.extend((incoming.len()..size).map(|peer| open(peer, false)));
                let mut peers = Peers::new(task, order, outgoing, incoming, scratch);
                // The box keeps this large future off the stack of small calls.
                let result = Box::pin(peers.run(algorithm)).await;
                result.inspect_err(|_| outgoing.iter_mut().for_each(|end| end.cancel()))
            }
        };
        result.inspect_err(|error| queue.error = Some(error.clone()))
    }

    async fn pre_multiplied_sum(&self, call: &HostCall<'_>, backoff: &Backoff) -> Result<()> {
        let (bytes, mut spare) = (call.input.len(), Vec::new());
        let products = match call.operation {
            Operation::AllReduce { .. } => call.output,
            _ => {
                let reserved = spare
                    .try_reserve_exact(bytes)
                    .context(&format!("pre-multiplying {bytes} bytes"));
                reserved.map_err(|error| self.comm.fail(error))?;
                spare.resize(bytes, 0);
                Output::new(&mut spare)
            }
        };
        let factor = match &call.factor {
            Some(Factor::Value(value)) => Input::new(value),
            _ => call.factor_at,
        };
        reduce::multiply(call.datatype, factor, call.input, products);
        self.collective(&HostCall { input: products.input(), ..*call }, backoff).await
    }
}

/// Runs validated calls concurrently. Those that share a queue keep their order.
pub(crate) fn run_group(mut calls: Vec<(&Engine, HostCall)>) -> Result<()> {
    if let [(engine, call)] = &calls[..] {
        return engine.run(call);
    }
    let backoff = &Backoff::new(calls.iter().any(|(engine, _)| engine.oversubscribed));
    let queue_of = |(engine, call): &(&Engine, HostCall)| {
        (std::ptr::from_ref(*engine), call.operation.queue())
    };
    calls.sort_by_key(queue_of);
    let queues = calls.chunk_by(|a, b| queue_of(a) == queue_of(b)).map(|queue| async move {
        for (engine, call) in queue {
            engine.run_async(call, backoff).await?;
        }
        Ok(())
    });
    block_on_all(backoff, queues)
}
