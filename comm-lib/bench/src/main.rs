//! Times float32 all-reduce in any library with NCCL's C interface, and checks what it computes.

mod compare;
mod gpu;
mod library;
mod measure;
mod point;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure one library, and print a line of JSON for each point
    Run(Sweep),
    /// Measure a library and NCCL, and print tables. Exit 1 if NCCL wins a point
    Compare(compare::Options),
}

/// What to measure. Ranks are threads on GPU 0.
#[derive(Args, Clone)]
struct Sweep {
    /// The library to load
    #[arg(long, value_name = "FILE")]
    library: PathBuf,
    /// Numbers of ranks
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = clap::value_parser!(u32).range(1..=32))]
    ranks: Vec<u32>,
    /// The smallest message; each next one is twice as long
    #[arg(long, default_value_t = 1 << 10, value_parser = clap::value_parser!(u64).range(4..))]
    min_bytes: u64,
    /// The largest message
    #[arg(long, default_value_t = 256 << 20)]
    max_bytes: u64,
}

impl Sweep {
    fn sizes(&self) -> Vec<usize> {
        let doubling =
            std::iter::successors(Some(self.min_bytes / 4 * 4), |bytes| bytes.checked_mul(2));
        doubling.take_while(|bytes| *bytes <= self.max_bytes).map(|bytes| bytes as usize).collect()
    }

    fn validate(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.min_bytes <= self.max_bytes, "--min-bytes is more than --max-bytes");
        anyhow::ensure!(self.library.is_file(), "{} is not a file", self.library.display());
        Ok(())
    }
}

fn main() -> ExitCode {
    let settings = [
        ("COMM_BACKEND", "cuda"),
        ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        // Each rank's stream needs a hardware queue of its own.
        ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ];
    for (name, value) in settings {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    let outcome = match Cli::parse().command {
        Command::Run(sweep) => measure::run(&sweep).map(|()| ExitCode::SUCCESS),
        Command::Compare(options) => compare::run(&options),
    };
    outcome.unwrap_or_else(|error| fail(&error))
}

/// Ends the process from any thread: the other ranks would wait for this one for ever.
fn fail(error: &anyhow::Error) -> ! {
    eprintln!("error: {error:#}");
    std::process::exit(2)
}
