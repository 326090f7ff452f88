//! The file whose functions create a communicator is the library that a test really uses.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::environment::path;
use crate::loader::{self, Address};
use crate::variables;

/// Records the file that holds `function`. If this fails, the harness finds no proof of its use.
pub fn record_use(function: Address) {
    let Some(dir) = path(variables::USES) else { return };
    let loaded_as = Path::new(OsStr::from_bytes(loader::path_at(function)));
    let file = loaded_as.canonicalize().unwrap_or(loaded_as.to_owned());
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let _ = std::fs::File::create_new(dir.join(format!("{:016x}", hasher.finish())))
        .and_then(|mut record| record.write_all(file.as_os_str().as_bytes()));
}
