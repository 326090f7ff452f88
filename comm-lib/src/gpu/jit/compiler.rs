//! NVRTC and hiprtc, which have the same interface under other names. Both are loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::source::Code;
use crate::gpu::driver::Target;
use crate::{Error, ErrorKind, Result};

type Program = *mut c_void;
type Texts = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type GetVersion = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;
type GetNumbers = unsafe extern "C" fn(*mut u32) -> c_int;

/// Each version has its own directory in the cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: u32,
    minor: u32,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.strip_prefix("rtc-")?.split_once('.')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rtc-{}.{}", self.major, self.minor)
    }
}

pub(super) struct Compiler {
    library: &'static Library,
    prefix: &'static str,
    pub version: Version,
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Gpu, format!("compiling the kernels: {why}"))
}

impl Compiler {
    /// Loads the newest compiler whose major version is at most `newest`. A driver cannot run a
    /// later compiler's code.
    pub fn load(target: &Target, newest: u32) -> Result<Self> {
        let (prefix, majors, source) = match target {
            Target::Nvidia(_) => ("nvrtc", [13, 12], "CUDA's toolkit or pip's NVRTC"),
            Target::Amd(_) => ("hiprtc", [7, 6], "ROCm"),
        };
        let majors = majors.into_iter().filter(|major| *major <= newest);
        let names = Vec::from_iter(majors.map(|major| format!("lib{prefix}.so.{major}")));
        let open = |name: &String| {
            // SAFETY: loading the vendor's compiler runs only its own initialisers. It is never
            // unloaded, which could leave its threads and exit handlers without their code.
            let library = Box::leak(Box::new(unsafe { Library::new(name) }.ok()?));
            let (compiler, mut version) =
                (Self { library, prefix, version: Version { major: 0, minor: 0 } }, [0; 2]);
            let [major, minor] = &mut version;
            // SAFETY: `GetVersion` is the function's type in the vendor's header, and its outputs
            // are local.
            let code = unsafe { compiler.function::<GetVersion>("Version").ok()?(major, minor) };
            (code == 0 && *major <= newest)
                .then_some(Self { version: Version { major: *major, minor: *minor }, ..compiler })
        };
        names.iter().chain([&format!("lib{prefix}.so")]).find_map(open).ok_or_else(|| {
            failed(format!(
                "{} was not found; install {source}, and put its directory on LD_LIBRARY_PATH",
                names.join(" or ")
            ))
        })
    }

    /// # Safety
    /// The function has the type `F`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: `F` is the symbol's type, and the library is never unloaded.
        unsafe { self.library.get(format!("{}{name}", self.prefix)) }
            .map(|symbol| *symbol)
            .map_err(failed)
    }

    pub fn supports(&self, code: &Code) -> bool {
        let (Code::Cubin(arch) | Code::Ptx(arch)) = code else { return true };
        // SAFETY: both functions take one `int*`, and the list has the length that the first
        // reports.
        let list = || unsafe {
            let mut count = 0;
            self.function::<GetNumbers>("GetNumSupportedArchs")?(&mut count);
            let mut archs = vec![0; count as usize];
            self.function::<GetNumbers>("GetSupportedArchs")?(archs.as_mut_ptr());
            Ok::<_, Error>(archs)
        };
        list().is_ok_and(|archs| archs.contains(arch))
    }

    pub fn compile(&self, source: &CStr, code: &Code, options: &[String]) -> Result<Vec<u8>> {
        let output = match code {
            Code::Cubin(_) => "CUBIN",
            Code::Ptx(_) => "PTX",
            Code::Amd(_) => "Code",
        };
        let options: Vec<_> =
            options.iter().map(|option| CString::new(option.as_str()).expect("no NUL")).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let succeeded =
            |code| if code == 0 { Ok(()) } else { Err(failed(format!("the error {code}"))) };
        let mut program = null_mut();
        // SAFETY: the types are those of the vendor's header, the texts outlive the program, and
        // each buffer has the size that the compiler reported.
        unsafe {
            let (compile, destroy) = (
                self.function::<Compile>("CompileProgram")?,
                self.function::<Destroy>("DestroyProgram")?,
            );
            succeeded(self.function::<Create>("CreateProgram")?(
                &mut program,
                source.as_ptr(),
                c"kernels.cu".as_ptr(),
                0,
                null(),
                null(),
            ))?;
            let fetch = |what: &str| {
                let mut size = 0;
                succeeded(self.function::<GetSize>(&format!("Get{what}Size"))?(
                    program, &mut size,
                ))?;
                let mut bytes = vec![0; size];
                succeeded(self.function::<Get>(&format!("Get{what}"))?(program, bytes.as_mut_ptr()))
                    .map(|()| bytes)
            };
            let image = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => fetch(output),
                code => {
                    let log = fetch("ProgramLog").unwrap_or_default();
                    Err(failed(format!(
                        "the error {code}\n{}",
                        String::from_utf8_lossy(&log).trim_end_matches('\0')
                    )))
                }
            };
            destroy(&mut program);
            image
        }
    }
}
