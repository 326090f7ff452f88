//! Finds the runs in files, directories, archives and standard input.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};

use super::limits::{self, Budget};
use super::reader::{self, NotAReport};
use crate::files::Peeked;
use crate::store::record;
use harness_triage::error::{At, Result};
use harness_triage::model::{GapKind, Run};

pub const STANDARD_INPUT: &str = "-";
const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
/// The offset and the value of a tar file's magic bytes.
const TAR: (usize, &[u8]) = (257, b"ustar");
const TAR_BLOCK: u64 = 512;
/// The suffixes of files that may hold reports. A compression's suffix may follow.
const REPORT_SUFFIXES: [&str; 4] = [".xml", ".zip", ".tar", ".tgz"];
/// Unsupported formats. They are reported, since skipping such a file could lose a failure.
const OTHER_COMPRESSIONS: [&str; 8] =
    [".bz2", ".xz", ".zst", ".zstd", ".lz4", ".lzma", ".br", ".z"];
const OTHER_ARCHIVES: [&str; 6] = [".7z", ".rar", ".tbz", ".tbz2", ".txz", ".tzst"];

/// Calls `on_run` for each run at `path`. An unreadable report becomes a run with only a gap.
pub fn visit(path: &Path, on_run: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { on_run, found: 0, modified: None };
    if path == Path::new(STANDARD_INPUT) {
        let (budget, location) = (Budget::default(), Location::explicit("standard input".into()));
        finder.stream(&mut budget.stored(io::stdin().lock()), &location, &budget)
    } else if path.metadata().at(path)?.is_dir() {
        finder.dir(path)
    } else {
        finder.file(&Location::explicit(path.into()))
    }
}

#[cfg(fuzzing)]
pub fn visit_bytes(mut bytes: &[u8], on_run: &mut dyn FnMut(Run) -> Result<()>) -> Result<()> {
    let mut finder = Finder { on_run, found: 0, modified: None };
    finder.stream(&mut bytes, &Location::explicit("input".into()), &Budget::default())
}

struct Location {
    /// Continues into archives, as if they were directories.
    path: PathBuf,
    /// Whether the user named this file. A discovered file need not be a report.
    is_explicit: bool,
    depth: usize,
}

impl Location {
    fn explicit(path: PathBuf) -> Self {
        Self { path, is_explicit: true, depth: 0 }
    }

    fn nested(&self, path: PathBuf, is_explicit: bool) -> Result<Self> {
        if self.depth == limits::ARCHIVE_DEPTH {
            return Err(format!("archives are nested more than {} deep", self.depth)).at(&path);
        }
        Ok(Self { path, is_explicit, depth: self.depth + 1 })
    }
}

/// The file's name in lower case, without a `.gz`.
fn normalized_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).to_owned()
}

fn is_record(path: &Path) -> bool {
    normalized_name(path) == record::FILE
}

fn may_hold_reports(name: &str) -> bool {
    name == record::FILE || REPORT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

fn is_unsupported(path: &Path) -> bool {
    let name = normalized_name(path);
    OTHER_ARCHIVES.iter().any(|suffix| name.ends_with(suffix))
        || OTHER_COMPRESSIONS.iter().any(|end| name.strip_suffix(end).is_some_and(may_hold_reports))
}

/// Selects the files to read in a directory or an archive. Of a run directory, that is its record.
fn select_reports<T>(mut files: Vec<(PathBuf, T)>) -> Vec<(PathBuf, T)> {
    let records = files.iter().filter(|(path, _)| is_record(path));
    let run_dirs: HashSet<_> =
        records.filter_map(|(path, _)| Some(path.parent()?.to_owned())).collect();
    files.retain(|(path, _)| {
        let name = normalized_name(path);
        let mut dirs = path.ancestors().skip(if is_record(path) { 2 } else { 1 });
        // macOS stores a file's attributes in a second file, whose name starts with `._`.
        (may_hold_reports(&name) || is_unsupported(path))
            && !name.starts_with("._")
            && !dirs.any(|dir| run_dirs.contains(dir))
    });
    files.sort_by(|a, b| a.0.cmp(&b.0));
    files
}

struct Finder<'a> {
    on_run: &'a mut dyn FnMut(Run) -> Result<()>,
    found: usize,
    /// The modification time of the current file on disk.
    modified: Option<DateTime<Utc>>,
}

