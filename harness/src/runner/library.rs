//! The collective library that a suite is to test, and the proof that it did.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::cache_key::hash_file;
use super::session::Session;
use crate::preload::{self, variables};
use crate::supervisor::{THIS_PROGRAM, probe};
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Facts, LIBRARY_FILE};

/// The hidden command that runs [`identify`].
pub const COMMAND: &str = "library-probe";
const MIN_VERSION_TO_SHARE_GPU: [c_int; 2] = [2, 30];

#[derive(Serialize, Deserialize)]
pub struct Identity {
    name: String,
    version: [c_int; 3],
}

pub struct Library {
    /// The canonical path.
    file: PathBuf,
    modified: SystemTime,
    /// A path to the file that `LD_PRELOAD` can hold.
    preloaded: PathBuf,
    /// Where tests record which library they used. It is in the run directory, to survive a resume.
    usage_dir: PathBuf,
}

/// Loads the library, so it must run in a separate process.
pub fn identify(file: &Path) -> probe::Reply<Identity> {
    let cause = |error: libloading::Error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    };
    let mut code = 0;
    // SAFETY: the user chose this library to be run, and the type is `ncclGetVersion`'s signature.
    let library = unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(file).map_err(cause)?);
        let version = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
        if version.map_err(|_| "it has no ncclGetVersion")?(&mut code) != 0 {
            return Err("its ncclGetVersion fails".into());
        }
        library
    };
    // SAFETY: the symbol is only looked up, and never dereferenced.
    let has = |symbol: &str| unsafe { library.get::<*const ()>(symbol).is_ok() };
    let name = match (has("commlibBarrier"), has("hipGetDevice")) {
        (true, _) => "comm-lib",
        (_, true) => "rccl",
        _ => "nccl",
    };
    // Releases up to 2.8 had one digit for the minor number.
    let major = if code < 10000 { 1000 } else { 10000 };
    Ok(Identity { name: name.into(), version: [code / major, code % major / 100, code % 100] })
}

impl Library {
    /// Probes the library and returns its facts. `usage_dir_name` is relative to the run directory.
    pub fn open(session: &Session, path: &Path, usage_dir_name: &str) -> Result<(Self, Facts)> {
        let (context, file) = (session.context, path.canonicalize().at(path)?);
        let mut probe = session.environment.program(Path::new(THIS_PROGRAM));
        probe.arg(COMMAND).arg(&file).current_dir(&context.config.root);
        let failed = |why| error!(InvalidData, "loading this library failed: {why}").caused_by(why);
        let output = session.output_of(probe, "library").map_err(failed).at(&file)?;
        let found: probe::Reply<Identity> = probe::read(&output).at(&file)?;
        let unusable = |why| error!(InvalidData, "this is no usable NCCL or RCCL: {why}");
        let Identity { name, version } = found.map_err(unusable).at(&file)?;
        let dotted = version.map(|part| part.to_string()).join(".");
        let can_share_gpu = name != "nccl" || version[..2] >= MIN_VERSION_TO_SHARE_GPU[..];
        if context.node.is_virtual() && !can_share_gpu {
            let why = format!("this is NCCL {dotted}, and virtual GPUs need 2.30 or later");
            bail!(InvalidData, "{}: {why}", file.display());
        }
        let modified = file.metadata().and_then(|metadata| metadata.modified()).at(&file)?;
        let facts = Facts::from([
            ("library".into(), name),
            ("library_version".into(), dotted),
            (LIBRARY_FILE.into(), file.display().to_string()),
            ("library_sha256".into(), hash_file(&file)?),
        ]);
        let usage_dir = context.dir.join(usage_dir_name).join(session.variant.file_name());
        std::fs::create_dir_all(&usage_dir).at(&usage_dir)?;
        let preloaded = context.scratch.name_for_loader(&file)?;
        Ok((Self { file, modified, preloaded, usage_dir }, facts))
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn apply_to(&self, command: &mut Command) {
        preload::put_first(command, &self.preloaded);
        preload::set_variable(command, variables::LIBRARY, &self.preloaded);
        preload::set_variable(command, variables::USES, &self.usage_dir);
    }

    /// Fails if the tests used another library file. Returns whether any test used this one.
    pub fn verify(&self) -> Result<bool> {
        let (mut used, file) = (Vec::new(), self.file.display());
        for entry in self.usage_dir.read_dir().at(&self.usage_dir)? {
            let path = entry.and_then(|entry| std::fs::read(entry.path())).at(&self.usage_dir)?;
            used.push(PathBuf::from(OsStr::from_bytes(&path)));
        }
        used.sort();
        let modified = self.file.metadata().and_then(|metadata| metadata.modified()).ok();
        match used.iter().find(|path| **path != self.file) {
            // A process that was killed while writing leaves an empty file.
            Some(path) if path.as_os_str().is_empty() => {
                Err(error!(Library, "a test used a library that may not be {file}"))
            }
            Some(path) => Err(error!(Library, "tests used {} in place of {file}", path.display())),
            None if modified != Some(self.modified) => {
                bail!(Library, "{file} changed during the run")
            }
            None => Ok(!used.is_empty()),
        }
    }

    pub fn unused_error(&self) -> Error {
        let causes = "these tests start none, have NCCL linked in, or have lost LD_PRELOAD";
        error!(Library, "no test started a communicator with {}; {causes}", self.file.display())
    }
}
