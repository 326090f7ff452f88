//! GPU calls through the host back end, for ranks on several machines or without peer access.
//!
//! A call's kernel hands a ticket to the relay thread when the stream reaches it. The thread has
//! that kernel copy the input to host memory a piece at a time, runs the piece as a host call, and
//! has the output copied back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::alert_that_stream_is_held;
use super::device::{Gpu, Kernel, Pinned, Stream};
use super::driver::Grid;
use super::kernel_set::{KernelSet, Untyped};
use super::layout::{Desk, Errand, MAX_THREADS, RELAY_BLOCKS, Rows};
use super::retirement::Holdings;
use crate::call::Whole;
use crate::host::{self, Lane, Pace};
use crate::team::{Plane, Team};
use crate::thread::Background;
use crate::{Call, Config, Error, ErrorKind, Factor, Operation, Result};

/// For inputs, and as much again for outputs.
const BOUNCE_BYTES: usize = 8 << 20;
/// The desk, and then a place for a factor.
const FACTOR_OFFSET: usize = 2048;
const BOUNCE_OFFSET: usize = 4096;
/// After this long without a ticket, the thread looks for one less often.
const EAGERNESS: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

/// One collective, or sends and receives that are sorted by lane.
#[derive(Clone)]
struct Job {
    calls: Vec<Call>,
    /// A graph may hand in its ticket again and again, so it is kept.
    is_captured: bool,
}

// SAFETY: the addresses are the GPU's, and are only passed on to a kernel.
unsafe impl Send for Job {}

struct Office {
    team: Arc<Team>,
    host: host::Engine,
    desk: Arc<Pinned<Desk>>,
    jobs: Mutex<HashMap<u64, Job>>,
    /// The kernel takes one request at a time.
    requests: Lane<()>,
}

pub(super) struct Relay {
    thread: Background,
    office: Arc<Office>,
    kernel: Kernel,
    tickets: AtomicU64,
}

impl Relay {
    pub fn start(
        gpu: &'static Gpu,
        team: &Arc<Team>,
        config: &Config,
        holdings: &mut Holdings,
    ) -> Result<Self> {
        let kernel = KernelSet::shared(gpu, None)?.untyped(Untyped::ServeRelay);
        let office = Arc::new(Office {
            team: team.clone(),
            desk: holdings.keep(Pinned::zeroed(gpu, BOUNCE_OFFSET + 2 * BOUNCE_BYTES)?),
            host: host::Engine::start(team.clone(), Plane::Stream, config)?,
            jobs: Mutex::default(),
            requests: Lane::default(),
        });
        let (shared, mut idle_since) = (office.clone(), None);
        let thread = Background::start(c"comm-relay", move || shared.attend(&mut idle_since))?;
        Ok(Self { thread, office, kernel, tickets: AtomicU64::new(0) })
    }

    /// Ends the kernels. Until then, that of a failed call holds its stream.
    pub fn release(&self) {
        self.office.desk.stop.store(1, Ordering::Release);
    }

    /// # Safety
    /// As for [`Engine::launch`](super::Engine::launch).
    pub unsafe fn launch(&self, stream: &Stream, calls: Vec<Call>) -> Result<()> {
        let ticket = self.tickets.fetch_add(1, Ordering::Relaxed) + 1;
        let job = Job { calls, is_captured: stream.capture()?.is_some() };
        self.office.jobs().insert(ticket, job);
        self.thread.wake();
        let grid = Grid { blocks: RELAY_BLOCKS, threads: MAX_THREADS };
        // SAFETY: the desk outlives the kernel.
        unsafe {
            stream.launch(
                self.kernel,
                grid,
                false,
                &Errand { desk: self.office.desk.address, ticket },
            )
        }
    }
}

impl Office {
    fn jobs(&self) -> MutexGuard<'_, HashMap<u64, Job>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does the job whose kernel has started, if any. Returns the time until the next look.
    fn attend(&self, idle_since: &mut Option<Instant>) -> Duration {
        let ticket = self.desk.ticket.load(Ordering::Acquire);
        let mut jobs = self.jobs();
        let Some(job) = jobs.get(&ticket).cloned() else {
            if jobs.is_empty() || self.desk.stop.load(Ordering::Relaxed) != 0 {
                *idle_since = None;
                return Duration::from_secs(1);
            }
            return if idle_since.get_or_insert_with(Instant::now).elapsed() < EAGERNESS {
                Duration::ZERO
            } else {
                NAP
            };
        };
        if !job.is_captured {
            jobs.remove(&ticket);
        }
        drop(jobs);
        *idle_since = None;
        self.desk.ticket.store(0, Ordering::Relaxed);
        if let Err(error) = self.run(&job.calls)
            && !self.team.was_aborted()
        {
            alert_that_stream_is_held(&self.team, &error);
        }
        Duration::ZERO
    }

