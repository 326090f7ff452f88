//! The host back end: operations on ordinary memory.
//!
//! Each operation is a future that yields where it would wait for a peer. One thread can
//! therefore drive a whole group, even one that holds several ranks of a communicator.

pub(crate) mod device;
mod device_messages;
mod elements;
mod executor;
mod oversubscription;
mod queues;
mod reduce;
mod shared;
mod task;
mod two_level;

use std::ptr::{null, null_mut};
use std::sync::Arc;

use try_lock::TryLock;

use crate::collective::{ParentCall, Signature};
use crate::config::Limits;
use crate::health::{CommState, Domain};
use crate::log::{self, Subsystem, info};
use crate::net::ConnectionKind;
use crate::os::memory::{Input, Output};
use crate::transport::shm::StepSlots;
use crate::transport::{Connection, Transport, Transports};
use crate::tuning::host::{MAX_STEP_RANKS, PROTOCOL_LIMITS};
use crate::types::{Context, Protocol};
use crate::{Call, Config, DataType, Factor, Operation, Protocols, Result};
use device::Device;
use executor::lock;
pub(crate) use executor::{Backoff, all, block_on};
use queues::{PeerQueues, Queue};
use task::Task;
pub(crate) use two_level::Groups;
use two_level::TwoLevel;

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

impl HostCall<'_> {
    /// For a call whose buffers are on a [`Device`].
    fn without_buffers(call: Call) -> Self {
        Self { call, input: Input::EMPTY, output: Output::EMPTY, factor_at: Input::EMPTY }
    }
}

pub(crate) struct Engine {
    comm: Arc<CommState>,
    domain: Domain,
    pub transports: Transports,
    protocols: Protocols,
    collective_limits: Limits,
    message_limits: Limits,
    route: Route,
    collectives: TryLock<Queue<CollectiveState>>,
    queues: PeerQueues<MessageState>,
    /// With more ranks than cores, spinning only keeps the awaited rank off its core.
    oversubscribed: bool,
}

/// How collectives run.
enum Route {
    /// All ranks take part in each step.
    Shared(StepSlots),
    TwoLevel(Box<TwoLevel>),
}

#[derive(Default)]
struct MessageState {
    connection: Option<Box<dyn Connection>>,
    ring: Option<Box<device_messages::Ring>>,
}

#[derive(Default)]
struct CollectiveState {
    steps: u64,
    scratch: Vec<u8>,
    two_level: two_level::State,
}

impl Engine {
    /// For calls on host memory. For a few ranks on one node, it returns once every rank has come this far.
    pub fn start(
        comm: &Arc<CommState>,
        network: Arc<dyn Transport>,
        config: &Config,
    ) -> Result<Self> {
        let is_small = !comm.is_multi_node() && comm.size <= MAX_STEP_RANKS;
        let groups = (!is_small || !config.algorithms.are_unrestricted())
            .then(|| Groups::new(&comm.rank_table, |_| true));
        let mut engine = Self::new(comm, Domain::Host, network, groups, config)?;
        // Polling a socket is a system call anyway, and the kernel's network stack needs a core too.
        // For very many ranks on a node, comparing their cores would cost more than spinning gains.
        engine.oversubscribed = !is_small || oversubscription::is_oversubscribed(&engine)?;
        let (collectives, messages) = (engine.collective_limits, engine.message_limits);
        info!(
            Subsystem::Tuning,
            "host thresholds: collectives {collectives}; send and recv {messages}"
        );
        Ok(engine)
    }

    /// An engine of the same communicator for calls on a [`Device`].
    pub fn for_device(&self, groups: Groups, config: &Config) -> Result<Self> {
        Self::new(&self.comm, Domain::Stream, self.transports.network.clone(), Some(groups), config)
    }

    fn new(
        comm: &Arc<CommState>,
        domain: Domain,
        network: Arc<dyn Transport>,
        groups: Option<Groups>,
        config: &Config,
    ) -> Result<Self> {
        Ok(Self {
            comm: comm.clone(),
            domain,
            transports: Transports::new(comm, domain, network),
            protocols: config.protocols,
            collective_limits: config.collective_thresholds.or(PROTOCOL_LIMITS),
            message_limits: config.message_thresholds.or(PROTOCOL_LIMITS),
            route: match groups {
                Some(groups) => {
                    Route::TwoLevel(TwoLevel::new(comm, domain, groups, config.algorithms)?.into())
                }
                None => Route::Shared(StepSlots::map(comm, domain, 0, comm.size)?),
            },
            collectives: TryLock::default(),
            queues: PeerQueues::new(comm.size),
            oversubscribed: true,
        })
    }

    /// Present if collectives have two levels.
    pub fn groups(&self) -> Option<&Groups> {
        let Route::TwoLevel(level) = &self.route else { return None };
        Some(&level.groups)
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.oversubscribed)
    }

    /// Runs one validated call to its end.
    #[inline]
    pub fn run(&self, call: &HostCall) -> Result<()> {
        let backoff = self.backoff();
        block_on(&backoff, self.run_async(call, &backoff))
    }

    /// Runs the device's collective to its end.
    pub fn run_on(&self, device: &dyn Device) -> Result<()> {
        let (backoff, call) = (self.backoff(), HostCall::without_buffers(device.call()));
        block_on(&backoff, self.collective(&call, &backoff, Some(device)))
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
        let backoff =
            if parent.signature == Signature::INIT { Backoff::for_init() } else { self.backoff() };
        let call = HostCall { call, input, output, factor_at: Input::EMPTY };
        block_on(&backoff, self.collective(&call, &backoff, None))?;
        Ok(all)
    }

    #[inline]
    async fn run_async(&self, call: &HostCall<'_>, backoff: &Backoff) -> Result<()> {
        match (call.operation.peer(), call.factor) {
            (Some(peer), _) => self.send_or_recv(call, backoff, peer).await,
            (None, None) => self.collective(call, backoff, None).await,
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
        let mut queue = lock(self.queues.of(peer, is_send)).await;
        let task = self.begin(call, backoff, &mut queue, self.message_limits)?;
        match self.comm.local_rank(peer) {
            Some(_) => log::route(call, rank, task.protocol, "shared memory"),
            None => log::route(call, rank, Protocol::Simple, self.transports.network.name()),
        }
        let open = || self.transports.open(ConnectionKind::Messages, peer, is_send);
        let connection = queue.state.connection.get_or_insert_with(open).as_mut();
        let result = match is_send {
            true => {
                task.send(connection, peer, call.input).await.inspect_err(|_| connection.cancel())
            }
            false => task.receive(connection, peer, call.output).await,
        };
        result.inspect_err(|error| queue.error = Some(error.clone()))
    }

    #[inline]
    async fn collective(
        &self,
        call: &HostCall<'_>,
        backoff: &Backoff,
        device: Option<&dyn Device>,
    ) -> Result<()> {
        let mut queue = lock(&self.collectives).await;
        let task = &self.begin(call, backoff, &mut queue, self.collective_limits)?;
        let CollectiveState { steps, scratch, two_level } = &mut queue.state;
        self.comm.enter(self.domain, task.number);
        let result = match &self.route {
            Route::Shared(slots) => {
                log::route(call, self.comm.rank, task.protocol, "shared memory");
                shared::run(&mut shared::Steps::new(task, slots, steps, scratch)).await
            }
            // The box keeps this large future off the stack of calls within a node.
            Route::TwoLevel(level) => {
                Box::pin(level.run(task, &self.transports, two_level, device)).await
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
        self.collective(&HostCall { input: products.input(), ..*call }, backoff, None).await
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
    block_on(backoff, all(backoff, queues))
}
