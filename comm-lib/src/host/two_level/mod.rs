//! The collectives for ranks that cannot all take part in one step: those on several nodes, very
//! many on one, and GPUs without peer access. They run on host memory, or on a [`Device`].
//!
//! The ranks form [`Groups`], whose members read each other's memory. Member `i` of every group is
//! on rail `i`, along which it carries its share of the data in messages. A large call is cut into
//! pieces, which take turns on a few [`Lane`]s. So one piece is copied or reduced while another is
//! on the network.
//!
//! Every call opens on the first lane, with a step in each group and a message from each group's
//! first rank to that of the group before. So ranks that disagree see each other's signatures. No
//! rank finishes a call before all have entered it.

mod circulant;
mod copies;
mod direct;
mod groups;
mod lane;
mod reductions;
mod shares;
mod small;
mod tree;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::device::{Buffer, Device, MAX_SOURCES};
use super::executor::{all, block_on};
use super::task::Task;
use super::{Backoff, HostCall};
use crate::health::{CommState, Domain};
use crate::os::helpers::Helpers;
use crate::os::lock;
use crate::os::memory::{Mapping, Output, anonymous_file};
use crate::transport::shm::StepSlots;
use crate::transport::{MemoryRegistration, Transports};
use crate::tuning::two_level::{self as tuning, Algorithm, Capacity, Plan};
use crate::{Algorithms, Error, ErrorKind, Operation, Result, log};
pub(crate) use groups::Groups;
use lane::{Lane, LaneState};

pub(super) struct TwoLevel {
    pub groups: Groups,
    /// Of this rank's group.
    slots: StepSlots,
    algorithms: Algorithms,
    helpers: Helpers,
}

/// What lasts from one collective to the next.
#[derive(Default)]
pub(super) struct State {
    lanes: Vec<LaneState>,
    /// For calls on host memory.
    scratch: Option<(MemoryRegistration, Arc<Mapping>)>,
}

/// What the lanes of one call have in common.
#[derive(Clone, Copy)]
struct Context<'a> {
    level: &'a TwoLevel,
    transports: &'a Transports,
    device: Option<&'a dyn Device>,
    capacity: Capacity,
    plan: Plan,
}

impl TwoLevel {
    pub fn new(
        comm: &CommState,
        domain: Domain,
        groups: Groups,
        algorithms: Algorithms,
    ) -> Result<Self> {
        let first = comm.local_rank(groups.member(0)).expect("a group is on one node");
        Ok(Self {
            slots: StepSlots::map(comm, domain, first, groups.size)?,
            groups,
            algorithms,
            helpers: Helpers::default(),
        })
    }

    pub async fn run(
        &self,
        task: &Task<'_>,
        transports: &Transports,
        state: &mut State,
        device: Option<&dyn Device>,
    ) -> Result<()> {
        let capacity = if device.is_some() { tuning::GPU } else { tuning::HOST };
        let most_sources = if device.is_some() { MAX_SOURCES } else { usize::MAX };
        let plan = capacity.plan(task.call, self.groups.shape(), &self.algorithms, most_sources);
        let network =
            if task.comm.is_multi_node() { transports.network.name() } else { "no network" };
        let memory = if device.is_some() { "the proxy" } else { "shared memory" };
        let route = format_args!("{memory} and {network}, algorithm {:?}", plan.algorithm);
        log::route(task.call, task.comm.rank, task.protocol, route);

        let scratch = match (device, &mut state.scratch) {
            (Some(device), _) => device.scratch(),
            (None, Some((_, mapping))) => mapping.view(),
            (None, none) => {
                let new =
                    new_scratch(transports, capacity).map_err(|error| task.comm.fail(error))?;
                none.insert(new).1.view()
            }
        };
        state.lanes.resize_with(state.lanes.len().max(plan.lanes), LaneState::default);
        let context = Context { level: self, transports, device, capacity, plan };
        let lanes = &mut state.lanes[..plan.lanes];
        let result = context.run(task, lanes, scratch).await;
        result.inspect_err(|_| lanes.iter_mut().for_each(LaneState::cancel))
    }
}

