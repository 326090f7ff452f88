//! Reports on disk: finding them, reading them and writing ours.

mod cases;
mod dialect;
mod discover;
mod limits;
mod reader;
mod tokens;
pub mod tools;
mod xml;

use std::path::Path;

pub use dialect::{failure_kind, is_subtest_summary, skip_outcome};
pub use discover::{STANDARD_INPUT, visit};

use harness_triage::error::{At, Result};
use harness_triage::model::Run;

#[cfg(fuzzing)]
pub use discover::visit_bytes;

/// The runs in a report, a run folder, or a folder or archive with any number of either.
pub fn load(path: &Path) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    visit(path, &mut |run| {
        runs.push(run);
        Ok(())
    })?;
    Ok(runs)
}

pub fn read_junit(path: &Path) -> Result<Run> {
    let budget = limits::Budget::default();
    let file = budget.stored(std::fs::File::open(path).at(path)?);
    reader::read(file, path)?.map_err(|other| discover::refusal(path, &other))
}
