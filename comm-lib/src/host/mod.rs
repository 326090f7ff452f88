//! The host back end: operations over shared memory.
//!
//! Each operation is a future that yields where it would wait for a peer. One thread can
//! therefore drive a whole group, even one that holds several ranks of a communicator.

mod collectives;
mod executor;
mod lane;
mod point_to_point;
mod reduction;
mod steps;
mod wait;

use std::sync::Arc;

use crate::team::Team;
use crate::{Call, Operation, Result};
use executor::Pace;
use lane::Lane;
use wait::Waiter;

pub(crate) struct Engine {
    team: Arc<Team>,
    collectives: Lane,
    sends: Vec<Lane>,
    receives: Vec<Lane>,
    /// With more ranks than cores, spinning only keeps the awaited rank off its core.
    crowded: bool,
}

impl Engine {
    pub fn new(team: Arc<Team>) -> Self {
        let lanes = || (0..team.size).map(|_| Lane::default()).collect();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            collectives: Lane::default(),
            sends: lanes(),
            receives: lanes(),
            crowded: team.size > cores,
            team,
        }
    }

    /// Runs one call to its end.
    ///
    /// # Safety
    /// The call is validated, and its buffers are host memory of the lengths it implies.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        let pace = Pace::new(self.crowded);
        // SAFETY: the caller's promise.
        executor::block_on(&pace, unsafe { self.perform(call, &pace) })
    }

    /// Every rank's `own` value, in rank order.
    pub fn exchange<T: bytemuck::Pod>(&self, own: &T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.team.size];
        let (send, recv) = (std::ptr::from_ref(own).cast(), all.as_mut_ptr().cast());
        let call =
            Call::new(Operation::AllGather, send, recv, size_of::<T>(), crate::DataType::Uint8);
        // SAFETY: `own` is one value and `all` has one for each rank.
        unsafe { self.run(&call) }?;
        Ok(all)
    }

    /// Makes the user's first collective call #1, whatever joining took.
    pub fn restart_numbering(&self) {
        self.collectives.restart_numbering();
    }

    fn lane(&self, call: &Call) -> &Lane {
        match call.operation {
            Operation::Send { peer } => &self.sends[peer],
            Operation::Recv { peer } => &self.receives[peer],
            _ => &self.collectives,
        }
    }

    /// # Safety
    /// As for [`Self::run`], until the future ends.
    async unsafe fn perform(&self, call: &Call, pace: &Pace) -> Result<()> {
        let mut turn = self.lane(call).enter().await;
        self.team.check()?;
        let waiter = Waiter { team: &self.team, pace, call, number: turn.number };
        let position = &mut turn.position;
        // SAFETY: the caller's promise, and the turn keeps other threads off this lane's memory.
        unsafe {
            match call.operation {
                Operation::Send { peer } => point_to_point::send(&waiter, position, peer).await,
                Operation::Recv { peer } => point_to_point::recv(&waiter, position, peer).await,
                _ => collectives::run(&mut steps::Steps::new(&waiter, position)).await,
            }
        }
    }
}

/// Runs calls side by side. Those that share a lane keep their order.
///
/// # Safety
/// As for [`Engine::run`], for each call.
pub(crate) unsafe fn run_together(calls: &[(&Engine, Call)]) -> Result<()> {
    let pace = &Pace::new(calls.iter().any(|(engine, _)| engine.crowded));
    let lane_of = |(engine, call): &(&Engine, Call)| std::ptr::from_ref(engine.lane(call));
    let mut by_lane = calls.to_vec();
    by_lane.sort_by_key(lane_of);
    let queues = by_lane.chunk_by(|a, b| lane_of(a) == lane_of(b)).map(|queue| async move {
        for (engine, call) in queue {
            // SAFETY: the caller's promise.
            unsafe { engine.perform(call, pace) }.await?;
        }
        Ok(())
    });
    executor::block_on_all(pace, queues)
}
