//! The collective library that a suite is to test, and the proof that it did.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::preload::{self, variables};
use super::session::Session;
use crate::supervisor::{THIS_PROGRAM, probe};
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Facts, LIBRARY_FILE};

/// The hidden command that runs [`identify`].
pub const COMMAND: &str = "library-probe";
/// The first NCCL that lets ranks share a GPU.
const SHARES_A_GPU: [c_int; 2] = [2, 30];

#[derive(Serialize, Deserialize)]
pub struct Identity {
    name: String,
    version: [c_int; 3],
}

pub struct Library {
    /// Without links.
    file: PathBuf,
    modified: SystemTime,
    /// A path to it that `LD_PRELOAD` can hold.
    preloaded: PathBuf,
    /// In the run folder, so that a resumed run keeps what its first part saw.
    uses: PathBuf,
}

/// Loads the file, so it belongs in a process of its own.
pub fn identify(file: &Path) -> probe::Reply<Identity> {
    let cause = |error: libloading::Error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    };
    let mut code = 0;
    // SAFETY: the user has named this library for running, and that is the function's signature.
    let library = unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(file).map_err(cause)?);
        let version = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
        if version.map_err(|_| "it has no ncclGetVersion")?(&mut code) != 0 {
            return Err("its ncclGetVersion fails".into());
        }
        library
    };
    // SAFETY: the symbol is not used.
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
    /// Gives its facts too. The notes of its uses go to the run's folder `notes`.
    pub fn open(session: &Session, path: &Path, notes: &str) -> Result<(Self, Facts)> {
        let (context, file) = (session.context, path.canonicalize().at(path)?);
        let mut probe = session.environment.program(Path::new(THIS_PROGRAM));
        probe.arg(COMMAND).arg(&file).current_dir(&context.config.root);
        let output = session
            .output_of(probe, "library")
            .map_err(|why| format!("loading this library failed: {why}"))
            .at(&file)?;
        let found: probe::Reply<Identity> = probe::read(&output).at(&file)?;
        let Identity { name, version } =
            found.map_err(|why| format!("this is no usable NCCL or RCCL: {why}")).at(&file)?;
        let dotted = version.map(|part| part.to_string()).join(".");
        if context.node.is_virtual() && name == "nccl" && version[..2] < SHARES_A_GPU[..] {
            let why = format!("this is NCCL {dotted}, and virtual GPUs need 2.30 or later");
            return Err(why).at(&file);
        }

        let (mut hash, mut content) = (Sha256::new(), std::fs::File::open(&file).at(&file)?);
        let modified = content.metadata().and_then(|about| about.modified()).at(&file)?;
        std::io::copy(&mut content, &mut hash).at(&file)?;
        let facts = Facts::from([
            ("library".into(), name),
            ("library_version".into(), dotted),
            (LIBRARY_FILE.into(), file.display().to_string()),
            ("library_sha256".into(), format!("{:x}", hash.finalize())),
        ]);
        let uses = context.dir.join(notes).join(session.variant.file_name());
        std::fs::create_dir_all(&uses).at(&uses)?;
        let preloaded = context.scratch.name_for_loader(&file)?;
        Ok((Self { file, modified, preloaded, uses }, facts))
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn give_to(&self, command: &mut Command) {
        preload::put_first(command, &self.preloaded);
        preload::set_variable(command, variables::LIBRARY, &self.preloaded);
        preload::set_variable(command, variables::USES, &self.uses);
    }

    /// After the tests: fails if they used another file, and says whether they used this one.
    pub fn verify(&self) -> Result<bool> {
        let (mut used, own) = (Vec::new(), self.file.display());
        for note in self.uses.read_dir().at(&self.uses)? {
            let path = note.and_then(|note| std::fs::read(note.path())).at(&self.uses)?;
            used.push(PathBuf::from(OsStr::from_bytes(&path)));
        }
        used.sort();
        match used.iter().find(|path| **path != self.file) {
            // A process that was killed as it wrote leaves an empty note.
            Some(path) if path.as_os_str().is_empty() => {
                Err(error!(Library, "a test used a library that may not be {own}"))
            }
            Some(path) => Err(error!(Library, "tests used {} in place of {own}", path.display())),
            None if self.file.metadata().and_then(|about| about.modified()).ok()
                != Some(self.modified) =>
            {
                Err(error!(Library, "{own} changed during the run"))
            }
            None => Ok(!used.is_empty()),
        }
    }

    pub fn unused_error(&self) -> Error {
        error!(
            Library,
            "no test started a communicator with {}; these tests start none, have NCCL linked in, or have lost LD_PRELOAD",
            self.file.display()
        )
    }
}