fn new_scratch(
    transports: &Transports,
    capacity: Capacity,
) -> Result<(MemoryRegistration, Arc<Mapping>)> {
    let bytes = capacity.scratch_bytes();
    let mapping = Arc::new(Mapping::new(&anonymous_file(bytes)?, 0, bytes)?);
    Ok((transports.network.register(&mapping)?, mapping))
}

impl Context<'_> {
    async fn run(
        self,
        task: &Task<'_>,
        lanes: &mut [LaneState],
        scratch: Output<'_>,
    ) -> Result<()> {
        if self.plan.algorithm == Algorithm::Bruck {
            return small::run(&mut Lane::new(self, task, 0, &mut lanes[0], scratch)).await;
        }
        if self.plan.needs_barrier {
            small::barrier(&mut Lane::new(self, task, 0, &mut lanes[0], scratch)).await?;
        }
        let threads = self.device.map_or(1, |device| device.threads().min(self.plan.most_threads));
        match self.device.filter(|_| threads > 1) {
            Some(device) => self.run_on_threads(device, task, lanes, threads),
            None => self.run_lanes(task, lanes.iter_mut().enumerate(), scratch).await,
        }
    }

    /// One core cannot fill a fast network with TCP. The caller is the proxy's thread, which may
    /// block.
    fn run_on_threads(
        self,
        device: &dyn Device,
        task: &Task,
        lanes: &mut [LaneState],
        threads: usize,
    ) -> Result<()> {
        let Task { comm, domain, signature, number, protocol, .. } = *task;
        let mut shares = Vec::from_iter((0..threads).map(|_| Vec::new()));
        lanes
            .iter_mut()
            .enumerate()
            .for_each(|(index, lane)| shares[index % threads].push((index, lane)));
        let shares = Vec::from_iter(shares.into_iter().map(|lanes| Mutex::new((lanes, None))));
        let run_share = |thread: usize| {
            let (backoff, call) = (&Backoff::new(true), &HostCall::without_buffers(device.call()));
            let task = Task { comm, domain, backoff, call, signature, number, protocol };
            let (lanes, result) = &mut *lock(&shares[thread]);
            *result =
                Some(block_on(backoff, self.run_lanes(&task, lanes.drain(..), device.scratch())));
        };
        self.level.helpers.run(threads, &run_share).map_err(|error| comm.fail(error))?;
        let panicked =
            || Err(comm.fail(Error::new(ErrorKind::Internal, "a helper thread panicked")));
        shares.iter().try_for_each(|share| lock(share).1.take().unwrap_or_else(panicked))
    }

    async fn run_lanes<'s>(
        self,
        task: &Task<'_>,
        lanes: impl Iterator<Item = (usize, &'s mut LaneState)>,
        scratch: Output<'_>,
    ) -> Result<()> {
        let lanes = lanes.map(|(index, state)| async move {
            let lane = &mut Lane::new(self, task, index, state, scratch);
            for piece in
                task.call.pieces(self.plan.piece_bytes).skip(index).step_by(self.plan.lanes)
            {
                run_piece(lane, piece).await?;
                lane.finish_jobs().await?;
            }
            // A rank may exit after this call, so its peers must have finished with its GPU memory.
            if self.device.is_some() { lane.step().await } else { Ok(()) }
        });
        all(task.backoff, lanes).await
    }
}

/// `piece` is a range of the call's count, in bytes.
async fn run_piece(lane: &mut Lane<'_>, piece: Range<usize>) -> Result<()> {
    match lane.call.operation {
        Operation::AllReduce { .. } => reductions::all_reduce(lane, piece).await,
        Operation::Reduce { root, .. } => reductions::reduce(lane, piece, root).await,
        Operation::ReduceScatter { .. } => reductions::reduce_scatter(lane, piece).await,
        Operation::Broadcast { root } => copies::broadcast(lane, piece, root).await,
        Operation::AllGather => copies::all_gather(lane, piece).await,
        _ => direct::run(lane, piece).await,
    }
}

/// The reduction of some ranks' elements, in host memory.
#[derive(Clone, Copy)]
struct Partial<'a> {
    data: Buffer<'a>,
    /// For an average of floats, their sum has been divided by this, so that it cannot overflow. It
    /// is a power of two, and so costs no precision.
    scale: usize,
}
