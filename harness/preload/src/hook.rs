//! Hooks: exported functions that interpose another library's functions.

use std::ffi::c_int;

/// The success code of CUDA, NVML and NCCL alike.
pub const OK: c_int = 0;

/// Exports each hook. Its body calls the original function by the name between the bars. Also
/// defines `find`, which looks a hook up by name. `missing` is the library's code for an unknown
/// error, which is returned if there is no original.
macro_rules! hooks {
    (library $library:expr, missing $missing:literal;
     $(fn $name:ident($($parameter:ident: $type:ty),*) |$next:ident| $body:expr;)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($parameter: $type),*) -> std::ffi::c_int {
                use std::sync::atomic::{AtomicPtr, Ordering};
                type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
                const NAME: &[u8] = concat!(stringify!($name), "\0").as_bytes();
                static REAL: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
                if REAL.load(Ordering::Relaxed).is_null() {
                    let name = std::ffi::CStr::from_bytes_with_nul(NAME).unwrap_or_default();
                    REAL.store(crate::loader::next(name, $library), Ordering::Relaxed);
                }
                // SAFETY: `original` is null or the library's function of this name, whose
                // signature is `Function`. The caller's pointers are valid as that function
                // requires, and a body accesses only what that function would.
                unsafe {
                    let original = REAL.load(Ordering::Relaxed);
                    match std::mem::transmute::<crate::loader::Address, Option<Function>>(original) {
                        Some($next) => $body,
                        None => {
                            eprintln!("harness: no loaded library has {}", stringify!($name));
                            $missing
                        }
                    }
                }
            }
        )*

        pub fn find(name: &[u8]) -> Option<crate::loader::Address> {
            $(if name == stringify!($name).as_bytes() {
                return Some($name as crate::loader::Address);
            })*
            None
        }
    };
}

pub(crate) use hooks;

/// Overwrites the `result` of a successful call with `value`, if there is one.
pub unsafe fn replace<T>(status: c_int, result: *mut T, value: Option<T>) -> c_int {
    if let Some(value) = value.filter(|_| status == OK && !result.is_null()) {
        // SAFETY: `result` is not null, and the successful call has just written a `T` to it.
        unsafe { result.write(value) };
    }
    status
}
