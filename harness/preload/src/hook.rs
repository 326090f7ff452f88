//! Functions that take the place of another library's.

use std::ffi::c_int;

/// Success, in each of the interfaces.
pub const OK: c_int = 0;

/// Exports each function, whose body calls the hidden one by the name between the bars. It also
/// defines `find`, which gives a function by its name. `missing` is the library's code for an
/// unknown error.
macro_rules! hooks {
    (library $library:literal, missing $missing:literal;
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
                // SAFETY: the hidden function has this signature. The rest is the crate's condition.
                unsafe {
                    let original = REAL.load(Ordering::Relaxed);
                    match std::mem::transmute::<crate::loader::Address, Option<Function>>(original) {
                        Some($next) => $body,
                        None => {
                            eprintln!("harness: no loaded {}* has {}", $library, stringify!($name));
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

/// After a call that has succeeded, replaces its result if there is another.
pub unsafe fn replace<T>(status: c_int, result: *mut T, value: Option<T>) -> c_int {
    if let Some(value) = value.filter(|_| status == OK && !result.is_null()) {
        // SAFETY: the call has just written there.
        unsafe { result.write(value) };
    }
    status
}
