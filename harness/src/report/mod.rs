//! Reports on disk: finding them, reading them and writing ours.

mod cases;
mod dialect;
mod input;
mod limits;
mod reader;
mod tokens;
mod viewer;
mod writer;
mod xml;

use std::path::Path;

pub use dialect::{failure_kind, skip_outcome};
#[cfg(fuzzing)]
pub use input::visit_bytes;
pub use input::{STANDARD_INPUT, visit};
pub use viewer::write_for_viewers;
pub use writer::write_junit;

use crate::error::{At, Result};
use crate::model::Run;

/// In a run folder.
pub const JUNIT: &str = "junit.xml";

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
    reader::read(file, path)?.map_err(|other| input::refusal(path, &other))
}
