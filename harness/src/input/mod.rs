//! Finds and reads reports: `discover.rs` walks directories and archives, `xml.rs` tokenizes XML,
//! `reader.rs` builds a run from the elements, and `cases.rs` merges retries and duplicates.
//!
//! # Adding a report dialect
//!
//! A dialect is one tool's use of JUnit XML. The code that reads it is in `dialect/`.
//!
//! 1. In `dialect/tools.rs`, add a constant with the tool's name and its command that reruns one
//!    test. Add an arm to `detect` that recognises the tool by its `<testsuite>` attributes.
//! 2. In `dialect/mod.rs`, add the tool's quirks, if it has any:
//!    - `failure_kind`: its messages for a timeout or a crash;
//!    - `Status::named` and `Element::named`: its own status words and child elements;
//!    - `Case::why_incomplete` and `is_shared_setup`: signs that the report lacks tests.
//! 3. Put a real report in `fixtures/reports/NAME/run.xml`, with an `expected.json` beside it.
//!    Accept the new snapshot of `tests/cli/explain.rs`, and test quirks in `tests/cli/dialects.rs`.
//! 4. Add a row to "Runners" in `docs/harness/reference/reports.md`.
//!
//! A tool that can stop at its first failure also needs a row in `adapters/command/fail_fast.rs`.

mod cases;
mod dialect;
mod discover;
mod limits;
mod reader;
mod xml;

use std::path::Path;

pub use dialect::{failure_kind, is_subtest_summary, skip_outcome, tools};
#[cfg(fuzzing)]
pub use discover::visit_bytes;
pub use discover::{STANDARD_INPUT, visit};

use harness_triage::error::{At, Result};
use harness_triage::model::Run;

/// Reads all runs in a report, a run directory, or a directory or archive that holds either.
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
    reader::read(file, path)?.at(path)
}
