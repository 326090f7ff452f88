//! Times and checks a sweep on one rank, in step with the others.

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use crate::buffers::Buffers;
use crate::comm::Comm;
use crate::gpu::{Gpu, Timer};
use crate::library::{Library, UniqueId};
use crate::point::{Mode, Point, median};
use crate::setup::{BufferKind, Setup, name};
use crate::sweep::{Case, Sweep};
use crate::sync::RankSync;

/// If this variable is set, rank 0 prints its name once all ranks have finished init.
pub const READY: &str = "COMM_BENCH_READY";

/// What the ranks of one communicator have in common.
pub struct Job<'a> {
    pub sweep: &'a Sweep,
    pub library: &'a Library,
    pub gpu: &'a Gpu,
    pub id: UniqueId,
    pub ranks: usize,
    pub setup: Setup,
    /// Only rank 0 needs it.
    pub copy_gb_per_second: f64,
}

impl Job<'_> {
    /// Rank 0 prints the points. A rank that has not `joined` makes its own communicator.
    pub fn run_rank(&self, rank: usize, joined: Option<Comm>, sync: &dyn RankSync) -> Result<()> {
        let Self { ranks, setup, copy_gb_per_second, .. } = *self;
        let Setup { processes, datatype, .. } = setup;
        let (gpu, cases) = (self.gpu.context.name()?, self.sweep.cases(ranks, datatype));
        let largest = cases.iter().map(|case| case.bytes).max().unwrap_or(4);
        let buffers = Buffers::new(self.gpu, self.library, setup, largest)?;
        let timer = Timer::new(self.gpu, buffers.stream())?;
        let mut comm = joined.map_or_else(|| Comm::new(self.library, self.id, rank, ranks), Ok)?;
        if setup.buffers == BufferKind::Windows {
            comm.register(&buffers, largest)?;
        }
        let mut me = Rank { job: self, rank, sync, comm, buffers, timer, seed: 0 };
        sync.barrier()?;
        if rank == 0 && std::env::var_os(READY).is_some() {
            println!("{READY}");
        }
        for case @ Case { operation, mode, bytes } in cases {
            let context = || format!("{}, {bytes} bytes, {}", name(&operation), name(&mode));
            let (samples, calls) = me.measure(case).with_context(context)?;
            if rank == 0 {
                let point = Point {
                    version: 1,
                    operation,
                    datatype,
                    buffers: setup.buffers,
                    gpu: gpu.clone(),
                    ranks,
                    processes,
                    bytes,
                    mode,
                    microseconds: median(&samples),
                    samples,
                    calls,
                    traffic_bytes: operation.traffic(bytes / datatype.size(), ranks)
                        * datatype.size(),
                    copy_gb_per_second,
                };
                println!("{}", serde_json::to_string(&point)?);
            }
        }
        me.comm.destroy()?;
        // The other ranks may have these buffers mapped until they have got this far.
        sync.barrier()?;
        me.buffers.free()
    }

    /// Enough calls to fill a sample. Processes share the GPU by time slices, so theirs is longer.
    fn calls_per_sample(&self, microseconds_a_call: f64) -> usize {
        let sample_microseconds = if self.setup.processes { 40e3 } else { 4e3 };
        ((sample_microseconds / microseconds_a_call) as usize).clamp(2, 50)
    }
}

struct Rank<'a> {
    job: &'a Job<'a>,
    rank: usize,
    sync: &'a dyn RankSync,
    comm: Comm<'a>,
    buffers: Buffers<'a>,
    timer: Timer,
    seed: usize,
}

impl Rank<'_> {
    /// The samples, and the number of calls in each.
    ///
    /// The barriers keep calls that may synchronize the GPU from deadlocking with spinning kernels.
    fn measure(&mut self, Case { operation, mode, bytes }: Case) -> Result<(Vec<f64>, usize)> {
        let count = operation.count(bytes / self.job.setup.datatype.size(), self.job.ranks);
        let stream = self.buffers.stream().clone();
        let queue_calls = |calls, buffers: &Buffers| {
            (0..calls).try_for_each(|_| self.comm.call(operation, bytes, buffers))
        };

        // NCCL connects its ranks in the first call that needs it.
        self.sync.barrier()?;
        queue_calls(1, &self.buffers)?;
        stream.synchronize()?;
        self.sync.barrier()?;
        // The better of two, so that one late thread does not shorten the samples.
        let queue_two = || queue_calls(2, &self.buffers);
        let two_calls = || self.sync.slowest(self.timer.microseconds(queue_two)?);
        let calls = self.job.calls_per_sample(two_calls()?.min(two_calls()?) / 2.0);
        let graph = match mode {
            Mode::Eager => None,
            Mode::Graph => {
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
                queue_calls(calls, &self.buffers)?;
                let flags =
                    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                let graph = stream.end_capture(flags)?.context("the capture is empty")?;
                graph.upload()?;
                Some(graph)
            }
        };

        let mut samples = Vec::new();
        for _ in 0..self.job.sweep.samples {
            self.seed += 1;
            self.buffers.prepare(bytes, self.seed, self.rank)?;
            let queue_sample = || match &graph {
                Some(graph) => Ok(graph.launch()?),
                None => queue_calls(calls, &self.buffers),
            };
            self.sync.barrier()?;
            // The untimed pass synchronizes the ranks, so that thread wake-ups are not timed.
            queue_sample()?;
            let own = self.timer.microseconds(queue_sample)?;
            samples.push(self.sync.slowest(own)? / calls as f64);
            if let Some(expected) = operation.expected(count, self.rank, self.job.ranks) {
                self.buffers.check(expected, self.seed)?;
            }
        }
        self.sync.barrier()?;
        Ok((samples, calls))
    }
}
