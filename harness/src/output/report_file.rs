//! Writes report files.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use rustix::fs::Access;

use harness_triage::error::{At, Result};

/// Checks that each flag's file is writable, then removes the old files.
pub fn clear(files: &[(&str, &Path)]) -> Result<()> {
    let mut seen = Vec::new();
    for (flag, path) in files {
        let refuse = |why: &dyn Display| error!(Usage, "{flag} {}: {why}", path.display());
        let absolute =
            std::path::absolute(path).map_err(|error| refuse(&error).caused_by(error))?;
        if let Some((other, _)) = seen.iter().find(|(_, other)| *other == absolute) {
            return Err(refuse(&format!("{other} names this file too")));
        }
        check_writable(&absolute).map_err(|error| refuse(&error).caused_by(error))?;
        seen.push((flag, absolute));
    }
    files.iter().try_for_each(|(_, path)| remove(path).at(path))
}

/// Creates no directory: a missing parent may be the run directory, which must be new or empty.
fn check_writable(absolute: &Path) -> Result<()> {
    if absolute.is_dir() || absolute.as_os_str().as_encoded_bytes().ends_with(b"/") {
        bail!(Io, "this is a directory");
    }
    let nearest = absolute.ancestors().find(|path| path.exists()).unwrap_or(absolute);
    if nearest != absolute && !nearest.is_dir() {
        bail!(Io, "{} is not a directory", nearest.display());
    }
    rustix::fs::access(nearest, Access::WRITE_OK).map_err(|error| {
        error!(Io, "{} cannot be written: {error}", nearest.display()).caused_by(error)
    })
}

/// Removes only a regular file. A symlink or a device, such as `/dev/stdout`, stays.
fn remove(path: &Path) -> std::io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_file() => std::fs::remove_file(path),
        _ => Ok(()),
    }
}

/// Removes the file if writing fails, since a partial report could lack its failures.
pub fn save<E: std::error::Error + Send + Sync + 'static>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> std::result::Result<(), E>,
) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).at(path)?;
    let mut out = BufWriter::new(File::create(path).at(path)?);
    write(&mut out).at(path).and_then(|()| out.flush().at(path)).inspect_err(|_| drop(remove(path)))
}
