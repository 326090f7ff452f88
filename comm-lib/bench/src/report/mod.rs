//! Prints the tables for a set of records, and judges them.

pub mod markdown;
mod products;
mod results;
mod tables;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::record::{self, Record, Side};
use results::Results;

const LEAST_RATIO: f64 = 0.95;

#[derive(clap::Args)]
pub struct Options {
    /// What `--save` wrote. A point in a later file replaces the same point in an earlier one
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Leave out the table of each operation and mode
    #[arg(long)]
    brief: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let files = options.files.iter().map(|path| record::read(path));
    print(&files.collect::<Result<Vec<_>>>()?.concat(), options.brief)
}

pub fn print(records: &[Record], brief: bool) -> Result<ExitCode> {
    let results = Results::new(records);
    println!("{}", tables::render(&results, brief));
    Ok(ExitCode::from(u8::from(!passes(&results)?)))
}

/// With nothing to compare, only our own failure counts. NCCL's results alone make no tables.
pub fn print_one_side(records: &[Record]) -> Result<ExitCode> {
    let results = Results::new(records);
    println!("{}", tables::render(&results, false));
    ours_did_not_fail(&results).map(|()| ExitCode::SUCCESS)
}

fn ours_did_not_fail(results: &Results) -> Result<()> {
    let only_the_peer = results.failures.iter().all(|(side, _)| *side == Side::Peer);
    ensure!(only_the_peer, "the library stalled or failed");
    Ok(())
}

fn passes(results: &Results) -> Result<bool> {
    ours_did_not_fail(results)?;
    let compared = results.ratios().next().is_some();
    ensure!(compared || !results.protocols.is_empty(), "no point has a result from both sides");
    Ok(results.ratios().all(|ratio| ratio >= LEAST_RATIO))
}
