//! Finds the runs in files, folders, archives and standard input.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};

use super::limits::{self, Budget};
use super::reader::{self, NoRun};
use crate::error::{At, Error, Result};
use crate::model::Run;
use crate::record;
use crate::text::Peeked;

pub const STANDARD_INPUT: &str = "-";
const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
/// Where a tar file says what it is.
const TAR: (usize, &[u8]) = (257, b"ustar");

/// Gives `each` the runs at `path`, one at a time. What should be a run and is none comes as a
/// run with nothing but a problem.
pub fn visit(path: &Path, each: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { each, found: 0, modified: None };
    if path == Path::new(STANDARD_INPUT) {
        let (budget, place) = (Budget::default(), Place::named("standard input".into()));
        finder.stream(&mut budget.stored(io::stdin().lock()), &place, &budget)
    } else if path.metadata().at(path)?.is_dir() {
        finder.folder(path)
    } else {
        finder.file(&Place::named(path.into()))
    }
}

#[cfg(fuzzing)]
pub fn visit_bytes(mut bytes: &[u8], each: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { each, found: 0, modified: None };
    finder.stream(&mut bytes, &Place::named("input".into()), &Budget::default())
}

struct Place {
    /// Goes on into archives, as if they were folders.
    path: PathBuf,
    /// Whether the user named it. What was only found may be something else than a report.
    is_named: bool,
    depth: usize,
}

impl Place {
    fn named(path: PathBuf) -> Self {
        Self { path, is_named: true, depth: 0 }
    }

    fn inside(&self, path: PathBuf, is_named: bool) -> Result<Self> {
        if self.depth == limits::ARCHIVE_DEPTH {
            return Err(format!("archives are nested more than {} deep", self.depth)).at(&path);
        }
        Ok(Self { path, is_named, depth: self.depth + 1 })
    }
}

/// The file's name in lower case, without a `.gz`.
fn plain_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).to_owned()
}

fn is_record(path: &Path) -> bool {
    plain_name(path) == record::FILE
}

/// Of the files of a folder or an archive, those to read. A run folder's record stands for all
/// else in that folder.
fn worth_reading<T>(mut files: Vec<(PathBuf, T)>) -> Vec<(PathBuf, T)> {
    let records = files.iter().filter(|(path, _)| is_record(path));
    let run_folders: HashSet<_> =
        records.filter_map(|(path, _)| Some(path.parent()?.to_owned())).collect();
    files.retain(|(path, _)| {
        let name = plain_name(path);
        let mut folders = path.ancestors().skip(if is_record(path) { 2 } else { 1 });
        // macOS puts a file's attributes in a twin whose name starts with `._`.
        (is_record(path) || name.ends_with(".xml") || name.ends_with(".zip"))
            && !name.starts_with("._")
            && !folders.any(|folder| run_folders.contains(folder))
    });
    files.sort_by(|a, b| a.0.cmp(&b.0));
    files
}

struct Finder<'a> {
    each: &'a mut dyn FnMut(Run) -> Result<()>,
    found: usize,
    /// Of the file on disk that is being read.
    modified: Option<DateTime<Utc>>,
}

