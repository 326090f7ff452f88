//! GPU calls through the host back end, for ranks on several nodes or without peer access.
//!
//! When the stream reaches a call's kernel, the kernel posts the call's id in a mailbox. The proxy
//! thread then has that kernel copy the input to host memory a piece at a time, runs each piece as
//! a host call, and has the output copied back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use try_lock::TryLock;

use super::device::Pinned;
use super::driver::Scheduling;
use super::jit::KernelSet;
use super::layout::{Copy2d, PROXY_BLOCKS, ProxyArgs, ProxyMailbox};
use super::stream::{Stream, StreamCall};
use super::{Init, warn_that_stream_is_held};
use crate::collective::ParentCall;
use crate::health::{CommState, Domain};
use crate::host::{self, Backoff, HostCall};
use crate::os::lock;
use crate::os::memory::{Output, SharedBytes};
use crate::os::thread::BackgroundThread;
use crate::tuning::gpu::{Grid, MAX_THREADS};
use crate::{Call, Error, ErrorKind, Factor, Operation, Result};

const BOUNCE_BYTES: usize = 8 << 20;
/// After this long without a started kernel, the thread polls only at an interval.
const BUSY_POLL_TIME: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The bounce buffers come first, so that they are aligned to a page.
#[repr(C)]
#[derive(bytemuck::Zeroable)]
struct ProxyMemory {
    input: SharedBytes<BOUNCE_BYTES>,
    output: SharedBytes<BOUNCE_BYTES>,
    mailbox: ProxyMailbox,
    factor: SharedBytes<8>,
}

/// One collective, or sends and receives that are sorted by queue.
#[derive(Clone)]
struct ProxyOp {
    calls: Vec<StreamCall>,
    /// Each launch of a graph posts the same id again, so the operation is kept.
    is_captured: bool,
}

struct ProxyState {
    comm: Arc<CommState>,
    host: host::Engine,
    memory: Arc<Pinned<ProxyMemory>>,
    ops: Mutex<HashMap<u64, ProxyOp>>,
    /// The mailbox holds one request at a time.
    mailbox_lock: TryLock<()>,
}

pub(super) struct Proxy {
    thread: BackgroundThread,
    state: Arc<ProxyState>,
    kernels: &'static KernelSet,
    last_op_id: AtomicU64,
}

impl Proxy {
    pub fn start(Init { gpu, comm, host, config, deferred, .. }: &mut Init) -> Result<Self> {
        let kernels = KernelSet::shared(gpu, None)?;
        let state = Arc::new(ProxyState {
            comm: comm.clone(),
            memory: deferred.keep(Pinned::zeroed(gpu)?),
            host: host::Engine::start(
                comm.clone(),
                Domain::Stream,
                host.transports.network.clone(),
                config,
            )?,
            ops: Mutex::default(),
            mailbox_lock: TryLock::default(),
        });
        let (shared, mut idle_since) = (state.clone(), None);
        let thread =
            BackgroundThread::start(c"comm-proxy", move || shared.progress(&mut idle_since))?;
        Ok(Self { thread, state, kernels, last_op_id: AtomicU64::new(0) })
    }

    /// Ends the kernels. Until then, the kernel of a failed call holds its stream.
    pub fn release(&self) {
        self.state.memory.mailbox.stop.store(1, Ordering::Release);
    }

    pub fn launch(&self, stream: &Stream, calls: Vec<StreamCall>) -> Result<()> {
        let op_id = self.last_op_id.fetch_add(1, Ordering::Relaxed) + 1;
        let op = ProxyOp { calls, is_captured: stream.capture()?.is_some() };
        lock(&self.state.ops).insert(op_id, op);
        self.thread.wake();
        let mailbox = self.state.memory.address_of(&self.state.memory.mailbox);
        let grid = Grid { blocks: PROXY_BLOCKS, threads: MAX_THREADS };
        stream.launch(
            &self.kernels.proxy_copy,
            grid,
            Scheduling::default(),
            &ProxyArgs { mailbox, op_id },
        )
    }
}

