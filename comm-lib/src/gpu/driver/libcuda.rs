//! Loads NVIDIA's driver, and calls its functions. cudarc gives only their types: its own loader
//! prefers `libcuda.so`, which is often the toolkit's stub.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::CUresult;

use crate::{Error, Result};

const NOT_FOUND: c_int = CUresult::CUDA_ERROR_NOT_FOUND as c_int;

/// Calls the driver, and gives the result as an integer: newer drivers have codes that the enum lacks.
macro_rules! code_of {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::gpu::driver::libcuda::{Function, Symbol};
        static SYMBOL: Symbol = Symbol::new(concat!(stringify!($function), "\0"));
        let typed: unsafe fn($(code_of!(@any $argument)),*) -> _ = cudarc::driver::sys::$function;
        // SAFETY: the symbol has cudarc's type. Outputs are local variables, and handles and
        // addresses are live ones of this driver.
        SYMBOL.call(|address| unsafe { typed.at(address)($($argument),*) })
    }};
    (@any $argument:expr) => { _ };
}

/// Calls the driver, and names the function in the error.
macro_rules! cu {
    ($function:ident $arguments:tt) => {
        $crate::gpu::driver::libcuda::checked(stringify!($function), code_of!($function $arguments))
    };
}

pub(super) use {code_of, cu};

#[inline]
pub(super) fn checked(function: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::driver(code, format!("{function} failed with {}", name_of(code)))),
    }
}

#[cold]
fn name_of(code: c_int) -> String {
    type GetName = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    static GET_NAME: Symbol = Symbol::new("cuGetErrorName\0");
    let mut name = std::ptr::null();
    // SAFETY: `GetName` is the function's type in cuda.h, and on success it gives a static string.
    unsafe {
        match GET_NAME
            .call(|address| std::mem::transmute::<*mut c_void, GetName>(address)(code, &mut name))
        {
            0 => CStr::from_ptr(name).to_string_lossy().into_owned(),
            _ => format!("the error {code}"),
        }
    }
}

/// Loads a library that is never unloaded. Returns null if it is missing.
pub(super) fn open(name: &CStr) -> *mut c_void {
    // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
    unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }
}

fn library() -> *mut c_void {
    static LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if LIBRARY.load(Ordering::Acquire).is_null() {
        LIBRARY.store(open(c"libcuda.so.1"), Ordering::Release);
    }
    LIBRARY.load(Ordering::Acquire)
}

pub(super) fn is_installed() -> bool {
    !library().is_null()
}

/// A function that is looked up at its first call, without a lock that a fork could inherit.
pub(super) struct Symbol {
    /// It ends with a NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    pub fn call(&self, call: impl FnOnce(*mut c_void) -> c_int) -> c_int {
        let mut address = self.address.load(Ordering::Acquire);
        if address.is_null() && is_installed() {
            // SAFETY: the library is open, and the name ends with a NUL.
            address = unsafe { libc::dlsym(library(), self.name.as_ptr().cast()) };
            self.address.store(address, Ordering::Release);
        }
        if address.is_null() { NOT_FOUND } else { call(address) }
    }
}

/// Derives the type of a driver function from cudarc's wrapper for it.
pub(super) trait Function {
    type Foreign;

    /// # Safety
    /// `address` is the driver's function of the same name.
    unsafe fn at(self, address: *mut c_void) -> Self::Foreign;
}

macro_rules! functions {
    ($(($($argument:ident)*))*) => {$(
        impl<$($argument),*> Function for unsafe fn($($argument),*) -> CUresult {
            type Foreign = unsafe extern "C" fn($($argument),*) -> c_int;

            #[inline]
            unsafe fn at(self, address: *mut c_void) -> Self::Foreign {
                // SAFETY: `address` is a function with these parameters, whose `CUresult` is a C
                // `int`.
                unsafe { std::mem::transmute::<*mut c_void, Self::Foreign>(address) }
            }
        }
    )*};
}

functions!((A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F G));
