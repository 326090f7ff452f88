//! Where the kernels' machine code comes from: the release, the cache on disk, or the compiler.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::compiler::{Compiler, Version};
use super::source::{self, Code};
use crate::gpu::driver::{DeviceProps, Target};
use crate::log::{self, Subsystem, info};
use crate::os::fork::CloseOnFork;
use crate::tuning::gpu::Scope;
use crate::types::Context;
use crate::{DataType, Result};

/// A release has this directory beside the library.
const PACKAGED_DIR: &str = "comm-lib-kernels";
const PACKAGED: [Code; 4] = [Code::Cubin(80), Code::Cubin(90), Code::Cubin(100), Code::PORTABLE];
/// How long to wait for another process that is compiling the kernels.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

/// The images of one set of units in a directory.
struct ImageFiles<'a> {
    dir: PathBuf,
    code: Code,
    scope: Scope,
    units: &'a [Option<DataType>],
}

/// Passes the images of `units` to `load` from one source after another, until it accepts some.
pub(super) fn load_first<T>(
    props: &DeviceProps,
    scope: Scope,
    units: &[Option<DataType>],
    load: impl Fn(Vec<Vec<u8>>) -> Result<T>,
) -> Result<T> {
    let codes = props.target.codes();
    let try_dirs = |dirs: Vec<PathBuf>| {
        let mut candidates = dirs.iter().flat_map(|dir| {
            codes.iter().map(|code| ImageFiles {
                dir: dir.clone(),
                code: code.clone(),
                scope,
                units,
            })
        });
        candidates.find_map(|stored| {
            let (loaded, dir) = (load(stored.read()?), stored.dir.display());
            match &loaded {
                Ok(_) => {
                    info!(Subsystem::Init, "loaded the kernels for {} from {dir}", stored.code)
                }
                Err(error) => {
                    log::warn(format_args!("the kernels for {} in {dir}: {error}", stored.code))
                }
            }
            loaded.ok()
        })
    };
    let cached = || cached_versions(props);
    let stored = Vec::from_iter(packaged_dir().into_iter().chain(cached()));
    if let Some(loaded) = try_dirs(stored) {
        return Ok(loaded);
    }
    let compiler = Compiler::load(&props.target, props.newest_compiler)?;
    let (_guard, has_waited) = cache_dir().and_then(|dir| lock_cache(&dir)).unzip();
    if has_waited == Some(true)
        && let Some(loaded) = try_dirs(cached())
    {
        return Ok(loaded);
    }
    let code = codes.iter().find(|code| compiler.supports(code)).unwrap_or(&codes[0]);
    let started = Instant::now();
    let images = source::compile(&compiler, code, scope, units)?;
    info!(
        Subsystem::Init,
        "compiled the kernels for {code} with {} in {:.1} s",
        compiler.version,
        started.elapsed().as_secs_f64()
    );
    let loaded = load(images.clone())?;
    if let Some(dir) = cache_dir().map(|dir| dir.join(compiler.version.to_string())) {
        // An unwritable cache only makes the next init slower.
        let _ = ImageFiles { dir, code: code.clone(), scope, units }.write(&images);
    }
    Ok(loaded)
}

/// Compiles what a release carries into `dir`, unless it is there, and removes older kernels.
pub fn package_kernels(dir: &Path) -> Result<()> {
    // What CUDA 12 compiles runs on the drivers for 12 and 13.
    let compiler = Compiler::load(&Target::Nvidia(0), 12)?;
    let (units, mut wanted) = (super::units(), Vec::new());
    let context = format!("writing to {}", dir.display());
    for code in PACKAGED {
        for scope in [Scope::Gpu, Scope::System] {
            let stored =
                ImageFiles { dir: dir.to_owned(), code: code.clone(), scope, units: &units };
            if stored.read().is_none() {
                stored
                    .write(&source::compile(&compiler, &code, scope, &units)?)
                    .context(&context)?;
            }
            wanted.extend(stored.files());
        }
    }
    let files = dir.read_dir().context(&context)?.flatten().map(|entry| entry.path());
    let mut old =
        files.filter(|file| file.extension() == Some("kernels".as_ref()) && !wanted.contains(file));
    old.try_for_each(std::fs::remove_file).context(&context)
}

impl ImageFiles<'_> {
    /// A file name holds a hash of the source and the options, so another build's file is never
    /// used.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let source = Sha256::new().chain_update(source::source().as_bytes());
        self.units.iter().map(move |unit| {
            let options = source::options(&self.code, self.scope, *unit).join(" ");
            let key = format!("{:x}", source.clone().chain_update(options).finalize());
            self.dir.join(format!("{}-{}.kernels", self.code, &key[..32]))
        })
    }

    fn read(&self) -> Option<Vec<Vec<u8>>> {
        self.files().map(|file| read_image(&file)).collect()
    }

    fn write(&self, images: &[Vec<u8>]) -> std::io::Result<()> {
        self.files().zip(images).try_for_each(|(file, image)| write_image(&file, image))
    }
}

fn packaged_dir() -> Option<PathBuf> {
    Some(crate::os::library_path()?.canonicalize().ok()?.with_file_name(PACKAGED_DIR))
}

fn cache_dir() -> Option<PathBuf> {
    let dir = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = dir("XDG_CACHE_HOME").or_else(|| Some(dir("HOME")?.join(".cache")))?;
    Some(cache.join("comm-lib"))
}

/// The cache's directory for each compiler that suits the driver, the newest first.
fn cached_versions(props: &DeviceProps) -> Vec<PathBuf> {
    let entries = cache_dir().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    let versions = entries
        .filter_map(|entry| Some((Version::parse(entry.file_name().to_str()?)?, entry.path())));
    let mut usable =
        Vec::from_iter(versions.filter(|(version, _)| version.major <= props.newest_compiler));
    usable.sort();
    usable.into_iter().rev().map(|(_, dir)| dir).collect()
}

/// Locks the cache, or ranks that start together would all compile the same kernels. Also returns
/// whether it had to wait for another process.
fn lock_cache(dir: &Path) -> Option<(CloseOnFork<File>, bool)> {
    std::fs::create_dir_all(dir).ok()?;
    let lock = CloseOnFork::open(|| File::create(dir.join("lock"))).ok()?;
    let (started, mut has_waited) = (Instant::now(), false);
    while matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock))
        && started.elapsed() < LOCK_TIMEOUT
    {
        std::thread::sleep(Duration::from_millis(20));
        has_waited = true;
    }
    Some((lock, has_waited))
}

/// A file is a checksum and an image, because a damaged image crashes the driver.
fn read_image(file: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(file).ok()?;
    let (checksum, image) = bytes.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(image)[..] == *checksum).then(|| image.to_vec())
}

fn write_image(file: &Path, image: &[u8]) -> std::io::Result<()> {
    let dir = file.parent().expect("a file in a directory");
    std::fs::create_dir_all(dir)?;
    let mut draft =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o644)).tempfile_in(dir)?;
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
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("new/a.kernels");
        write_image(&file, b"machine code").unwrap();
        assert_eq!(read_image(&file).unwrap(), b"machine code");
        let whole = std::fs::read(&file).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&file, &whole[..length]).unwrap();
            assert_eq!(read_image(&file), None);
        }
    }
}
