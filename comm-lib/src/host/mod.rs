//! The host back end: operations on ordinary memory.
//!
//! Each operation is a future that yields where it would wait for a peer. One thread can
//! therefore drive a whole group, even one that holds several ranks of a communicator.

mod crowding;
mod elements;
mod executor;
mod lane;
mod link;
mod linked;
mod reduction;
mod shared;
mod task;

use std::sync::Arc;

use crate::call::Whole;
use crate::config::choices::{Algorithms, Limits, Protocol, Protocols};
use crate::log::{Subsystem, info};
use crate::signature::Signature;
use crate::team::letter::INLINE_BYTES;
use crate::team::{Plane, Team};
use crate::{Call, Config, DataType, Error, Factor, Operation, Result};
pub(crate) use executor::{Pace, block_on_all, next_round};
pub(crate) use lane::Lane;
use link::End;
use linked::Links;
use task::Task;

/// docs/comm-lib/reference/benchmarks.md has the measurements.
const COLLECTIVE_LIMITS: Limits = Limits { ll: INLINE_BYTES, ll128: 0 };
const MESSAGE_LIMITS: Limits = Limits { ll: INLINE_BYTES, ll128: 0 };

pub(crate) struct Engine {
    team: Arc<Team>,
    plane: Plane,
    protocols: Protocols,
    collective_limits: Limits,
    message_limits: Limits,
    /// Present if collectives go over links, and not in steps through one segment.
    linked: Option<(Algorithms, Vec<usize>)>,
    collectives: Lane<CollectiveState>,
    sends: Vec<Lane<(History, End)>>,
    receives: Vec<Lane<(History, End)>>,
    /// With more ranks than cores, spinning only keeps the awaited rank off its core.
    crowded: bool,
}

/// Of one lane's calls.
#[derive(Default)]
struct History {
    calls: u64,
    /// A call that failed may have moved a part of its data, so no later one can follow it.
    error: Option<Error>,
}

impl History {
    #[inline]
    fn note(&mut self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| self.error = Some(error.clone()))
    }
}

#[derive(Default)]
struct CollectiveState {
    history: History,
    steps: u64,
    outgoing: Vec<End>,
    incoming: Vec<End>,
    scratch: Vec<u8>,
}

impl Engine {
    /// Returns once every rank has come this far.
    pub fn start(team: Arc<Team>, plane: Plane, config: &Config) -> Result<Self> {
        let lanes = || (0..team.size).map(|_| Lane::default()).collect();
        let is_linked = team.spans_machines() || !config.algorithms.leave_the_choice_open();
        let mut engine = Self {
            plane,
            protocols: config.protocols,
            collective_limits: config.collective_thresholds.or(COLLECTIVE_LIMITS),
            message_limits: config.message_thresholds.or(MESSAGE_LIMITS),
            linked: is_linked.then(|| (config.algorithms, team.roster.by_machine())),
            collectives: Lane::default(),
            sends: lanes(),
            receives: lanes(),
            crowded: true,
            team,
        };
        engine.crowded = crowding::is_crowded(&engine)?;
        let (collectives, messages) = (engine.collective_limits, engine.message_limits);
        info!(
            Subsystem::Tuning,
            "host thresholds: collectives {collectives}; send and recv {messages}"
        );
        Ok(engine)
    }

    pub fn pace(&self) -> Pace {
        Pace::new(self.crowded)
    }

