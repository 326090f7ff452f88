//! The proxy thread: it waits for a kernel to start, and runs that kernel's operation.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::fifo::RunningKernel;
use super::memory::ProxyMemory;
use crate::gpu::order::GraphLifetime;
use crate::gpu::stream::StreamCall;
use crate::gpu::warn_that_stream_is_held;
use crate::health::CommState;
use crate::host::{self, Backoff};
use crate::os::lock;
use crate::os::memory::Output;
use crate::tuning::gpu::PROXY_MESSAGE_CHUNK_BYTES;
use crate::{Operation, Result};

/// A kernel cannot wake a thread. So while one is queued, or a graph could launch one, the thread
/// polls: without a pause for this long, and then with pauses of a fraction of the time so far.
const BUSY_POLL_TIME: Duration = Duration::from_millis(2);
const PAUSE_FRACTION: u32 = 64;
const LONGEST_PAUSE: Duration = Duration::from_millis(4);
/// A launch ends it.
const SLEEP: Duration = Duration::from_secs(3600);

/// One collective, or sends and receives that are sorted by queue.
#[derive(Clone)]
pub(super) struct ProxyOp {
    pub calls: Vec<StreamCall>,
    pub blocks: usize,
    /// Each launch of a graph posts the same id again, so the operation is kept that long.
    pub graph: Option<GraphLifetime>,
}

#[derive(Default)]
struct Ops {
    last_id: u64,
    by_id: HashMap<u64, ProxyOp>,
    /// An operation that showed at the last poll that a kernel may come.
    awaited: u64,
}

impl Ops {
    fn may_start(&mut self) -> bool {
        let is_live = |op: &ProxyOp| op.graph.as_ref().is_none_or(|graph| graph.strong_count() > 0);
        if !self.by_id.get(&self.awaited).is_some_and(is_live) {
            self.by_id.retain(|_, op| is_live(op));
            self.awaited = self.by_id.keys().max().copied().unwrap_or(0);
        }
        !self.by_id.is_empty()
    }
}

pub(super) struct ProxyState {
    pub comm: Arc<CommState>,
    pub host: host::Engine,
    pub memory: ProxyMemory,
    pub threads: usize,
    ops: Mutex<Ops>,
}

impl ProxyState {
    pub fn new(
        comm: Arc<CommState>,
        memory: ProxyMemory,
        host: host::Engine,
        threads: usize,
    ) -> Self {
        Self { comm, host, memory, threads, ops: Mutex::default() }
    }

    /// Returns the id that the operation's kernel must post.
    pub fn add(&self, op: ProxyOp) -> u64 {
        let ops = &mut *lock(&self.ops);
        ops.last_id += 1;
        ops.by_id.insert(ops.last_id, op);
        ops.last_id
    }

    fn take_started(&self) -> Option<ProxyOp> {
        let op_id = &self.memory.pinned.mailbox.op_id;
        let id = Some(op_id.load(Ordering::Acquire)).filter(|id| *id != 0)?;
        op_id.store(0, Ordering::Relaxed);
        let ops = &mut lock(&self.ops).by_id;
        match ops.get(&id)? {
            op if op.graph.is_some() => Some(op.clone()),
            _ => ops.remove(&id),
        }
    }

    /// Runs the operation whose kernel has started, if any. Returns the time until the next poll.
    pub fn progress(&self, idle_since: &mut Option<Instant>) -> Duration {
        if let Some(op) = self.take_started() {
            *idle_since = None;
            // The other queues, and all later calls, are held with a failed one. So the rank leaves.
            if let Err(error) = self.run_op(&op).map_err(|error| self.comm.fail_and_leave(error))
                && !self.comm.was_aborted()
            {
                warn_that_stream_is_held(&self.comm, &error);
            }
            return Duration::ZERO;
        }
        let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle < BUSY_POLL_TIME {
            std::thread::yield_now();
            return Duration::ZERO;
        }
        if self.memory.pinned.mailbox.stop.load(Ordering::Relaxed) != 0
            || !lock(&self.ops).may_start()
        {
            *idle_since = None;
            return SLEEP;
        }
        LONGEST_PAUSE.min(idle / PAUSE_FRACTION)
    }

    fn run_op(&self, op: &ProxyOp) -> Result<()> {
        let kernel = RunningKernel::new(self, op.calls[0], op.blocks);
        match op.calls[0].operation.peer() {
            Some(_) => self.send_and_receive(&kernel, &op.calls)?,
            None => self.host.run_on(&kernel)?,
        }
        kernel.end()
    }

    /// Queues to and from other groups take turns with the scratch memory, by the distance from the
    /// sender to the receiver. So both ends of the nearest unfinished one always have their turn.
    fn send_and_receive(&self, kernel: &RunningKernel, calls: &[StreamCall]) -> Result<()> {
        let (rank, size, backoff) = (self.comm.rank, self.comm.size, &self.host.backoff());
        let (mut with_rings, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        for queue in calls.chunk_by(|a, b| a.operation.queue() == b.operation.queue()) {
            match queue[0].operation {
                Operation::Send { peer } | Operation::Recv { peer }
                    if self.host.has_ring_with(peer) =>
                {
                    with_rings.push(RefCell::new(vec![(0, queue)]))
                }
                Operation::Send { peer } => sends.push(((peer + size - rank) % size, queue)),
                Operation::Recv { peer } => receives.push(((rank + size - peer) % size, queue)),
                _ => unreachable!("a collective is an operation of its own"),
            }
        }
        let directions = [sends, receives].map(|mut queues| {
            queues.sort_by_key(|(distance, _)| std::cmp::Reverse(*distance));
            RefCell::new(queues)
        });
        let (scratch, staging_bytes) =
            (self.memory.pinned.scratch.view(), 2 * PROXY_MESSAGE_CHUNK_BYTES);
        let at_once = scratch.len() / staging_bytes / directions.len();
        let staged = directions.iter().enumerate().flat_map(|(direction, queues)| {
            let parts = 0..at_once.min(queues.borrow().len());
            parts
                .map(move |part| (queues, scratch.block(direction * at_once + part, staging_bytes)))
        });
        let workers = with_rings.iter().map(|queue| (queue, Output::EMPTY)).chain(staged);
        let workers =
            workers.map(|(queues, staging)| self.work_through(kernel, queues, staging, backoff));
        host::block_on(backoff, host::all(backoff, workers))
    }

    /// Takes queues from the end of `queues` until none is left.
    async fn work_through(
        &self,
        kernel: &RunningKernel<'_>,
        queues: &RefCell<Vec<(usize, &[StreamCall])>>,
        staging: Output<'_>,
        backoff: &Backoff,
    ) -> Result<()> {
        for call in std::iter::from_fn(|| queues.borrow_mut().pop()).flat_map(|(_, queue)| queue) {
            let result = self.host.send_or_recv_on(kernel, call, staging, backoff).await;
            // Leaving now ends the other queues' waits.
            result.map_err(|error| self.comm.fail_and_leave(error))?;
        }
        Ok(())
    }
}
