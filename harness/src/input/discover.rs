//! Finds the runs in files, folders, archives and standard input.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};

use super::limits::{self, Budget};
use super::reader::{self, NoRun};
use crate::files::Peeked;
use crate::store::record;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{GapKind, Run};

pub const STANDARD_INPUT: &str = "-";
const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
/// Where a tar file says what it is.
const TAR: (usize, &[u8]) = (257, b"ustar");
const TAR_BLOCK: u64 = 512;
/// The endings of files that may hold reports, each perhaps before a compression's.
const READ: [&str; 4] = [".xml", ".zip", ".tar", ".tgz"];
/// Compressions and archives that we cannot open. To pass over one could lose a failure.
const OTHER_COMPRESSIONS: [&str; 8] =
    [".bz2", ".xz", ".zst", ".zstd", ".lz4", ".lzma", ".br", ".z"];
const OTHER_ARCHIVES: [&str; 6] = [".7z", ".rar", ".tbz", ".tbz2", ".txz", ".tzst"];

/// Gives `each` the runs at `path`, one at a time. What should be a run and is none comes as a
/// run with nothing but a problem.
pub fn visit(path: &Path, each: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { each, found: 0, modified: None };
    if path == Path::new(STANDARD_INPUT) {
        let (budget, place) = (Budget::default(), Location::named("standard input".into()));
        finder.stream(&mut budget.stored(io::stdin().lock()), &place, &budget)
    } else if path.metadata().at(path)?.is_dir() {
        finder.dir(path)
    } else {
        finder.file(&Location::named(path.into()))
    }
}

#[cfg(fuzzing)]
pub fn visit_bytes(mut bytes: &[u8], each: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { each, found: 0, modified: None };
    finder.stream(&mut bytes, &Location::named("input".into()), &Budget::default())
}

struct Location {
    /// Goes on into archives, as if they were folders.
    path: PathBuf,
    /// Whether the user named it. What was only found may be something else than a report.
    is_named: bool,
    depth: usize,
}

impl Location {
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

fn may_hold_reports(name: &str) -> bool {
    name == record::FILE || READ.iter().any(|ending| name.ends_with(ending))
}

fn is_unreadable(path: &Path) -> bool {
    let name = plain_name(path);
    OTHER_ARCHIVES.iter().any(|ending| name.ends_with(ending))
        || OTHER_COMPRESSIONS.iter().any(|end| name.strip_suffix(end).is_some_and(may_hold_reports))
}

/// Of the files of a folder or an archive, those to read. A run folder's record stands for all
/// else in that folder.
fn worth_reading<T>(mut files: Vec<(PathBuf, T)>) -> Vec<(PathBuf, T)> {
    let records = files.iter().filter(|(path, _)| is_record(path));
    let run_dirs: HashSet<_> =
        records.filter_map(|(path, _)| Some(path.parent()?.to_owned())).collect();
    files.retain(|(path, _)| {
        let name = plain_name(path);
        let mut dirs = path.ancestors().skip(if is_record(path) { 2 } else { 1 });
        // macOS puts a file's attributes in a twin whose name starts with `._`.
        (may_hold_reports(&name) || is_unreadable(path))
            && !name.starts_with("._")
            && !dirs.any(|dir| run_dirs.contains(dir))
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
        let problems = vec![GapKind::InvalidInput.gap(format!("{} {why}", path.display()))];
        self.give(Run { problems, ..Run::default() }, path)
    }

    fn damaged(&mut self, path: &Path, error: io::Error) -> Result<()> {
        match error.kind() {
            limits::PASSED | io::ErrorKind::Unsupported => Err(error).at(path),
            _ => self.lost(path, &format!("is cut short or damaged: {error}")),
        }
    }

    fn dir(&mut self, dir: &Path) -> Result<()> {
        let mut files = Vec::new();
        let mut entries = walkdir::WalkDir::new(dir).follow_links(true).into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.at(dir)?;
            let record = entry.path().join(record::FILE);
            if entry.file_type().is_file() {
                files.push((entry.into_path(), ()));
            } else if record.exists() {
                files.push((record, ()));
                entries.skip_current_dir();
            }
        }
        for (path, ()) in worth_reading(files) {
            self.file(&Location { path, is_named: false, depth: 0 })?;
        }
        if self.found == 0 { self.lost(dir, "holds no report") } else { Ok(()) }
    }

    fn file(&mut self, place: &Location) -> Result<()> {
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
                return self.zip(file, place, &budget);
            }
        }
        self.stream(&mut budget.stored(file), place, &budget)
    }

    /// Goes by the content, since a pipe has no name.
    fn stream(&mut self, input: &mut dyn Read, place: &Location, budget: &Budget) -> Result<()> {
        let (mut input, path) = (Peeked::new(input), &place.path);
        let start = input.start();
        let is_tar = start.get(TAR.0..).is_some_and(|rest| rest.starts_with(TAR.1));
        if is_unreadable(path) {
            let why = "is packed in a way that the harness cannot read; unpack it first";
            match place.is_named {
                true => Err(error!(InvalidData, "{} {why}", path.display())),
                false => self.lost(path, why),
            }
        } else if start.starts_with(GZIP) {
            let mut unpacked = budget.unpacked(flate2::read::MultiGzDecoder::new(input));
            self.stream(&mut unpacked, &place.inside(path.clone(), place.is_named)?, budget)
        } else if is_zip(start) || is_tar {
            // All names must be known first, and a zip's index is at its end.
            let mut copy = tempfile::tempfile().at(&std::env::temp_dir())?;
            match io::copy(&mut input, &mut copy) {
                Ok(_) if is_tar => self.tar(copy, place, budget),
                Ok(_) => self.zip(copy, place, budget),
                Err(error) => self.damaged(path, error),
            }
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

    fn zip(&mut self, file: File, place: &Location, budget: &Budget) -> Result<()> {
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
        self.end_archive(place, before)
    }

    fn tar(&mut self, mut file: File, place: &Location, budget: &Budget) -> Result<()> {
        let files = match tar_index(&file, &place.path) {
            Ok(files) => files,
            Err(error) => return self.damaged(&place.path, error),
        };
        let before = self.found;
        for (path, (start, size)) in worth_reading(files) {
            file.seek(SeekFrom::Start(start)).at(&path)?;
            self.stream(&mut (&file).take(size), &place.inside(path, false)?, budget)?;
        }
        self.end_archive(place, before)
    }

    fn end_archive(&mut self, place: &Location, found_before: usize) -> Result<()> {
        match self.found == found_before && place.is_named {
            true => self.lost(&place.path, "holds no report"),
            false => Ok(()),
        }
    }
}

/// The start and the size of each file in a tar archive.
fn tar_index(mut file: &File, path: &Path) -> io::Result<Vec<(PathBuf, (u64, u64))>> {
    file.rewind()?;
    let (mut archive, mut files, mut end) = (tar::Archive::new(file), Vec::new(), 0);
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        if files.len() == limits::ARCHIVE_ENTRIES {
            let why = format!("it has more than {} files", limits::ARCHIVE_ENTRIES);
            return Err(io::Error::new(limits::PASSED, why));
        }
        let (start, size) = (entry.raw_file_position(), entry.header().entry_size()?);
        end = start.saturating_add(size);
        if entry.header().entry_type().is_file() {
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            files.push((path.join(name.trim_start_matches('/')), (start, size)));
        }
    }
    // An empty block marks the end. Without it, whole files may be missing.
    match file.metadata()?.len() / TAR_BLOCK > end.div_ceil(TAR_BLOCK) {
        true => Ok(files),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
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
    error!(InvalidData, "{}: {why}", path.display())
}
