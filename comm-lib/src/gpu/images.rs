//! Where the kernels' machine code comes from: the release, the cache on disk, or the compiler.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path as FilePath, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::compile::{self, Code, Target};
use super::compiler::{Compiler, Version};
use super::driver::Facts;
use super::kernel_set;
use super::layout::Path;
use crate::error::Doing;
use crate::fork::Uninherited;
use crate::log::{self, Subsystem, info};
use crate::{DataType, Result};

/// Beside the library.
const PACKAGED_FOLDER: &str = "comm-lib-kernels";
const PACKAGED: [Code; 4] = [Code::Cubin(80), Code::Cubin(90), Code::Cubin(100), Code::PORTABLE];
/// How long to leave the compiling to another process that is at it.
const PATIENCE: Duration = Duration::from_secs(120);

/// The images of one set of units in a folder.
struct Stored<'a> {
    folder: PathBuf,
    code: Code,
    path: Path,
    units: &'a [Option<DataType>],
}

/// Passes images of `units` to `load`, from one source after another, until it accepts them.
pub(super) fn load_first<T>(
    facts: &Facts,
    path: Path,
    units: &[Option<DataType>],
    load: impl Fn(Vec<Vec<u8>>) -> Result<T>,
) -> Result<T> {
    let codes = facts.target.codes();
    let try_folders = |folders: Vec<PathBuf>| {
        let mut candidates = folders.iter().flat_map(|folder| {
            codes.iter().map(|code| Stored {
                folder: folder.clone(),
                code: code.clone(),
                path,
                units,
            })
        });
        candidates.find_map(|stored| {
            let (loaded, folder) = (load(stored.read()?), stored.folder.display());
            match &loaded {
                Ok(_) => {
                    info!(Subsystem::Init, "loaded the kernels for {} from {folder}", stored.code)
                }
                Err(error) => {
                    log::warn(format_args!("the kernels for {} in {folder}: {error}", stored.code))
                }
            }
            loaded.ok()
        })
    };
    let cached = || cached_versions(facts);
    let stored = Vec::from_iter(packaged_folder().into_iter().chain(cached()));
    if let Some(loaded) = try_folders(stored) {
        return Ok(loaded);
    }
    let compiler = Compiler::load(&facts.target, facts.newest_compiler)?;
    let (_turn, has_waited) = cache_folder().and_then(|folder| take_turn(&folder)).unzip();
    if has_waited == Some(true)
        && let Some(loaded) = try_folders(cached())
    {
        return Ok(loaded);
    }
    let code = codes.iter().find(|code| compiler.supports(code)).unwrap_or(&codes[0]);
    let started = Instant::now();
    let images = compile::compile(&compiler, code, path, units)?;
    info!(
        Subsystem::Init,
        "compiled the kernels for {code} with {} in {:.1} s",
        compiler.version,
        started.elapsed().as_secs_f64()
    );
    let loaded = load(images.clone())?;
    if let Some(folder) = cache_folder().map(|folder| folder.join(compiler.version.to_string())) {
        // Without a writable cache the next start is slower, and that is all.
        let _ = Stored { folder, code: code.clone(), path, units }.write(&images);
    }
    Ok(loaded)
}

/// Compiles what a release carries into `folder`, unless it is there, and removes older kernels.
pub fn package_kernels(folder: &FilePath) -> Result<()> {
    // What CUDA 12 compiles runs on the drivers for 12 and 13.
    let compiler = Compiler::load(&Target::Nvidia(0), 12)?;
    let (units, mut wanted) = (kernel_set::units(), Vec::new());
    let doing = format!("writing to {}", folder.display());
    for code in PACKAGED {
        for path in [Path::Direct, Path::Staged] {
            let stored =
                Stored { folder: folder.to_owned(), code: code.clone(), path, units: &units };
            if stored.read().is_none() {
                stored.write(&compile::compile(&compiler, &code, path, &units)?).doing(&doing)?;
            }
            wanted.extend(stored.files());
        }
    }
    let files = folder.read_dir().doing(&doing)?.flatten().map(|entry| entry.path());
    let mut old =
        files.filter(|file| file.extension() == Some("kernels".as_ref()) && !wanted.contains(file));
    old.try_for_each(std::fs::remove_file).doing(&doing)
}

impl Stored<'_> {
    /// A name holds a hash of the source and the options, so no other build's file is taken.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let source = Sha256::new().chain_update(compile::source().as_bytes());
        self.units.iter().map(move |unit| {
            let options = compile::options(&self.code, self.path, *unit).join(" ");
            let key = format!("{:x}", source.clone().chain_update(options).finalize());
            self.folder.join(format!("{}-{}.kernels", self.code, &key[..32]))
        })
    }

    fn read(&self) -> Option<Vec<Vec<u8>>> {
        self.files().map(|file| read_image(&file)).collect()
    }

    fn write(&self, images: &[Vec<u8>]) -> std::io::Result<()> {
        self.files().zip(images).try_for_each(|(file, image)| write_image(&file, image))
    }
}

/// Beside the file that this code was loaded from.
fn packaged_folder() -> Option<PathBuf> {
    // SAFETY: a zeroed `Dl_info` is valid, and on success it names a file that stays loaded.
    let file = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(packaged_folder as *const _, &mut found) != 0)
            .then(|| CStr::from_ptr(found.dli_fname))
    }?;
    Some(
        std::fs::canonicalize(OsStr::from_bytes(file.to_bytes()))
            .ok()?
            .with_file_name(PACKAGED_FOLDER),
    )
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?;
    Some(cache.join("comm-lib"))
}

/// The cache's folder for each compiler that suits the driver, the newest first.
fn cached_versions(facts: &Facts) -> Vec<PathBuf> {
    let entries =
        cache_folder().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let versions = entries
        .filter_map(|entry| Some((Version::parse(entry.file_name().to_str()?)?, entry.path())));
    let mut usable =
        Vec::from_iter(versions.filter(|(version, _)| version.major <= facts.newest_compiler));
    usable.sort();
    usable.into_iter().rev().map(|(_, folder)| folder).collect()
}

/// Ranks that start together would otherwise all compile the same kernels. Also returns whether
/// another process had the turn.
fn take_turn(folder: &FilePath) -> Option<(Uninherited<File>, bool)> {
    std::fs::create_dir_all(folder).ok()?;
    let lock = Uninherited::open(|| File::create(folder.join("lock"))).ok()?;
    let (started, mut has_waited) = (Instant::now(), false);
    while matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock))
        && started.elapsed() < PATIENCE
    {
        std::thread::sleep(Duration::from_millis(20));
        has_waited = true;
    }
    Some((lock, has_waited))
}

/// A file is a checksum and an image: the driver does not survive a damaged image.
fn read_image(file: &FilePath) -> Option<Vec<u8>> {
    let bytes = std::fs::read(file).ok()?;
    let (checksum, image) = bytes.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(image)[..] == *checksum).then(|| image.to_vec())
}

fn write_image(file: &FilePath, image: &[u8]) -> std::io::Result<()> {
    let folder = file.parent().expect("a file in a folder");
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(folder)?;
    draft.write_all(&Sha256::digest(image))?;
    draft.write_all(image)?;
    draft.persist(file)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/a.kernels");
        write_image(&file, b"machine code").unwrap();
        assert_eq!(read_image(&file).unwrap(), b"machine code");
        let whole = std::fs::read(&file).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&file, &whole[..length]).unwrap();
            assert_eq!(read_image(&file), None);
        }
    }
}
