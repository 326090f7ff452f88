//! The files that reports go to.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use rustix::fs::Access;

use harness_triage::error::{At, Result};

/// Checks that each flag's file can be written, and removes what is there.
pub fn clear(named: &[(&str, &Path)]) -> Result<()> {
    let mut places = Vec::new();
    for (flag, path) in named {
        let refuse = |why: &dyn Display| error!(Usage, "{flag} {}: {why}", path.display());
        let place = std::path::absolute(path).map_err(|error| refuse(&error).caused_by(error))?;
        if let Some((other, _)) = places.iter().find(|(_, other)| *other == place) {
            return Err(refuse(&format!("{other} names this file too")));
        }
        check(&place).map_err(|error| refuse(&error).caused_by(error))?;
        places.push((flag, place));
    }
    named.iter().try_for_each(|(_, path)| remove(path).at(path))
}

/// Missing folders are made only later: the run folder may be among them, and must be new or empty.
fn check(place: &Path) -> Result<()> {
    if place.is_dir() || place.as_os_str().as_encoded_bytes().ends_with(b"/") {
        bail!(Io, "this is a folder");
    }
    let nearest = place.ancestors().find(|path| path.exists()).unwrap_or(place);
    if nearest != place && !nearest.is_dir() {
        bail!(Io, "{} is not a folder", nearest.display());
    }
    rustix::fs::access(nearest, Access::WRITE_OK).map_err(|error| {
        error!(Io, "{} cannot be written: {error}", nearest.display()).caused_by(error)
    })
}

/// A link or a device, such as `/dev/stdout`, stays.
fn remove(path: &Path) -> std::io::Result<()> {
    match path.symlink_metadata() {
        Ok(about) if about.is_file() => std::fs::remove_file(path),
        _ => Ok(()),
    }
}

/// Half of a report could lack its failures, so none is left.
pub fn save<E: std::error::Error + Send + Sync + 'static>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> std::result::Result<(), E>,
) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).at(path)?;
    let mut out = BufWriter::new(File::create(path).at(path)?);
    write(&mut out).at(path).and_then(|()| out.flush().at(path)).inspect_err(|_| drop(remove(path)))
}