impl Finder<'_> {
    fn emit(&mut self, run: Run, path: &Path) -> Result<()> {
        self.found += 1;
        (self.on_run)(Run { source: path.display().to_string(), modified: self.modified, ..run })
    }

    fn emit_gap(&mut self, path: &Path, why: &str) -> Result<()> {
        let problems = vec![GapKind::InvalidInput.gap(format!("{} {why}", path.display()))];
        self.emit(Run { problems, ..Run::default() }, path)
    }

    fn emit_damaged(&mut self, path: &Path, error: io::Error) -> Result<()> {
        match error.kind() {
            limits::EXCEEDED | io::ErrorKind::Unsupported => Err(error).at(path),
            _ => self.emit_gap(path, &format!("is cut short or damaged: {error}")),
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
        for (path, ()) in select_reports(files) {
            self.file(&Location { path, is_explicit: false, depth: 0 })?;
        }
        if self.found == 0 { self.emit_gap(dir, "holds no report") } else { Ok(()) }
    }

    fn file(&mut self, location: &Location) -> Result<()> {
        let (path, budget) = (&location.path, Budget::default());
        let mut file = File::open(path).at(path)?;
        let metadata = file.metadata().at(path)?;
        self.modified = metadata.modified().ok().map(DateTime::from);
        if metadata.len() > limits::FILE_BYTES {
            return Err(limits::too_large("it", limits::FILE_BYTES)).at(path);
        }
        if metadata.is_file() {
            let is_zip = is_zip(Peeked::new(&file).start());
            file.rewind().at(path)?;
            if is_zip {
                budget.add_stored(metadata.len()).at(path)?;
                return self.zip(file, location, &budget);
            }
        }
        self.stream(&mut budget.stored(file), location, &budget)
    }

    /// Detects the format from the content, since a pipe has no file name.
    fn stream(&mut self, input: &mut dyn Read, location: &Location, budget: &Budget) -> Result<()> {
        let (mut input, path) = (Peeked::new(input), &location.path);
        let start = input.start();
        let is_tar = start.get(TAR.0..).is_some_and(|rest| rest.starts_with(TAR.1));
        if is_unsupported(path) {
            let why = "is packed in a way that the harness cannot read; unpack it first";
            match location.is_explicit {
                true => Err(error!(InvalidData, "{} {why}", path.display())),
                false => self.emit_gap(path, why),
            }
        } else if start.starts_with(GZIP) {
            let mut unpacked = budget.unpacked(flate2::read::MultiGzDecoder::new(input));
            self.stream(
                &mut unpacked,
                &location.nested(path.clone(), location.is_explicit)?,
                budget,
            )
        } else if is_zip(start) || is_tar {
            // `select_reports` needs all names first, and a zip's index is at its end.
            let mut copy = tempfile::tempfile().at(&std::env::temp_dir())?;
            match io::copy(&mut input, &mut copy) {
                Ok(_) if is_tar => self.tar(copy, location, budget),
                Ok(_) => self.zip(copy, location, budget),
                Err(error) => self.emit_damaged(path, error),
            }
        } else if is_record(path) || start.starts_with(record::START) {
            self.emit(record::read(input, path)?, path)
        } else {
            match reader::read(input, path)? {
                Ok(run) => self.emit(run, path),
                Err(other) if location.is_explicit => Err(other).at(path),
                // A failed download leaves the server's error page instead of the report.
                Err(NotAReport::OtherRoot(root))
                    if root.eq_ignore_ascii_case("html") || root == "Error" =>
                {
                    self.emit_gap(path, "is a web page")
                }
                // Other XML, such as coverage data or `--junit` output, is often next to reports.
                Err(_) => Ok(()),
            }
        }
    }

    fn zip(&mut self, file: File, location: &Location, budget: &Budget) -> Result<()> {
        let path = &location.path;
        let mut archive = match zip::ZipArchive::new(io::BufReader::new(file)) {
            Ok(archive) => archive,
            Err(error) => return self.emit_damaged(path, error.into()),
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
        for (path, index) in select_reports(files) {
            let location = location.nested(path, false)?;
            let entry = archive.by_index(index).at(&location.path)?;
            budget.check_unpacked(entry.size()).at(&location.path)?;
            self.stream(&mut budget.unpacked(entry), &location, budget)?;
        }
        self.end_archive(location, before)
    }

    fn tar(&mut self, mut file: File, location: &Location, budget: &Budget) -> Result<()> {
        let files = match tar_index(&file, &location.path) {
            Ok(files) => files,
            Err(error) => return self.emit_damaged(&location.path, error),
        };
        let before = self.found;
        for (path, (start, size)) in select_reports(files) {
            file.seek(SeekFrom::Start(start)).at(&path)?;
            self.stream(&mut (&file).take(size), &location.nested(path, false)?, budget)?;
        }
        self.end_archive(location, before)
    }

    fn end_archive(&mut self, location: &Location, found_before: usize) -> Result<()> {
        match self.found == found_before && location.is_explicit {
            true => self.emit_gap(&location.path, "holds no report"),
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
            return Err(io::Error::new(limits::EXCEEDED, why));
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
