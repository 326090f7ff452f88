//! The GPU back end. A call is a kernel on the caller's stream; the ranks' kernels find each other
//! through GPU memory, so no host thread waits and graphs replay.

mod arenas;
mod compile;
mod driver;
mod kernel_set;
mod layout;
mod order;
mod plan;
mod watchdog;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::team::Team;
use crate::{Call, Config, Error, ErrorKind, Operation, ReduceOp, Result, host};
use arenas::{Arena, Mapping, Mappings};
use driver::{Context, Stream};
use kernel_set::KernelSet;
use layout::{Args, MAX_RANKS, Path, STAGING_BYTES};
use order::Order;
use plan::Planner;
use watchdog::Watchdog;

pub(crate) fn is_present() -> Result<bool> {
    driver::device_count().map(|count| count > 0)
}

pub(crate) fn current_ordinal() -> Option<usize> {
    is_present().ok()?.then(driver::current_ordinal).flatten()
}

/// Checks what only this back end requires of a call, and returns its reduction.
pub(crate) fn validate(call: &Call) -> Result<ReduceOp> {
    let Operation::AllReduce { op } = call.operation else {
        let message = format!("{}: the cuda back end has only all_reduce", call.operation.name());
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    if call.count > 0 && !(call.send.addr() | call.recv.addr()).is_multiple_of(call.datatype.size())
    {
        return Err(call.invalid(format!("a buffer is not aligned for one {}", call.datatype)));
    }
    Ok(op)
}

/// What ranks tell each other before they allocate.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Card {
    gpu: [u8; 16],
    multiprocessors: u32,
    low_latency: u32,
}

pub(crate) struct Engine {
    team: Arc<Team>,
    kernels: &'static KernelSet,
    planner: Planner,
    path: Path,
    /// The part of the kernels' arguments that never changes.
    args: Args,
    order: Mutex<Order>,
    _watchdog: Watchdog,
    arena: Arc<Arena>,
    // Last, so that it holds the last references.
    mappings: Mappings,
}

impl Engine {
    pub fn start(team: &Arc<Team>, host: &host::Engine, config: &Config) -> Result<Self> {
        if team.size > MAX_RANKS {
            let message =
                format!("the cuda back end takes up to {MAX_RANKS} ranks, not {}", team.size);
            return Err(Error::argument(message));
        }
        let context = Context::open(config.device.or_else(current_ordinal).unwrap_or(0))?;
        let (path, planner) = agree_on_plan(team, host, &context, config)?;
        arenas::free_retired();
        let kernels = KernelSet::shared(&context, path)?;
        let staging_offset = layout::staging_offset(team.size, planner.max_blocks);
        let staging = if path == Path::Staged { STAGING_BYTES } else { 0 };
        let arena = Arena::new(&context, staging_offset + staging, staging_offset)?;
        let mappings = Mappings::new(team, host, &arena)?;
        let args = Args {
            send: 0,
            recv: 0,
            count: 0,
            signature: 0,
            op: 0,
            timeout_ns: team.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            staging_offset: staging_offset as u64,
            status: arena.status.address,
            rank: team.rank as u32,
            ranks: team.size as u32,
            arenas: std::array::from_fn(|rank| mappings.get(rank).map_or(0, Mapping::address)),
        };
        let order = Mutex::new(Order::new(&context)?);
        let _watchdog = Watchdog::start(team.clone(), arena.clone())?;
        // No kernel may spin while a peer still allocates or loads: those can wait for it.
        host.exchange(&0u8)?;
        Ok(Self {
            team: team.clone(),
            kernels,
            planner,
            path,
            args,
            order,
            _watchdog,
            mappings,
            arena,
        })
    }

    pub fn ordinal(&self) -> usize {
        self.arena.memory.context.ordinal
    }

    pub fn check(&self) -> Result<()> {
        watchdog::check(&self.team, &self.arena.status)
    }

    pub fn stop(&self) {
        self.arena.status.stop.store(1, Ordering::Release);
    }

    /// Two ranks on one stream would wait for each other until the timeout.
    pub fn check_can_run_beside(
        &self,
        call: &Call,
        other: &Self,
        others_call: &Call,
    ) -> Result<()> {
        let is_peer = self.team.rank != other.team.rank
            && matches!(self.mappings.get(other.team.rank), Some(Mapping::Local(arena)) if Arc::ptr_eq(arena, &other.arena));
        if is_peer && self.ordinal() == other.ordinal() && call.stream == others_call.stream {
            let (first, second) = (other.team.rank, self.team.rank);
            return Err(call.invalid(format!(
                "ranks {first} and {second} share a GPU, so they need separate streams"
            )));
        }
        Ok(())
    }

    fn order(&self) -> MutexGuard<'_, Order> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for [`Communicator::submit`](crate::Communicator::submit), with a validated call.
    pub unsafe fn launch(&self, call: &Call) -> Result<()> {
        self.check()?;
        let mut args =
            Args { signature: call.signature().0, op: validate(call)? as u32, ..self.args };
        let longest = if self.path == Path::Staged { STAGING_BYTES } else { usize::MAX };
        let entered = self.arena.memory.context.enter()?;
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::new(call.stream.unwrap_or_default(), &entered) };
        let launch_pieces = || {
            for piece in call.pieces(longest) {
                let plan = self.planner.all_reduce(piece.len());
                let kernel = self.kernels.get(plan.protocol, call.datatype);
                args.send = (call.send.addr() + piece.start) as u64;
                args.recv = (call.recv.addr() + piece.start) as u64;
                args.count = (piece.len() / call.datatype.size()) as u64;
                // SAFETY: the piece lies in the caller's buffers, and the arenas outlive the kernel.
                unsafe {
                    stream.launch(
                        kernel,
                        plan.blocks,
                        plan.threads,
                        self.kernels.starts_early,
                        &args,
                    )
                }?;
            }
            Ok(())
        };
        // The peers' kernels are waiting for one that will not come.
        self.order().in_turn(&stream, launch_pieces).map_err(|error| self.team.fail(error))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // An error here is a broken context, in which no kernel runs any more.
        let _ = self.order().wait_for_eager_work();
    }
}

fn agree_on_plan(
    team: &Team,
    host: &host::Engine,
    context: &Context,
    config: &Config,
) -> Result<(Path, Planner)> {
    let own = Card {
        gpu: context.uuid()?,
        multiprocessors: context.multiprocessors()? as u32,
        low_latency: config.low_latency.into(),
    };
    let cards = host.exchange(&own)?;
    let one_context =
        team.peers().all(|peer| team.shares_process_with(peer) && cards[peer].gpu == own.gpu);
    let budget = |card: &Card| {
        let sharers = cards.iter().filter(|other| other.gpu == card.gpu).count();
        plan::block_budget(card.multiprocessors as usize, sharers)
    };
    let max_blocks = cards.iter().map(budget).min().unwrap_or(1);
    let low_latency = cards.iter().all(|card| card.low_latency == 1);
    let path = if one_context { Path::Direct } else { Path::Staged };
    Ok((path, Planner::new(team.size, max_blocks, path, low_latency)))
}
