//! Times one library: a thread for each rank, in step with each other.

use std::sync::{Barrier, Mutex};

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use crate::Sweep;
use crate::gpu::{Buffers, Gpu, Timer};
use crate::library::{Comm, Library};
use crate::point::{Mode, Point, median};

const SAMPLES: usize = 7;

/// Fewer calls in a sample of large messages, where each takes long enough to time well.
fn calls_per_sample(bytes: usize) -> usize {
    if bytes <= 16 << 20 { 50 } else { 10 }
}

pub fn run(sweep: &Sweep) -> Result<()> {
    sweep.validate()?;
    let (library, gpu) = (Library::open(&sweep.library)?, Gpu::open()?);
    let (gpu_name, copy_gb_per_second) = (gpu.context.name()?, gpu.copy_bandwidth()?);
    let sizes = sweep.sizes();
    for ranks in sweep.ranks.iter().map(|ranks| *ranks as usize) {
        let id = library.unique_id()?;
        let team = Team { ranks, barrier: Barrier::new(ranks), slowest: Mutex::new(0.0) };
        let run_rank = |rank| {
            let buffers = Buffers::new(&gpu, sweep.max_bytes as usize / 4)?;
            let timer = Timer::new(&buffers.stream)?;
            let mut me = Rank {
                rank,
                team: &team,
                comm: library.join(id, rank, ranks)?,
                buffers,
                timer,
                seed: 0,
            };
            for mode in [Mode::Graph, Mode::Eager] {
                for &bytes in &sizes {
                    let samples = me
                        .measure(bytes, mode)
                        .with_context(|| format!("{bytes} bytes, {mode:?}"))?;
                    if rank == 0 {
                        let point = Point {
                            version: 1,
                            operation: "all_reduce".into(),
                            datatype: "float32".into(),
                            gpu: gpu_name.clone(),
                            ranks,
                            bytes,
                            mode,
                            microseconds: median(&samples),
                            samples,
                            copy_gb_per_second,
                        };
                        println!("{}", serde_json::to_string(&point)?);
                    }
                }
            }
            me.comm.destroy()
        };
        std::thread::scope(|scope| {
            for rank in 0..ranks {
                let context = move || format!("rank {rank} of {ranks}");
                scope.spawn(move || {
                    run_rank(rank).with_context(context).unwrap_or_else(|error| crate::fail(&error))
                });
            }
        });
    }
    Ok(())
}

struct Team {
    ranks: usize,
    barrier: Barrier,
    slowest: Mutex<f64>,
}

impl Team {
    fn slowest(&self, own: f64) -> f64 {
        let shared = || self.slowest.lock().expect("no rank panics");
        self.barrier.wait();
        *shared() = 0.0;
        self.barrier.wait();
        let mut slowest = shared();
        *slowest = slowest.max(own);
        drop(slowest);
        self.barrier.wait();
        *shared()
    }
}

struct Rank<'a> {
    rank: usize,
    team: &'a Team,
    comm: Comm<'a>,
    buffers: Buffers<'a>,
    timer: Timer,
    seed: usize,
}

impl Rank<'_> {
    /// The barriers keep everything that can wait for a whole GPU away from spinning kernels.
    fn measure(&mut self, bytes: usize, mode: Mode) -> Result<Vec<f64>> {
        let (count, calls) = (bytes / 4, calls_per_sample(bytes));
        let (stream, (send, recv)) = (self.buffers.stream.clone(), self.buffers.addresses());
        let queue_calls = |calls| {
            // SAFETY: the buffers hold the largest size, and outlive the stream's work.
            (0..calls).try_for_each(|_| unsafe { self.comm.sum(send, recv, count, &stream) })
        };

        // NCCL connects its ranks in the first call that needs it.
        self.team.barrier.wait();
        queue_calls(1)?;
        stream.synchronize()?;
        self.team.barrier.wait();
        let graph = match mode {
            Mode::Eager => None,
            Mode::Graph => {
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
                queue_calls(calls)?;
                let flags =
                    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                let graph = stream.end_capture(flags)?.context("the capture is empty")?;
                graph.upload()?;
                Some(graph)
            }
        };
        let queue_sample =
            || graph.as_ref().map_or_else(|| queue_calls(calls), |graph| Ok(graph.launch()?));

        let mut samples = Vec::new();
        for _ in 0..SAMPLES {
            self.seed += 1;
            self.buffers.prepare(count, self.seed, self.rank)?;
            self.team.barrier.wait();
            // The untimed pass brings the ranks into step, so that thread wake-ups are not timed.
            queue_sample()?;
            let own = self.timer.microseconds(queue_sample)?;
            samples.push(self.team.slowest(own) / calls as f64);
            self.buffers.check(count, self.seed, self.team.ranks)?;
        }
        self.team.barrier.wait();
        Ok(samples)
    }
}
