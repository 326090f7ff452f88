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
            match reader::read(found)? {
                Ok(run) => runs.push(run),
                // A failed download leaves an error page in a report's place.
                Err(root) if root.eq_ignore_ascii_case("html") => {
                    runs.push(lost(format!("{} is a web page", found.display())))
                }
                // Other XML, such as coverage data, often lies beside reports.
                Err(_) => {}
            }
        }
    }
    if runs.is_empty() {
        runs.push(lost(format!("{} holds no report", path.display())));
    }
    Ok(runs)
}

fn lost(problem: String) -> Run {
    Run { problems: vec![problem], ..Run::default() }
}

pub fn read_junit(path: &Path) -> Result<Run> {
    reader::read(path)?.map_err(|root| {
        Error(format!("{}: this is not a JUnit report: its root is <{root}>", path.display()))
    })
}
