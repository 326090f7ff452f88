//! Compares libraries' all-reduce between pretended nodes, on one GPU and the loopback interface.

pub mod crossing;
mod table;
mod watch;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::de::DeserializeOwned;

use crate::child;
use crate::layout::Layout;
use crate::operation::Operation;
use crate::point::Mode;
use crate::setup::{Datatype, Setup};
use crate::sweep::Sweep;
use table::Column;

const PEER_SETTINGS: [(&str, &str); 2] = [("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1")];

#[derive(clap::Args)]
pub struct Options {
    /// A build of comm-lib. Repeat it to compare others with the first
    #[arg(long = "library", value_name = "FILE", required = true)]
    libraries: Vec<PathBuf>,
    /// NCCL, to measure on its socket transport. It has one NCCL_HOSTID for each process
    #[arg(long, value_name = "FILE", requires = "processes")]
    peer: Option<PathBuf>,
    /// Make each rank a process instead of a thread
    #[arg(long)]
    processes: bool,
    /// The number of nodes, and of ranks on each
    #[arg(long, value_name = "NODESxRANKS", value_delimiter = ',', default_value = "2x2,4x1")]
    layouts: Vec<Layout>,
    /// The sizes of a rank's buffer
    #[arg(
        long,
        value_name = "BYTES",
        value_delimiter = ',',
        default_value = "1024,65536,1048576,16777216,268435456",
        value_parser = value_parser!(u64).range(4..)
    )]
    sizes: Vec<u64>,
    /// Whether a sample's calls are replayed from a CUDA graph, or made one by one
    #[arg(long, value_delimiter = ',', default_value = "graph,eager")]
    modes: Vec<Mode>,
    /// A point is the median of this many
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    samples: u32,
    /// Do not time the first library's host back end on the bytes that cross between nodes
    #[arg(long)]
    no_host: bool,
    /// Give up on a library's layout after this long without a point
    #[arg(long, value_name = "SECONDS", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    patience: u32,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    for file in options.libraries.iter().chain(&options.peer) {
        ensure!(file.is_file(), "{} is not a file", file.display());
    }
    println!("Float32 all-reduce, microseconds a call.");
    for (index, library) in options.libraries.iter().enumerate() {
        println!("{} is {}.", label(index), library.display());
    }
    let mut ours_failed = false;
    for &layout in &options.layouts {
        ours_failed |= !options.compare(layout)?;
    }
    ensure!(!ours_failed, "a library stalled or failed");
    Ok(ExitCode::SUCCESS)
}

fn label(index: usize) -> String {
    format!("#{}", index + 1)
}

impl Options {
    /// Prints one layout's table. Returns whether every build of comm-lib finished.
    fn compare(&self, layout: Layout) -> Result<bool> {
        let sweep = self.sweep(&self.libraries[0]);
        let cases = sweep.cases(layout.ranks(), Datatype::Float32);
        let (mut columns, mut all_finished) = (Vec::new(), true);
        for (index, library) in self.libraries.iter().enumerate() {
            let (label, command) = (label(index), self.on_gpu(library, layout)?);
            let (points, finished) = self.measure(&label, layout, command, cases.len())?;
            all_finished &= finished;
            columns.push(Column { label, points });
        }
        if let Some(peer) = &self.peer {
            let mut command = self.on_gpu(peer, layout)?;
            command.envs(PEER_SETTINGS);
            let (points, _) = self.measure("NCCL", layout, command, cases.len())?;
            columns.push(Column { label: "NCCL".into(), points });
        }
        let mut crossing = None;
        if !self.no_host {
            let command = on_host(&sweep, layout)?;
            let (times, finished) = self.measure("Host", layout, command, self.sizes.len())?;
            all_finished &= finished;
            crossing = Some(times);
        }

        let ranks = if self.processes { "processes" } else { "threads" };
        let title = format!("{} nodes of {}, {ranks}", layout.nodes, layout.ranks_per_node);
        let cases = cases.iter().map(|case| (case.mode, case.bytes));
        println!("\n{}", table::render(title, cases, &columns, crossing.as_deref()));
        Ok(all_finished)
    }

    fn sweep(&self, library: &Path) -> Sweep {
        Sweep::of(library, Operation::AllReduce, &self.modes, &self.sizes, self.samples)
    }

    fn on_gpu(&self, library: &Path, layout: Layout) -> Result<Command> {
        let mut command = child::command("run")?;
        command.args(self.sweep(library).arguments(layout.ranks()));
        command.args(Setup { processes: self.processes, ..Setup::default() }.arguments());
        command.arg(format!("--layout={layout}"));
        Ok(command)
    }

    /// The points, and whether the process finished.
    fn measure<T: DeserializeOwned>(
        &self,
        label: &str,
        layout: Layout,
        mut command: Command,
        expected: usize,
    ) -> Result<(Vec<T>, bool)> {
        command.env("NCCL_SOCKET_IFNAME", "lo");
        let (start, patience) = (Instant::now(), Duration::from_secs(self.patience.into()));
        let (points, failure) = watch::points(&mut command, layout.nodes, patience)?;
        let short = || format!("gave {} of {expected} points", points.len());
        let failure = failure.or_else(|| (points.len() != expected).then(short));
        let outcome = failure.as_deref().unwrap_or("finished");
        eprintln!("{label}, {layout}: {outcome} after {:.1?}", start.elapsed());
        Ok((points, failure.is_none()))
    }
}

fn on_host(sweep: &Sweep, layout: Layout) -> Result<Command> {
    let mut command = child::command("crossing")?;
    command.arg("--library").arg(&sweep.library);
    command.args([format!("--layout={layout}"), format!("--samples={}", sweep.samples)]);
    command.args(sweep.sizes().iter().map(|bytes| format!("--sizes={bytes}")));
    Ok(command)
}
