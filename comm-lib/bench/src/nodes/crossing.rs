//! Times the host back end on the bytes that a two-level all-reduce sends between nodes.
//!
//! Each rank of a node carries an equal share to the same rank of every other node. So there is a
//! communicator for each share, with one rank on each node, and they all run at once.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::comm::Comm;
use crate::layout::Layout;
use crate::library::Library;
use crate::point::median;
use crate::sync::{RankSync, Threads};

const SAMPLE_MICROSECONDS: f64 = 4e3;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    library: PathBuf,
    #[arg(long)]
    layout: Layout,
    /// Of the whole all-reduce
    #[arg(long, value_delimiter = ',', required = true)]
    sizes: Vec<usize>,
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
}

#[derive(Serialize, Deserialize)]
pub struct CrossingTime {
    pub bytes: usize,
    pub crossing_microseconds: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let Layout { nodes, ranks_per_node: shares } = options.layout;
    let across = Layout { nodes, ranks_per_node: 1 };
    // SAFETY: this process has one thread until it loads the library.
    unsafe {
        std::env::set_var("COMM_BACKEND", "host");
        across.enter_node_of(0);
    }
    let library = Library::open(&options.library)?;
    let mut comms = Vec::new();
    for _ in 0..shares {
        comms.extend(across.join_all(&library, library.unique_id()?)?.into_iter().enumerate());
    }
    let (threads, comms) = (comms.len(), Mutex::new(comms));
    let sync = Threads::new(threads);
    crate::run::on_threads(threads, |thread| {
        let (rank, comm) = comms.lock().expect("no rank panics").pop().expect("one for each");
        for &bytes in &options.sizes {
            let count = (bytes / size_of::<f32>()).div_ceil(shares);
            let crossing_microseconds = measure(options, &comm, rank, count, &sync)?;
            if thread == 0 {
                let time = CrossingTime { bytes, crossing_microseconds };
                println!("{}", serde_json::to_string(&time)?);
            }
        }
        comm.destroy()
    });
    Ok(())
}

fn measure(
    options: &Options,
    comm: &Comm,
    rank: usize,
    count: usize,
    sync: &Threads,
) -> Result<f64> {
    let (mut send, mut recv) = (vec![0.0; count], vec![0.0; count]);
    let time = |calls: usize, send: &[f32], recv: &mut [f32]| {
        sync.barrier()?;
        // The untimed call synchronizes the ranks, so that thread wake-ups are not timed.
        comm.sum_on_host(send, recv)?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| comm.sum_on_host(send, recv))?;
        sync.slowest(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
    };
    let calls = ((SAMPLE_MICROSECONDS / time(1, &send, &mut recv)?) as usize).clamp(2, 50);

    // Small whole numbers, so that every sum is exact.
    let pattern = |seed: u32, index: usize| (1 + (index + seed as usize) % 8191) as f32;
    let (weight, nodes) = ((rank + 1) as f32, options.layout.nodes);
    let all_weights = (nodes * (nodes + 1) / 2) as f32;
    let mut samples = Vec::new();
    for seed in 0..options.samples {
        for (index, value) in send.iter_mut().enumerate() {
            *value = weight * pattern(seed, index);
        }
        samples.push(time(calls, &send, &mut recv)?);
        let is_right = |(index, sum): (usize, &f32)| *sum == all_weights * pattern(seed, index);
        ensure!(recv.iter().enumerate().all(is_right), "a sum of {count} elements is wrong");
    }
    Ok(median(&samples))
}
