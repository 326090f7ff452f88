//! The command line.

#[macro_use]
mod macros;

mod blame;
mod bot;
mod diff;
mod gate;
mod generate;
mod help;
mod history;
mod import;
mod lists;
mod options;
mod perf;
mod project;
mod replay;
mod reports;
mod run;
mod status;
mod triage;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::output::console::{eprint_line, print};
use crate::runner::{gpu, library};
use crate::supervisor::{self, probe, subreaper};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::evaluate::Verdict;

const MAX_THREADS: usize = 8;

value_enum!(gpu::Vendor: Nvidia "nvidia", Amd "amd");

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Passed = 0,
    Failed = 1,
    Unusable = 2,
    Incomplete = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Passed,
            Verdict::Failed => Self::Failed,
            Verdict::Incomplete => Self::Incomplete,
        }
    }
}

fn report_error(error: &Error, exit: Exit) -> Exit {
    eprint_line(&format!("error: {error}"));
    exit
}

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run suites, write a run directory and judge it
    Run(Box<run::RunCommand>),
    /// List the tests that a run would select
    List(run::ListCommand),
    /// Join the shards of a run, and judge it
    Merge(replay::Merge),
    /// Judge run directories and JUnit reports again, without running anything
    Replay(replay::Replay),
    /// Like replay, and write an HTML page
    Report(replay::ReportCommand),
    /// Compare a benchmark's times on a baseline and on candidate libraries
    Perf(Box<perf::PerfCommand>),
    /// Turn an event or a /bot comment into a matrix of jobs
    Plan(gate::PlanCommand),
    /// Join the runs of the stages into one verdict
    Gate(gate::GateCommand),
    /// Show the list by owner and age, the flakiest tests and the trend
    Status(status::StatusCommand),
    /// Check lists of known failures
    Lint(lists::Lint),
    /// Update the known failures from runs: rename, retire, tighten and add entries
    Update(lists::Update),
    /// Add the lines of a deqp-runner or TensorRT-LLM list to the known failures
    Import(import::ImportCommand),
    /// Show what changed between two runs
    Diff(diff::Diff),
    /// Find the commit that broke a test, or the tests that make it fail
    Blame(Box<blame::BlameCommand>),
    /// Show a test's outcomes by date and fact, or import old runs
    History(history::HistoryCommand),
    /// Recommend timeouts from the history, by number of GPUs
    Timeouts(history::Timeouts),
    /// Write a config for the pytest, CMake or cargo project in this directory
    Init(project::Init),
    /// Check that this node has what a run needs
    Doctor(project::Doctor),
    /// Build what suites need, for `run --prebuilt` on a node without cargo
    Pack(project::Pack),
    /// Print the JSON Schema of a format
    Schema { format: generate::Schema },
    /// Print a shell's completions
    Completions { shell: generate::Shell },
    #[command(name = gpu::COMMAND, hide = true)]
    GpuProbe { check: Option<gpu::Vendor> },
    #[command(name = gpu::nvml::COMMAND, hide = true)]
    GpuMemoryProbe { gpus: Vec<String> },
    #[command(name = library::COMMAND, hide = true)]
    LibraryProbe { file: std::path::PathBuf },
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| name == subreaper::NAME) {
        let open_files = arguments.next().and_then(|limit| limit.to_str()?.parse().ok());
        return subreaper::serve(open_files).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    // SAFETY: the process has only one thread so far, so nothing else reads the environment.
    unsafe { crate::secrets::take_webhook() };
    crate::secrets::learn_process();
    // By default rayon starts a thread for each core, even for a tiny report.
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    let exit =
        parse().and_then(execute).unwrap_or_else(|error| report_error(&error, Exit::Unusable));
    supervisor::shut_down();
    ExitCode::from(exit as u8)
}

/// clap's errors quote the wrong argument, so those that contain a secret are masked.
fn parse() -> Result<Command> {
    let matches = help::add_to(Cli::command()).try_get_matches();
    let cli = matches.and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches));
    cli.map(|cli| cli.command).map_err(|error| {
        let text = error.to_string();
        match error.use_stderr() && harness_triage::secrets::mask(&text) != text {
            true => Error::new(ErrorKind::Usage, text.trim_start_matches("error: ").to_owned()),
            false => error.exit(),
        }
    })
}

fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Run(command) => command.execute(),
        Command::Replay(command) => command.execute(),
        Command::Report(command) => command.execute(),
        Command::Perf(command) => command.execute(),
        Command::Plan(command) => command.execute(),
        Command::Gate(command) => command.execute(),
        Command::Status(command) => command.execute(),
        Command::Lint(command) => command.execute(),
        Command::Update(command) => command.execute(),
        Command::Import(command) => command.execute(),
        Command::Diff(command) => command.execute(),
        Command::Blame(command) => command.execute(),
        Command::History(command) => command.execute(),
        Command::List(command) => command.execute(),
        Command::Merge(command) => command.execute(),
        Command::Timeouts(command) => command.execute(),
        Command::Init(command) => command.execute(),
        Command::Doctor(command) => command.execute(),
        Command::Pack(command) => command.execute(),
        Command::Completions { shell } => print_output(|out| out.write_all(&shell.completions())),
        Command::Schema { format } => print_output(|out| writeln!(out, "{:#}", format.generate())),
        Command::GpuProbe { check } => print_output(|out| probe::write(out, &gpu::answer(check))),
        Command::GpuMemoryProbe { gpus } => print_output(|out| {
            gpu::nvml::sample_forever(&gpus, out);
            Ok(())
        }),
        Command::LibraryProbe { file } => {
            print_output(|out| probe::write(out, &serde_json::json!(library::identify(&file))))
        }
    }
}

/// Prints the output of a command that has no verdict.
fn print_output(write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) -> Result<Exit> {
    print(write).map(|()| Exit::Passed)
}
