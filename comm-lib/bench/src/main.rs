//! Times the operations of any library with NCCL's C interface, and checks what they compute.

mod buffers;
mod child;
mod comm;
mod compare;
mod gpu;
mod init;
mod layout;
mod library;
mod matrices;
mod measure;
mod nodes;
mod operation;
mod peer;
mod point;
mod product;
mod protocols;
mod record;
mod report;
mod route;
mod run;
mod setup;
mod sweep;
mod sync;
mod trial;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure one library, and print a line of JSON for each point
    Run(run::Options),
    /// Time one library's first communicator, and print a line of JSON
    Init(init::Options),
    /// Time a matrix product beside one library's all-reduce, and print a line of JSON for each size
    Product(product::Options),
    /// Measure a library and NCCL, and print tables. Exit 1 if a ratio is under 0.95
    Compare(compare::Options),
    /// Measure a library under each value of NCCL_PROTO, and print tables
    Protocols(protocols::Options),
    /// Measure all-reduce between pretended nodes with several libraries, and print tables
    Nodes(nodes::Options),
    /// Time the host back end for `nodes`, and print a line of JSON for each size
    #[command(hide = true)]
    Crossing(nodes::crossing::Options),
    /// Print the tables from saved results. Exit 1 if a ratio is under 0.95
    Report(report::Options),
}

fn main() -> ExitCode {
    let settings = [
        ("COMM_BACKEND", "cuda"),
        ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        // Each rank's stream needs a hardware queue of its own.
        ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ];
    if settings.iter().any(|(name, value)| std::env::var(name).as_deref() != Ok(value)) {
        // `set_var` can race with other threads, so exec this program again with the variables set.
        let program = std::env::current_exe().unwrap_or_else(|error| fail(&error.into()));
        let arguments = std::env::args_os().skip(1);
        fail(&std::process::Command::new(program).args(arguments).envs(settings).exec().into());
    }
    let outcome = match Cli::parse().command {
        Command::Run(options) => run::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Init(options) => init::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Product(options) => product::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Compare(options) => compare::run(&options),
        Command::Protocols(options) => protocols::run(&options),
        Command::Nodes(options) => nodes::run(&options),
        Command::Crossing(options) => nodes::crossing::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Report(options) => report::run(&options),
    };
    outcome.unwrap_or_else(|error| fail(&error))
}

/// Ends the process from any thread: the other ranks would wait for this one for ever.
fn fail(error: &anyhow::Error) -> ! {
    // In one write, since other ranks' processes may be failing too.
    let line = format!("error: {error:#}\n");
    eprint!("{line}");
    std::process::exit(2)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_options_do_not_clash() {
        super::Cli::command().debug_assert();
    }
}
