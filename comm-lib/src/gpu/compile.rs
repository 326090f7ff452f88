//! Compiles the kernels for the GPU at hand, and keeps the results on disk.

use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::path::{Path as FilePath, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::compiler::Compiler;
use super::layout::{CONSTANTS, Path};
use crate::communicator::side_by_side;
use crate::log::{Subsystem, info};
use crate::{DataType, Result};

/// How long to leave the compiling to another process that is at it.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// 90 for sm_90.
    Nvidia(u32),
    #[cfg_attr(not(any(feature = "hip", test)), expect(dead_code))]
    Amd(String),
}

impl Target {
    pub fn warp(&self) -> usize {
        if matches!(self, Self::Nvidia(_)) { 32 } else { 64 }
    }

    /// Whether a kernel may start while its predecessor is ending.
    pub fn starts_early(&self) -> bool {
        matches!(self, Self::Nvidia(90..))
    }

    /// Whether processes take turns on the GPU.
    pub fn slices_time(&self) -> bool {
        matches!(self, Self::Nvidia(_))
    }
}

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("kernels/", $name)))),*] };
}

const HEADERS: [(&str, &str); 13] = headers!(
    "platform_cuda.cuh",
    "platform_hip.cuh",
    "layout.cuh",
    "copying.cuh",
    "reduction.cuh",
    "waiting.cuh",
    "protocols.cuh",
    "meeting.cuh",
    "flagged_collectives.cuh",
    "simple_collectives.cuh",
    "messages.cuh",
    "gates.cuh",
    "relay.cuh"
);

/// By [`DataType`].
const ELEMENTS: [&str; DataType::ALL.len()] = [
    "signed char",
    "u8",
    "int",
    "u32",
    "long long",
    "u64",
    "Float16",
    "float",
    "double",
    "Bfloat16",
    "Float8<3>",
    "Float8<2>",
];

fn source() -> CString {
    let source = HEADERS.iter().fold(
        include_str!("kernels/kernels.cu").to_owned(),
        |source, (name, text)| {
            source.replace(&format!("#include \"{name}\""), &format!("#line 1 \"{name}\"\n{text}"))
        },
    );
    CString::new(source).expect("the kernel source has no NUL")
}

/// Without a type, for the kernels that only move bytes.
fn options(target: &Target, path: Path, datatype: Option<DataType>) -> Vec<String> {
    // Fused multiplications would make the result depend on the protocol.
    let mut options = match target {
        Target::Nvidia(arch) => vec![
            format!("--gpu-architecture=sm_{arch}"),
            "--fmad=false".into(),
            "-default-device".into(),
        ],
        Target::Amd(arch) => {
            vec![format!("--offload-arch={arch}"), "-ffp-contract=off".into(), "-O3".into()]
        }
    };
    options
        .extend(["-std=c++17".to_owned(), format!("-DDIRECT={}", u8::from(path == Path::Direct))]);
    options.extend(CONSTANTS.map(|(name, value)| format!("-D{name}={value}u")));
    options.extend(datatype.map(|datatype| format!("-DELEMENT={}", ELEMENTS[datatype as usize])));
    options
}

/// Machine code for each of `units`.
pub(super) fn images(
    target: &Target,
    path: Path,
    units: &[Option<DataType>],
) -> Result<Vec<Vec<u8>>> {
    let (folder, hash) = (cache_folder(), Sha256::new().chain_update(source().as_bytes()));
    let file_of = |unit: &Option<DataType>| {
        let key = hash.clone().chain_update(options(target, path, *unit).join(" ")).finalize();
        Some(folder.as_ref()?.join(format!("{key:x}.kernels")))
    };
    let cached =
        || units.iter().map(|unit| read_cached(&file_of(unit)?)).collect::<Option<Vec<_>>>();
    if let Some(images) = cached() {
        return Ok(images);
    }
    let _turn = folder.as_deref().and_then(take_turn);
    if let Some(images) = cached() {
        return Ok(images);
    }
    let started = Instant::now();
    let images = compile(target, path, units)?;
    info!(
        Subsystem::Init,
        "compiled the kernels for {target:?} in {:.1} s",
        started.elapsed().as_secs_f64()
    );
    for (unit, image) in units.iter().zip(&images) {
        // Without a writable cache the next start is slower, and that is all.
        let _ = file_of(unit).map(|file| write_cached(&file, image));
    }
    Ok(images)
}

fn compile(target: &Target, path: Path, units: &[Option<DataType>]) -> Result<Vec<Vec<u8>>> {
    let (compiler, source, next) = (Compiler::load(target)?, source(), AtomicUsize::new(0));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(units.len());
    let shares = side_by_side(&vec![(); threads], |()| {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|index| *index < units.len());
        taken
            .map(|index| {
                Ok((index, compiler.compile(&source, &options(target, path, units[index]))?))
            })
            .collect::<Result<Vec<_>>>()
    })?;
    let mut images: Vec<_> = shares.into_iter().flatten().collect();
    images.sort_by_key(|(index, _)| *index);
    Ok(images.into_iter().map(|(_, image)| image).collect())
}

/// Ranks that start together would otherwise all compile the same kernels.
fn take_turn(folder: &FilePath) -> Option<File> {
    std::fs::create_dir_all(folder).ok()?;
    let (lock, started) = (File::create(folder.join("lock")).ok()?, Instant::now());
    while matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock))
        && started.elapsed() < PATIENCE
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    Some(lock)
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?;
    Some(cache.join("comm-lib"))
}

/// A file is a checksum and an image: the driver does not survive a damaged image.
fn read_cached(file: &FilePath) -> Option<Vec<u8>> {
    let bytes = std::fs::read(file).ok()?;
    let (checksum, image) = bytes.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(image)[..] == *checksum).then(|| image.to_vec())
}

fn write_cached(file: &FilePath, image: &[u8]) -> std::io::Result<()> {
    let folder = file.parent().expect("a file in the cache folder");
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&Sha256::digest(image))?;
    draft.write_all(image)?;
    draft.persist(file)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_compiles(target: Target, path: Path) {
        let units = super::super::kernel_set::units();
        let images = compile(&target, path, &units).unwrap_or_else(|error| panic!("{error}"));
        for (unit, image) in units.iter().zip(images) {
            for name in super::super::kernel_set::names(*unit) {
                let name = name.to_bytes_with_nul();
                assert!(image.windows(name.len()).any(|window| window == name), "{unit:?}");
            }
        }
    }

    #[test]
    #[ignore = "needs libnvrtc, but no GPU"]
    fn every_kernel_compiles_for_nvidia() {
        check_compiles(Target::Nvidia(90), Path::Direct);
        check_compiles(Target::Nvidia(80), Path::Staged);
    }

    #[test]
    #[ignore = "needs libhiprtc, but no GPU"]
    fn every_kernel_compiles_for_amd() {
        check_compiles(Target::Amd("gfx942".into()), Path::Direct);
        check_compiles(Target::Amd("gfx90a".into()), Path::Staged);
    }

    #[test]
    fn a_damaged_cache_file_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/a.kernels");
        write_cached(&file, b"machine code").unwrap();
        assert_eq!(read_cached(&file).unwrap(), b"machine code");
        let whole = std::fs::read(&file).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&file, &whole[..length]).unwrap();
            assert_eq!(read_cached(&file), None);
        }
    }
}
