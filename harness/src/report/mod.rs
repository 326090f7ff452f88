//! Reports on disk: finding them, reading them and writing ours.

mod dialect;
mod reader;
mod writer;
mod xml;

use std::path::Path;

pub use dialect::{SKIPPED_MODULE, failure_kind, skip_outcome};
pub use writer::write_junit;

use crate::error::{At, Error, Result};
use crate::model::Run;
use crate::record;

/// The runs in a report, a run folder, or a folder with any number of either.
pub fn load(path: &Path) -> Result<Vec<Run>> {
    if path.file_name().is_some_and(|name| name == record::FILE) {
        return Ok(vec![record::read(path)?]);
    }
    if !path.metadata().at(path)?.is_dir() {
        return Ok(vec![read_junit(path)?]);
    }
    let mut runs = Vec::new();
    let mut entries =
        walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry.at(path)?;
        let (found, is_folder) = (entry.path(), entry.file_type().is_dir());
        if is_folder && found.join(record::FILE).exists() {
            runs.push(record::read(&found.join(record::FILE))?);
            entries.skip_current_dir();
        } else if !is_folder
            && found.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xml"))
        {
            // Other XML, such as coverage data, often lies beside reports.
            runs.extend(reader::read(found)?.ok());
        }
    }
    if runs.is_empty() {
        runs.push(Run {
            problems: vec![format!("{} holds no report", path.display())],
            ..Run::default()
        });
    }
    Ok(runs)
}

pub fn read_junit(path: &Path) -> Result<Run> {
    reader::read(path)?.map_err(|root| {
        Error(format!("{}: this is not a JUnit report: its root is <{root}>", path.display()))
    })
}