    /// Runs one call to its end.
    ///
    /// # Safety
    /// The call is validated, and its buffers are host memory of the lengths it implies.
    #[inline]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        let pace = self.pace();
        // SAFETY: the caller's promise.
        executor::block_on(&pace, unsafe { self.perform(call, &pace) })
    }

    /// Every rank's `own` value, in rank order, as a part of the communicator's start.
    pub fn exchange<T: bytemuck::Pod>(&self, own: &T) -> Result<Vec<T>> {
        self.exchange_in(Whole { signature: Signature::INIT, begins: false }, own)
    }

    pub fn exchange_in<T: bytemuck::Pod>(&self, whole: Whole, own: &T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.team.size];
        let (send, recv) = (std::ptr::from_ref(own).cast(), all.as_mut_ptr().cast());
        let call = Call::new(Operation::AllGather, send, recv, size_of::<T>(), DataType::Uint8);
        // SAFETY: `own` is one value and `all` has one for each rank.
        unsafe { self.run(&Call { part_of: Some(whole), ..call }) }?;
        Ok(all)
    }

    /// # Safety
    /// As for [`Self::run`], until the future ends.
    #[inline]
    pub async unsafe fn perform(&self, call: &Call, pace: &Pace) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (call.operation, call.factor) {
                (Operation::Send { peer } | Operation::Recv { peer }, _) => {
                    self.transfer(call, pace, peer).await
                }
                (_, None) => self.collect(call, pace).await,
                (_, Some(factor)) => Box::pin(self.collect_multiplied(call, pace, factor)).await,
            }
        }
    }

    #[inline]
    fn begin<'a>(
        &'a self,
        call: &'a Call,
        pace: &'a Pace,
        history: &mut History,
        limits: Limits,
    ) -> Result<Task<'a>> {
        self.team.check()?;
        if let Some(error) = &history.error {
            return Err(error.clone());
        }
        history.calls += u64::from(call.begins());
        let protocol = self.protocols.choose(call.operation, call.bytes(), limits);
        Ok(Task {
            team: &self.team,
            plane: self.plane,
            pace,
            call,
            signature: call.signature(),
            number: history.calls,
            protocol,
        })
    }

    async unsafe fn transfer(&self, call: &Call, pace: &Pace, peer: usize) -> Result<()> {
        let is_send = matches!(call.operation, Operation::Send { .. });
        let mut turn = if is_send { &self.sends[peer] } else { &self.receives[peer] }.enter().await;
        let (history, end) = turn.state();
        let task = self.begin(call, pace, history, self.message_limits)?;
        match self.team.place(peer) {
            Some(_) => call.log(self.team.rank, task.protocol, "shared memory"),
            None => call.log(self.team.rank, Protocol::Simple, "TCP"),
        }
        // SAFETY: the promise of `perform`'s caller.
        history.note(unsafe {
            match is_send {
                true => end.send(&task, peer, call.send, call.bytes()).await,
                false => end.receive(&task, peer, call.recv, call.bytes()).await,
            }
        })
    }

    #[inline]
    async unsafe fn collect(&self, call: &Call, pace: &Pace) -> Result<()> {
        let (rank, size) = (self.team.rank, self.team.size);
        let mut turn = self.collectives.enter().await;
        let CollectiveState { history, steps, outgoing, incoming, scratch } = turn.state();
        let task = &self.begin(call, pace, history, self.collective_limits)?;
        self.team.enter(self.plane, task.number);
        let Some((algorithms, order)) = &self.linked else {
            call.log(rank, task.protocol, "shared memory");
            // SAFETY: the promise of `perform`'s caller.
            return history
                .note(unsafe { shared::run(&mut shared::Steps::new(task, steps, scratch)).await });
        };
        let algorithm = linked::choose(call, size, algorithms);
        let links = if self.team.spans_machines() {
            "shared memory, and Simple via TCP"
        } else {
            "shared memory"
        };
        call.log(rank, task.protocol, format_args!("{links}, algorithm {algorithm}"));
        outgoing.resize_with(size, End::default);
        incoming.resize_with(size, End::default);
        let mut links = Links { task, call, rank, size, order, outgoing, incoming, scratch };
        // SAFETY: as above. The box keeps this large future out of the small calls' way.
        history.note(Box::pin(unsafe { links.run(algorithm) }).await)
    }

    async unsafe fn collect_multiplied(
        &self,
        call: &Call,
        pace: &Pace,
        factor: Factor,
    ) -> Result<()> {
        let bytes = call.operation.blocks(self.team.rank, self.team.size).0 * call.bytes();
        let mut spare = Vec::<u8>::new();
        let products = match call.operation {
            Operation::AllReduce { .. } => call.recv,
            _ => {
                let no_memory = |why| {
                    self.team.fail(Error::new(
                        crate::ErrorKind::System,
                        format!("pre-multiplying {bytes} bytes: {why}"),
                    ))
                };
                spare.try_reserve_exact(bytes).map_err(no_memory)?;
                spare.as_mut_ptr()
            }
        };
        // SAFETY: the promise of `perform`'s caller, and `products` is as long as the input.
        unsafe {
            let factor = match &factor {
                Factor::Value(value) => value.as_ptr(),
                Factor::At(address) => address.cast(),
            };
            reduction::multiply(call.datatype, factor, call.send, products, bytes);
            self.collect(&Call { send: products, ..*call }, pace).await
        }
    }
}

/// Runs calls side by side. Those that share a lane keep their order.
///
/// # Safety
/// As for [`Engine::run`], for each call.
pub(crate) unsafe fn run_together(calls: &[(&Engine, Call)]) -> Result<()> {
    if let [(engine, call)] = calls {
        // SAFETY: the caller's promise.
        return unsafe { engine.run(call) };
    }
    let pace = &Pace::new(calls.iter().any(|(engine, _)| engine.crowded));
    let lane_of =
        |(engine, call): &(&Engine, Call)| (std::ptr::from_ref(*engine), call.operation.lane());
    let mut by_lane = calls.to_vec();
    by_lane.sort_by_key(lane_of);
    let queues = by_lane.chunk_by(|a, b| lane_of(a) == lane_of(b)).map(|queue| async move {
        for (engine, call) in queue {
            // SAFETY: the caller's promise.
            unsafe { engine.perform(call, pace) }.await?;
        }
        Ok(())
    });
    block_on_all(pace, queues)
}

/// Copies bytes, unless an in-place call has them there already.
///
/// # Safety
/// Both ranges are valid, and either equal or disjoint. The pointers of empty ones may be null.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if bytes > 0 && from != to {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
    }
}
