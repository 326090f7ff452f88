//! Starts the ranks that measure one library, as threads or as processes.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};

use crate::child;
use crate::gpu::Gpu;
use crate::layout::Layout;
use crate::library::{Library, UniqueId};
use crate::measure::Job;
use crate::setup::Setup;
use crate::sweep::Sweep;
use crate::sync::{Processes, Threads};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    setup: Setup,
    /// Give the ranks different values of NCCL_HOSTID, as this many nodes of this many ranks
    #[arg(long, value_name = "NODESxRANKS")]
    layout: Option<Layout>,
    /// Run as this rank. Standard input is a socket to rank 0
    #[arg(long, hide = true, requires = "processes")]
    follow_as: Option<usize>,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { ref sweep, setup, layout, follow_as } = *options;
    sweep.validate()?;
    if let Some(layout) = layout {
        let ranks = layout.ranks();
        ensure!(sweep.ranks == [ranks as u32], "--layout={layout} needs --ranks={ranks}");
        // SAFETY: this process has one thread until it loads the library.
        unsafe { layout.enter_node_of(follow_as.unwrap_or(0)) };
    }
    let (library, gpu) = (&Library::open(&sweep.library)?, &Gpu::open()?);
    let job = |id, ranks: u32, copy_gb_per_second| {
        let ranks = ranks as usize;
        Job { sweep, library, gpu, id, ranks, setup, copy_gb_per_second }
    };
    if let Some(rank) = follow_as {
        let mut leader = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let mut id = UniqueId([0; 128]);
        leader.read_exact(&mut id.0).context("reading the id")?;
        let job = job(id, sweep.ranks[0], f64::NAN);
        run_or_fail(rank, job.ranks, || job.run_rank(rank, None, &Processes::Follower(leader)));
        return Ok(());
    }
    let copy_gb_per_second = gpu.copy_bandwidth()?;
    for &ranks in &sweep.ranks {
        let job = job(library.unique_id()?, ranks, copy_gb_per_second);
        if setup.processes {
            lead_processes(&job, layout)?;
        } else {
            run_threads(&job, layout)?;
        }
    }
    Ok(())
}

fn run_threads(job: &Job, layout: Option<Layout>) -> Result<()> {
    // The threads share one environment, so their nodes must be chosen one after the other.
    let joined = layout.map(|layout| layout.join_all(job.library, job.id)).transpose()?;
    let joined = Mutex::new(Vec::from_iter(joined.into_iter().flatten().map(Some)));
    let take = |rank: usize| joined.lock().expect("no rank panics").get_mut(rank)?.take();
    let sync = Threads::new(job.ranks);
    on_threads(job.ranks, |rank| job.run_rank(rank, take(rank), &sync));
    Ok(())
}

pub fn on_threads(ranks: usize, run_rank: impl Fn(usize) -> Result<()> + Sync) {
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            let run_rank = &run_rank;
            scope.spawn(move || run_or_fail(rank, ranks, || run_rank(rank)));
        }
    });
}

fn run_or_fail(rank: usize, ranks: usize, run_rank: impl FnOnce() -> Result<()>) {
    if let Err(error) = run_rank() {
        crate::fail(&error.context(format!("rank {rank} of {ranks}")));
    }
}

/// This process is rank 0, because the process that made the id must live until init ends.
fn lead_processes(job: &Job, layout: Option<Layout>) -> Result<()> {
    let (mut followers, mut watchers) = (Vec::new(), Vec::new());
    for rank in 1..job.ranks {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(&job.id.0)?;
        let mut process = child::command("run")?
            .args(job.sweep.arguments(job.ranks))
            .args(job.setup.arguments())
            .args(layout.map(|layout| format!("--layout={layout}")))
            .arg(format!("--follow-as={rank}"))
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        followers.push(ours);
        // Rank 0 may be waiting on the GPU, where it would not see a socket close.
        watchers.push(std::thread::spawn(move || match process.wait() {
            Ok(status) if status.success() => {}
            Ok(status) => crate::fail(&anyhow!("rank {rank} ended with {status}")),
            Err(error) => crate::fail(&error.into()),
        }));
    }
    run_or_fail(0, job.ranks, || job.run_rank(0, None, &Processes::Leader(followers)));
    for watcher in watchers {
        watcher.join().expect("a watcher does not panic");
    }
    Ok(())
}
