//! The step summary and the annotations of GitHub Actions.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::console::warn;
use super::page::Page;
use super::{Render, annotations, markdown};
use harness_triage::error::{At, Result};
use harness_triage::evaluate::TriageReport;

const VARIABLE: &str = "GITHUB_STEP_SUMMARY";
/// GitHub drops all of a larger summary, with what other commands of the step wrote.
const SUMMARY_BYTES: u64 = 1 << 20;

pub fn publish(report: &TriageReport) {
    let page = report.page();
    let _ = std::io::stderr().write_all(annotations(&page, report.verdict()).as_bytes());
    let appended = match std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => append(Path::new(&path), &page),
        None => Err(error!(Io, "{VARIABLE} is not set")),
    };
    appended.unwrap_or_else(|error| warn("the step summary lacks the verdict", &error));
}

fn append(path: &Path, page: &Page) -> Result<()> {
    let mut file = File::options().append(true).create(true).open(path).at(path)?;
    let used = file.metadata().at(path)?.len();
    // What is there may end in the middle of a line, or in HTML that only an empty line ends.
    let gap = if used == 0 { "" } else { "\n\n" };
    let room = SUMMARY_BYTES.saturating_sub(used + gap.len() as u64) as usize;
    match markdown::within(page, room.min(markdown::COMMENT_BYTES)) {
        text if text.len() > room => Err("it is at GitHub's limit of 1 MiB").at(path),
        text => file.write_all((gap.to_owned() + &text).as_bytes()).at(path),
    }
}