impl Finder<'_> {
    fn give(&mut self, run: Run, path: &Path) -> Result<()> {
        self.found += 1;
        (self.each)(Run { source: path.display().to_string(), modified: self.modified, ..run })
    }

    fn lost(&mut self, path: &Path, why: &str) -> Result<()> {
        let problems = vec![format!("{} {why}", path.display())];
        self.give(Run { problems, ..Run::default() }, path)
    }

    fn damaged(&mut self, path: &Path, error: io::Error) -> Result<()> {
        match error.kind() {
            limits::PASSED | io::ErrorKind::Unsupported => Err(error).at(path),
            _ => self.lost(path, &format!("is cut short or damaged: {error}")),
        }
    }

    fn folder(&mut self, folder: &Path) -> Result<()> {
        let mut files = Vec::new();
        let mut entries = walkdir::WalkDir::new(folder).follow_links(true).into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.at(folder)?;
            let record = entry.path().join(record::FILE);
            if entry.file_type().is_file() {
                files.push((entry.into_path(), ()));
            } else if record.exists() {
                files.push((record, ()));
                entries.skip_current_dir();
            }
        }
        for (path, ()) in worth_reading(files) {
            self.file(&Place { path, is_named: false, depth: 0 })?;
        }
        if self.found == 0 { self.lost(folder, "holds no report") } else { Ok(()) }
    }

    fn file(&mut self, place: &Place) -> Result<()> {
        let (path, budget) = (&place.path, Budget::default());
        let mut file = File::open(path).at(path)?;
        let about = file.metadata().at(path)?;
        self.modified = about.modified().ok().map(DateTime::from);
        if about.len() > limits::BYTES {
            return Err(limits::too_large("it", limits::BYTES)).at(path);
        }
        if about.is_file() {
            let is_zip = is_zip(Peeked::new(&file).start());
            file.rewind().at(path)?;
            if is_zip {
                budget.add_stored(about.len()).at(path)?;
                return self.archive(file, place, &budget);
            }
        }
        self.stream(&mut budget.stored(file), place, &budget)
    }

    /// Goes by the content, since a pipe has no name.
    fn stream(&mut self, input: &mut dyn Read, place: &Place, budget: &Budget) -> Result<()> {
        let (mut input, path) = (Peeked::new(input), &place.path);
        let start = input.start();
        if start.starts_with(GZIP) {
            let mut unpacked = budget.unpacked(flate2::read::MultiGzDecoder::new(input));
            self.stream(&mut unpacked, &place.inside(path.clone(), place.is_named)?, budget)
        } else if is_zip(start) {
            // A zip's index is at its end.
            let mut copy = tempfile::tempfile().at(&std::env::temp_dir())?;
            match io::copy(&mut input, &mut copy) {
                Ok(_) => self.archive(copy, place, budget),
                Err(error) => self.damaged(path, error),
            }
        } else if start.get(TAR.0..).is_some_and(|rest| rest.starts_with(TAR.1)) {
            Err("this is a tar file; unpack it first").at(path)
        } else if is_record(path) || start.starts_with(record::START) {
            self.give(record::read(input, path)?, path)
        } else {
            match reader::read(input, path)? {
                Ok(run) => self.give(run, path),
                Err(other) if place.is_named => Err(refusal(path, &other)),
                // A failed download leaves a server's error in a report's place.
                Err(NoRun::Foreign(root))
                    if root.eq_ignore_ascii_case("html") || root == "Error" =>
                {
                    self.lost(path, "is a web page")
                }
                // Other XML, such as coverage data or ours for viewers, often lies beside reports.
                Err(_) => Ok(()),
            }
        }
    }

    fn archive(&mut self, file: File, place: &Place, budget: &Budget) -> Result<()> {
        let path = &place.path;
        let mut archive = match zip::ZipArchive::new(io::BufReader::new(file)) {
            Ok(archive) => archive,
            Err(error) => return self.damaged(path, error.into()),
        };
        if archive.len() > limits::ARCHIVE_ENTRIES {
            return Err(format!("it has more than {} files", limits::ARCHIVE_ENTRIES)).at(path);
        }
        let mut files = Vec::new();
        for index in 0..archive.len() {
            let entry = archive.by_index_data(index).at(path)?;
            // Names are only shown: nothing is unpacked to disk.
            let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
            if !name.ends_with('/') {
                files.push((path.join(name.trim_start_matches('/')), index));
            }
        }
        let before = self.found;
        for (path, index) in worth_reading(files) {
            let place = place.inside(path, false)?;
            let entry = archive.by_index(index).at(&place.path)?;
            budget.allows(entry.size()).at(&place.path)?;
            self.stream(&mut budget.unpacked(entry), &place, budget)?;
        }
        match self.found == before && place.is_named {
            true => self.lost(path, "holds no report"),
            false => Ok(()),
        }
    }
}

fn is_zip(start: &[u8]) -> bool {
    ZIP.iter().any(|mark| start.starts_with(mark))
}

pub fn refusal(path: &Path, other: &NoRun) -> Error {
    let why = match other {
        NoRun::Foreign(root) => &format!("this is not a JUnit report: its root is <{root}>"),
        NoRun::ForViewers => {
            "--junit wrote this for CI viewers, and it hides known failures; \
             use the run folder or the runner's own report"
        }
    };
    Error(format!("{}: {why}", path.display()))
}
