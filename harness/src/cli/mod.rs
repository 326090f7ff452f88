//! The command line.

mod inputs;
mod judge;
mod list;
mod output;
mod past;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::Result;
use crate::run;
use crate::schemas::Schema;
use inputs::ConfigPlace;
use output::{Exit, complain, print};

const MOST_THREADS: usize = 8;

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Exit codes: 0 passed, 1 failed, 2 bad usage or input, 3 incomplete (no proof)"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run suites, write a run folder and judge it
    Run(judge::RunCommand),
    /// Judge run folders and JUnit reports again, without running anything
    Replay(judge::Replay),
    /// Check lists of known failures
    Lint(list::Lint),
    /// Bring the list in line with runs: rename, retire, prune and add entries
    Update(list::Update),
    /// Show what changed between two runs
    Diff(past::Diff),
    /// Show a test's outcomes by date and fact, or import old runs
    History(past::HistoryCommand),
    /// Build what suites need, for `run --prebuilt` on a machine without cargo
    Pack {
        /// Where the binaries go
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Take the suites of this scope
        #[arg(long, value_name = "NAME", default_value = "smoke")]
        scope: String,
        #[command(flatten)]
        config: ConfigPlace,
    },
    /// Print the JSON Schema of a format
    Schema { format: Schema },
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    // Without this, a large machine would start hundreds of threads for any report.
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    let exit =
        execute(Cli::parse().command).unwrap_or_else(|error| complain(&error, Exit::Unusable));
    ExitCode::from(exit as u8)
}

fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Run(command) => command.execute(),
        Command::Replay(command) => command.execute(),
        Command::Lint(command) => command.execute(),
        Command::Update(command) => command.execute(),
        Command::Diff(command) => command.execute(),
        Command::History(command) => command.execute(),
        Command::Pack { folder, scope, config } => {
            let config = config.load()?;
            let suites = config.suites_in(&scope)?;
            Ok(run::pack(&config, &suites, &folder)
                .map_or_else(|error| complain(&error, Exit::Incomplete), |()| Exit::Passed))
        }
        Command::Schema { format } => {
            print(|out| writeln!(out, "{:#}", format.generate())).map(|()| Exit::Passed)
        }
    }
}
