//! NVRTC and hiprtc, which have the same interface under other names. Both are loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::compile::Target;
use crate::{Error, ErrorKind, Result};

type Program = *mut c_void;
type Texts = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub(super) struct Compiler {
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (GetSize, Get),
    code: (GetSize, Get),
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Gpu, format!("compiling the kernels: {why}"))
}

impl Compiler {
    pub fn load(target: &Target) -> Result<Self> {
        let (prefix, code, versions, source) = match target {
            Target::Nvidia(_) => {
                ("nvrtc", "CUBIN", [".13", ".12", ""], "CUDA's toolkit or pip's nvidia-cuda-nvrtc")
            }
            Target::Amd(_) => ("hiprtc", "Code", [".7", ".6", ""], "ROCm"),
        };
        // SAFETY: loading the vendor's compiler runs only its own initialisers.
        let open = |version| unsafe { Library::new(format!("lib{prefix}.so{version}")) }.ok();
        let library = versions.into_iter().find_map(open).ok_or_else(|| {
            failed(format!(
                "lib{prefix} was not found; install {source}, and put its folder on LD_LIBRARY_PATH"
            ))
        })?;
        // Unloading it could leave its threads and exit handlers without their code.
        let library: &Library = Box::leak(Box::new(library));
        macro_rules! function {
            ($name:expr) => {
                // SAFETY: the field that this fills has the function's type.
                *unsafe { library.get(format!("{prefix}{}", $name)) }.map_err(failed)?
            };
        }
        Ok(Self {
            create: function!("CreateProgram"),
            compile: function!("CompileProgram"),
            destroy: function!("DestroyProgram"),
            log: (function!("GetProgramLogSize"), function!("GetProgramLog")),
            code: (function!(format!("Get{code}Size")), function!(format!("Get{code}"))),
        })
    }

    pub fn compile(&self, source: &CStr, options: &[String]) -> Result<Vec<u8>> {
        let options: Vec<_> =
            options.iter().map(|option| CString::new(option.as_str()).expect("no NUL")).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let succeeded =
            |code| if code == 0 { Ok(()) } else { Err(failed(format!("the error {code}"))) };
        let mut program = null_mut();
        // SAFETY: the texts outlive the program, and each buffer has the size that was reported.
        unsafe {
            succeeded((self.create)(
                &mut program,
                source.as_ptr(),
                c"kernels.cu".as_ptr(),
                0,
                null(),
                null(),
            ))?;
            let fetch = |(get_size, get): (GetSize, Get)| {
                let mut size = 0;
                succeeded(get_size(program, &mut size))?;
                let mut bytes = vec![0; size];
                succeeded(get(program, bytes.as_mut_ptr())).map(|()| bytes)
            };
            let image = match (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => fetch(self.code),
                code => {
                    let log = fetch(self.log).unwrap_or_default();
                    Err(failed(format!(
                        "the error {code}\n{}",
                        String::from_utf8_lossy(&log).trim_end_matches('\0')
                    )))
                }
            };
            (self.destroy)(&mut program);
            image
        }
    }
}
