//! AMD's GPUs, through HIP. Unlike sysfs, HIP can run work on a card.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use hip_sys::hiprt::{self, hipDevice_t, hipMemcpyKind};

use super::{CHECKED_BYTES, Checked, Devices, Found, GpuUnavailable, PATTERN, Vendor, amd, cuda};

const NO_DEVICE: c_int = 100;

/// Calls a HIP function, and takes its result as an integer: newer releases return codes that the
/// bindings' enum lacks.
macro_rules! hip {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let typed: unsafe extern "C" fn($($type),*) -> hiprt::hipError_t = hiprt::$name;
        let function: unsafe extern "C" fn($($type),*) -> c_int = std::mem::transmute(typed);
        match function($($argument),*) {
            0 => Ok(()),
            code => Err(code),
        }
    }};
}

fn describe(code: c_int) -> String {
    format!("HIP gives the error {code}")
}

pub fn find() -> Found {
    let (mut count, mut name) = (0, [0 as c_char; 256]);
    // SAFETY: `count` is a live integer, and HIP writes at most 255 of `name`'s 256 bytes.
    let queried = unsafe {
        hip!(hipGetDeviceCount(&mut count => *mut c_int)).and_then(|()| match count {
            0 => Err(NO_DEVICE),
            _ => hip!(hipDeviceGetName(name.as_mut_ptr() => *mut c_char, 255 => c_int, 0 => hipDevice_t)),
        })
    };
    // HIP releases differ in their error code for a node without a card.
    let in_sysfs = amd::find();
    queried.map_err(|code| GpuUnavailable {
        reason: describe(code),
        is_unhealthy: code != NO_DEVICE && in_sysfs.is_ok(),
    })?;
    // The layout of HIP's device properties changes between releases, so sysfs gives the rest.
    let mut facts = in_sysfs.map(|gpus| gpus.facts).unwrap_or_default();
    // SAFETY: `name` was zeroed and its last byte is never written, so it is NUL-terminated.
    facts.insert("gpu".into(), unsafe { CStr::from_ptr(name.as_ptr()) }.to_string_lossy().into());
    let mut lists = [amd::VISIBLE, cuda::VISIBLE].into_iter().flat_map(std::env::var);
    let devices = super::visible(lists.find(|list| !list.is_empty()), count as usize);
    Ok(Devices { vendor: Vendor::Amd, devices, facts })
}

/// Fills memory on the first visible device, and reads it back.
pub fn check() -> Checked {
    if amd::find().is_ok() {
        amd::check()?;
    }
    let (mut memory, mut read_back) = (null_mut(), vec![0u8; CHECKED_BYTES]);
    let (host, to_host) = (read_back.as_mut_ptr().cast(), hipMemcpyKind::hipMemcpyDeviceToHost);
    // SAFETY: both buffers have `CHECKED_BYTES` bytes. The probe's exit frees the device buffer.
    let mut fill = || unsafe {
        hip!(hipMalloc(&mut memory => *mut *mut c_void, CHECKED_BYTES => usize))?;
        hip!(hipMemset(memory => *mut c_void, PATTERN.into() => c_int, CHECKED_BYTES => usize))?;
        hip!(hipMemcpy(host => *mut c_void, memory => *const c_void, CHECKED_BYTES => usize, to_host => hipMemcpyKind))
    };
    fill().map_err(describe)?;
    super::compare(&read_back)
}
