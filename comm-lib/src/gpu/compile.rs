//! Compiles the kernels with NVRTC for the GPU at hand, and keeps the result on disk.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::{Path as FilePath, PathBuf};

use cudarc::nvrtc::{result as nvrtc, sys};
use sha2::{Digest, Sha256};

use super::layout::{CONSTANTS, Path};
use crate::{Error, ErrorKind, Result};

const HEADERS: [(&str, &str); 5] = [
    ("platform.cuh", include_str!("kernels/platform.cuh")),
    ("reduction.cuh", include_str!("kernels/reduction.cuh")),
    ("meeting.cuh", include_str!("kernels/meeting.cuh")),
    ("all_reduce_ll.cuh", include_str!("kernels/all_reduce_ll.cuh")),
    ("all_reduce_simple.cuh", include_str!("kernels/all_reduce_simple.cuh")),
];

fn source() -> String {
    HEADERS.iter().fold(include_str!("kernels/kernels.cu").to_owned(), |source, (name, text)| {
        source.replace(&format!("#include \"{name}\""), &format!("#line 1 \"{name}\"\n{text}"))
    })
}

fn options(arch: u32, path: Path) -> Vec<String> {
    let (direct, scope) = if path == Path::Direct { (true, "gpu") } else { (false, "sys") };
    let mut options = vec![
        format!("--gpu-architecture=sm_{arch}"),
        "--std=c++17".to_owned(),
        format!("-DDIRECT={direct}"),
        format!("-DSCOPE=\"{scope}\""),
    ];
    options.extend(CONSTANTS.map(|(name, value)| format!("-D{name}={value}")));
    options
}

/// The kernels as machine code for `sm_<arch>`.
pub(super) fn image(arch: u32, path: Path) -> Result<Vec<u8>> {
    let (source, options) = (source(), options(arch, path));
    let key = Sha256::new().chain_update(&source).chain_update(options.join(" ")).finalize();
    let file = cache_folder().map(|folder| folder.join(format!("{key:x}.kernels")));
    if let Some(image) = file.as_deref().and_then(read_cached) {
        return Ok(image);
    }
    let image = compile(&source, &options)?;
    if let Some(file) = file {
        // Without a writable cache the next start is slower, and that is all.
        let _ = write_cached(&file, &image);
    }
    Ok(image)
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

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and this is its last use.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

fn compile(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let failed = |why: String| Error::new(ErrorKind::Gpu, format!("compiling the kernels: {why}"));
    let refused = |error: nvrtc::NvrtcError| failed(format!("{:?}", error.0));
    // SAFETY: loading NVIDIA's compiler runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(failed(
            "libnvrtc was not found; install CUDA's toolkit or pip's nvidia-cuda-nvrtc, and put its folder on LD_LIBRARY_PATH".to_owned(),
        ));
    }
    let source = CString::new(source).expect("the kernel source has no NUL");
    let program = Program(nvrtc::create_program(&source, Some(c"kernels.cu")).map_err(refused)?);
    // SAFETY: the program is live, and each buffer has the size that NVRTC reported.
    unsafe {
        if let Err(error) = nvrtc::compile_program(program.0, options) {
            let log = nvrtc::get_program_log(program.0).map_err(refused)?;
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
            return Err(failed(format!("{:?}\n{log}", error.0)));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(refused)?;
        let mut image = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()).result().map_err(refused)?;
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs libnvrtc, but no GPU"]
    fn every_kernel_compiles() {
        for (arch, path) in [(90, Path::Direct), (80, Path::Staged)] {
            let image =
                compile(&source(), &options(arch, path)).unwrap_or_else(|error| panic!("{error}"));
            for name in super::super::kernel_set::names() {
                assert!(
                    image.windows(name.len()).any(|window| window == name.as_bytes()),
                    "{name}"
                );
            }
        }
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
