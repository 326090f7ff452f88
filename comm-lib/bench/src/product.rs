//! Times a matrix product and an all-reduce that start together and share the GPU.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::value_parser;
use cudarc::driver::{CudaEvent, CudaStream};

use crate::buffers::Buffers;
use crate::comm::Comm;
use crate::gpu::Gpu;
use crate::library::Library;
use crate::matrices::Matrices;
use crate::operation::Operation::AllReduce;
use crate::point::{ProductSample, ProductTimes};
use crate::setup::Setup;
use crate::sync::{RankSync, Threads};

const SIZES: [u64; 2] = [64 << 20, 256 << 20];

/// About 2 ms, which is ample for every thread to queue its work.
const PAUSE_CYCLES: u64 = 4_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// The library to load
    #[arg(long, value_name = "FILE")]
    library: PathBuf,
    /// The number of ranks, which are threads on GPU 0
    #[arg(long, value_parser = value_parser!(u32).range(1..=32))]
    ranks: u32,
    /// Sizes of the all-reduce, which is eager, on plain buffers of float32
    #[arg(long, value_name = "BYTES", value_delimiter = ',', default_values_t = SIZES, value_parser = value_parser!(u64).range(4..))]
    sizes: Vec<u64>,
    /// The number of samples of each size
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    samples: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let (library, gpu) = (Library::open(&options.library)?, Gpu::open()?);
    let (id, ranks) = (library.unique_id()?, options.ranks as usize);
    let sizes = options.sizes.iter().map(|bytes| *bytes as usize / 4 * 4);
    let race = Race {
        gpu: &gpu,
        matrices: Matrices::new(&gpu)?,
        ranks,
        sync: Threads::new(ranks),
        gate: gpu.context.new_stream()?,
        start: gpu.event()?,
        product_end: gpu.event()?,
    };
    crate::run::on_threads(ranks, |rank| {
        let largest = sizes.clone().max().unwrap_or(4);
        let mut buffers = Buffers::new(&gpu, &library, Setup::default(), largest)?;
        let comm = Comm::new(&library, id, rank, ranks)?;
        for bytes in sizes.clone() {
            let sample = |seed| race.sample(rank, &comm, &mut buffers, bytes, seed);
            // The first is left out, since NCCL connects its ranks in it.
            let samples = (0..=options.samples as usize).map(sample).collect::<Result<Vec<_>>>()?;
            if rank == 0 {
                let (gpu, product_samples) = (gpu.context.name()?, samples[1..].to_vec());
                let times = ProductTimes { gpu, ranks, bytes, product_samples };
                println!("{}", serde_json::to_string(&times)?);
            }
        }
        race.sync.barrier()?;
        comm.destroy()?;
        race.sync.barrier()?;
        buffers.free()
    });
    Ok(())
}

/// What the ranks share. Rank 0 queues the one product.
struct Race<'a> {
    gpu: &'a Gpu,
    matrices: Matrices,
    ranks: usize,
    sync: Threads,
    /// Holds back `start`. It is not the product's stream, which would give that a head start.
    gate: Arc<CudaStream>,
    start: CudaEvent,
    product_end: CudaEvent,
}

impl Race<'_> {
    fn sample(
        &self,
        rank: usize,
        comm: &Comm,
        buffers: &mut Buffers,
        bytes: usize,
        seed: usize,
    ) -> Result<ProductSample> {
        let (stream, end) = (buffers.stream().clone(), self.gpu.event()?);
        buffers.prepare(bytes, seed, rank)?;

        self.schedule_start(rank)?;
        self.queue_product(rank)?;
        let alone = self.since_start(&self.product_end)?;

        self.schedule_start(rank)?;
        stream.wait(&self.start)?;
        comm.call(AllReduce, bytes, buffers)?;
        end.record(&stream)?;
        self.queue_product(rank)?;
        let beside = self.since_start(&self.product_end)?;
        let both = self.sync.slowest(self.since_start(&end)?)?.max(beside);

        let expected = AllReduce.expected(bytes / 4, rank, self.ranks);
        buffers.check(expected.expect("every rank has an output"), seed)?;
        Ok(ProductSample { alone, beside, both })
    }

    /// Puts `start` a little in the future, so that the host's delays are not timed.
    fn schedule_start(&self, rank: usize) -> Result<()> {
        self.sync.barrier()?;
        if rank == 0 {
            self.gpu.pause(&self.gate, PAUSE_CYCLES)?;
            self.start.record(&self.gate)?;
        }
        self.sync.barrier()
    }

    /// After all ranks have queued their own work, as in a backward pass.
    fn queue_product(&self, rank: usize) -> Result<()> {
        self.sync.barrier()?;
        if rank == 0 {
            self.matrices.stream.wait(&self.start)?;
            self.matrices.multiply()?;
            self.product_end.record(&self.matrices.stream)?;
        }
        self.sync.barrier()
    }

    /// Waits for the event, and returns microseconds.
    fn since_start(&self, event: &CudaEvent) -> Result<f64> {
        Ok(f64::from(self.start.elapsed_ms(event)?) * 1e3)
    }
}