    fn run(&self, calls: &[Call]) -> Result<()> {
        let pace = &self.host.pace();
        let lanes = calls.chunk_by(|a, b| a.operation.lane() == b.operation.lane()).map(
            |lane| async move {
                for call in lane {
                    // The other lanes, and all later calls, are held with this one.
                    self.carry(call, pace)
                        .await
                        .map_err(|error| self.team.fail_and_leave(error))?;
                }
                Ok(())
            },
        );
        host::block_on_all(pace, lanes)?;
        self.desk.is_over.store(1, Ordering::Relaxed);
        self.desk.serial.fetch_add(1, Ordering::Release);
        Ok(())
    }

    async fn carry(&self, call: &Call, pace: &Pace) -> Result<()> {
        let (rank, size) = (self.team.rank, self.team.size);
        let (blocks_in, blocks_out) = call.operation.blocks(rank, size);
        let has_one_block = matches!(
            call.operation,
            Operation::AllReduce { .. } | Operation::Broadcast { .. } | Operation::Reduce { .. }
        );
        let longest =
            if has_one_block { BOUNCE_BYTES } else { BOUNCE_BYTES / size.next_power_of_two() };
        let input = BOUNCE_OFFSET + call.operation.peer().unwrap_or(0) * longest;
        let output = input + BOUNCE_BYTES;
        let on_host = |offset| self.desk.map.as_mut_ptr().wrapping_add(offset);
        let on_gpu = |offset: usize| self.desk.address + offset as u64;

        let mut factor = call.factor;
        if let Some(Factor::At(address)) = factor {
            self.copy(
                Rows::new(
                    address.addr() as u64,
                    on_gpu(FACTOR_OFFSET),
                    call.datatype.size(),
                    1,
                    [0, 0],
                ),
                pace,
            )
            .await?;
            factor = Some(Factor::At(on_host(FACTOR_OFFSET).cast()));
        }
        for piece in call.pieces(longest) {
            let (send, recv) =
                ((call.send.addr() + piece.start) as u64, (call.recv.addr() + piece.start) as u64);
            let part = Call {
                send: on_host(input),
                recv: on_host(output),
                count: piece.len() / call.datatype.size(),
                stream: None,
                factor,
                part_of: Some(Whole { signature: call.signature(), begins: piece.start == 0 }),
                ..*call
            };
            self.copy(
                Rows::new(send, on_gpu(input), piece.len(), blocks_in, [call.bytes(), piece.len()]),
                pace,
            )
            .await?;
            // SAFETY: the piece's blocks fit in this lane's part of the bounce buffer.
            unsafe { self.host.perform(&part, pace) }.await?;
            self.copy(
                Rows::new(
                    on_gpu(output),
                    recv,
                    piece.len(),
                    blocks_out,
                    [piece.len(), call.bytes()],
                ),
                pace,
            )
            .await?;
        }
        Ok(())
    }

    async fn copy(&self, rows: Rows, pace: &Pace) -> Result<()> {
        if rows.bytes == 0 || rows.count == 0 {
            return Ok(());
        }
        let _turn = self.requests.enter().await;
        self.team.check()?;
        for (field, value) in self.desk.rows.iter().zip(bytemuck::cast::<_, [u64; 6]>(rows)) {
            field.store(value, Ordering::Relaxed);
        }
        self.desk.is_over.store(0, Ordering::Relaxed);
        let (serial, started) =
            (self.desk.serial.fetch_add(1, Ordering::Release) + 1, Instant::now());
        while !self.desk.done.iter().all(|done| done.load(Ordering::Acquire) == serial) {
            self.team.check()?;
            if started.elapsed() > self.team.timeout() {
                let message =
                    format!("the GPU did not copy a piece within {:?}", self.team.timeout());
                return Err(self.team.fail(Error::new(ErrorKind::Gpu, message)));
            }
            host::next_round().await;
        }
        pace.moved();
        Ok(())
    }
}