impl ProxyState {
    /// Runs the operation whose kernel has started, if any. Returns the time until the next poll.
    fn progress(&self, idle_since: &mut Option<Instant>) -> Duration {
        let mailbox = &self.memory.mailbox;
        let op_id = mailbox.op_id.load(Ordering::Acquire);
        let mut ops = lock(&self.ops);
        let Some(op) = ops.get(&op_id).cloned() else {
            if ops.is_empty() || mailbox.stop.load(Ordering::Relaxed) != 0 {
                *idle_since = None;
                return Duration::from_secs(1);
            }
            let is_busy = idle_since.get_or_insert_with(Instant::now).elapsed() < BUSY_POLL_TIME;
            return if is_busy { Duration::ZERO } else { POLL_INTERVAL };
        };
        if !op.is_captured {
            ops.remove(&op_id);
        }
        drop(ops);
        *idle_since = None;
        mailbox.op_id.store(0, Ordering::Relaxed);
        if let Err(error) = self.run_op(&op.calls)
            && !self.comm.was_aborted()
        {
            warn_that_stream_is_held(&self.comm, &error);
        }
        Duration::ZERO
    }

    fn run_op(&self, calls: &[StreamCall]) -> Result<()> {
        let backoff = &self.host.backoff();
        let queues = calls.chunk_by(|a, b| a.operation.queue() == b.operation.queue());
        let queues = queues.map(|queue| async move {
            for call in queue {
                // The other queues, and all later calls, are held with this one. So the rank leaves.
                self.run_call(call, backoff)
                    .await
                    .map_err(|error| self.comm.fail_and_leave(error))?;
            }
            Ok(())
        });
        host::block_on_all(backoff, queues)?;
        self.memory.mailbox.is_done.store(1, Ordering::Relaxed);
        self.memory.mailbox.serial.fetch_add(1, Ordering::Release);
        Ok(())
    }

    async fn run_call(&self, call: &Call, backoff: &Backoff) -> Result<()> {
        let (memory, size) = (&self.memory, self.comm.size);
        let (blocks_in, blocks_out) = call.operation.blocks(self.comm.rank, size);
        let has_one_block = matches!(
            call.operation,
            Operation::AllReduce { .. } | Operation::Broadcast { .. } | Operation::Reduce { .. }
        );
        let longest =
            if has_one_block { BOUNCE_BYTES } else { BOUNCE_BYTES / size.next_power_of_two() };
        // Sends and receives run concurrently, so each peer has its own part of the bounce buffers.
        let start = call.operation.peer().unwrap_or(0) * longest;
        let on_gpu = |view: Output| memory.address_of(view.input().as_ptr());

        let factor = memory.factor.view();
        if let Some(Factor::At(address)) = call.factor {
            let rows =
                Copy2d::new(address.addr() as u64, on_gpu(factor), call.datatype.size(), 1, [0, 0]);
            self.copy(rows, backoff).await?;
        }
        for piece in call.pieces(longest) {
            let (len, stride) = (piece.len(), call.bytes());
            let [send, recv] =
                [call.send.addr(), call.recv.addr()].map(|at| (at + piece.start) as u64);
            let input = memory.input.view().slice(start..start + blocks_in * len);
            let output = memory.output.view().slice(start..start + blocks_out * len);
            let parent =
                ParentCall { signature: call.signature(), is_first_piece: piece.start == 0 };
            let part = Call { count: len / call.datatype.size(), parent: Some(parent), ..*call };
            self.copy(Copy2d::new(send, on_gpu(input), len, blocks_in, [stride, len]), backoff)
                .await?;
            let part =
                HostCall { call: part, input: input.input(), output, factor_at: factor.input() };
            self.host.run_async(&part, backoff).await?;
            self.copy(Copy2d::new(on_gpu(output), recv, len, blocks_out, [len, stride]), backoff)
                .await?;
        }
        Ok(())
    }

    /// Has the running kernel do one copy, and waits for it.
    async fn copy(&self, rows: Copy2d, backoff: &Backoff) -> Result<()> {
        if rows.bytes == 0 || rows.count == 0 {
            return Ok(());
        }
        let (mailbox, _guard) = (&self.memory.mailbox, host::lock(&self.mailbox_lock).await);
        self.comm.check()?;
        for (field, value) in mailbox.rows.iter().zip(bytemuck::cast::<_, [u64; 6]>(rows)) {
            field.store(value, Ordering::Relaxed);
        }
        mailbox.is_done.store(0, Ordering::Relaxed);
        let (serial, started) =
            (mailbox.serial.fetch_add(1, Ordering::Release) + 1, Instant::now());
        while !mailbox.done.iter().all(|done| done.load(Ordering::Acquire) == serial) {
            self.comm.check()?;
            if started.elapsed() > self.comm.timeout() {
                let message =
                    format!("the GPU did not copy a piece within {:?}", self.comm.timeout());
                return Err(self.comm.fail(Error::new(ErrorKind::Gpu, message)));
            }
            futures_lite::future::yield_now().await;
        }
        backoff.reset();
        Ok(())
    }
}
