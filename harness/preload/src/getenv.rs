//! `CUDA_VISIBLE_DEVICES` names virtual GPUs, and only the driver is told the real one.
//! Allocators call `getenv` as they start, so nothing here allocates.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char};
use std::ptr::null;

use crate::environment::{VISIBLE, variable};
use crate::loader::{Address, file_name_at};
use crate::{devices, variables};

#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    naked_asm!("mov rsi, [rsp]", "jmp {}", sym getenv_for)
}

unsafe extern "C" fn getenv_for(name: *const c_char, caller: Address) -> *const c_char {
    // SAFETY: the caller of `getenv` passes a NUL-terminated name.
    let name = unsafe { CStr::from_ptr(name) };
    let is_for_driver = name == VISIBLE
        && devices::total().is_some()
        && file_name_at(caller).starts_with(b"libcuda.so");
    let value = match is_for_driver {
        true if devices::visible() == Some(0) => Some(c""),
        true => variable(variables::REAL_GPU),
        false => variable(name),
    };
    value.map_or(null(), CStr::as_ptr)
}
