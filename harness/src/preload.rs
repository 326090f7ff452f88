//! The embedded library from `preload/`, and how a command loads it.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use crate::supervisor::{prepend_path, variable};
use harness_triage::error::Result;

#[path = "../preload/src/layout.rs"]
pub mod layout;
#[path = "../preload/src/variables.rs"]
pub mod variables;

const VARIABLE: &str = "LD_PRELOAD";
const ASAN_OPTIONS: &str = "ASAN_OPTIONS";
const ANY_LINK_ORDER: &str = "verify_asan_link_order=0";

pub fn image() -> Result<&'static [u8]> {
    let image: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
    let why =
        "virtual GPUs, a chosen library and the recording of calls need x86-64 Linux with glibc";
    Some(image).filter(|image| !image.is_empty()).ok_or_else(|| error!(Hardware, "{why}"))
}

/// Whether `LD_PRELOAD`, which has no quoting, can hold `path`.
pub fn can_name(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// Puts `library` first in the command's `LD_PRELOAD`.
pub fn put_first(command: &mut Command, library: &Path) {
    let rest = variable(command, VARIABLE);
    command.env(VARIABLE, prepend_path(library, rest));
    // AddressSanitizer refuses to start behind any other library. These replace no allocator.
    let options = variable(command, ASAN_OPTIONS).unwrap_or_default();
    if !options.to_string_lossy().contains(ANY_LINK_ORDER) {
        command.env(ASAN_OPTIONS, prepend_path(Path::new(ANY_LINK_ORDER), Some(options)));
    }
}

pub fn set_variable(command: &mut Command, name: &CStr, value: impl AsRef<OsStr>) {
    command.env(OsStr::from_bytes(name.to_bytes()), value);
}
