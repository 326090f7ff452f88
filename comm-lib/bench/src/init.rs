//! Times the first communicator of this process.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use crate::comm::Comm;
use crate::library::Library;
use crate::point::InitTime;
use crate::sync::{RankSync, Threads};

#[derive(clap::Args)]
pub struct Options {
    /// The library to load
    #[arg(long, value_name = "FILE")]
    library: PathBuf,
    /// The number of ranks, which are threads on GPU 0
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=32))]
    ranks: u32,
}

pub fn run(options: &Options) -> Result<()> {
    // Not `Gpu::open`, which loads NVRTC: that belongs in the time of a library that needs it.
    let (library, context) = (Library::open(&options.library)?, crate::gpu::context()?);
    let ranks = options.ranks as usize;
    let sync = Threads::new(ranks);
    let start = Instant::now();
    let id = library.unique_id()?;
    crate::run::on_threads(ranks, |rank| {
        context.bind_to_thread()?;
        let comm = Comm::new(&library, id, rank, ranks)?;
        let init_milliseconds = sync.slowest(start.elapsed().as_secs_f64() * 1e3)?;
        if rank == 0 {
            println!("{}", serde_json::to_string(&InitTime { ranks, init_milliseconds })?);
        }
        comm.destroy()
    });
    Ok(())
}
