//! Hooks for NVML, by which PyTorch counts GPUs. NVML ignores `CUDA_VISIBLE_DEVICES`.

use std::ffi::{c_char, c_int, c_uint};

use crate::environment::variable;
use crate::hook::{hooks, replace};
use crate::loader::{self, Address};
use crate::{devices, variables};

const INVALID_ARGUMENT: c_int = 2;

fn total() -> Option<c_uint> {
    devices::total().map(|total| total as c_uint)
}

unsafe fn handle_of(
    index: c_uint,
    handle: Address,
    by_index: unsafe extern "C" fn(c_uint, Address) -> c_int,
) -> c_int {
    type ByName = unsafe extern "C" fn(*const c_char, Address) -> c_int;
    // SAFETY: NVML's caller passes a `handle` that is valid for writes, `real` is NUL-terminated,
    // and `ByName` is the signature of `nvmlDeviceGetHandleByUUID`.
    unsafe {
        let (Some(total), Some(real)) = (total(), variable(variables::REAL_GPU)) else {
            return by_index(index, handle);
        };
        match real.to_string_lossy().parse() {
            _ if index >= total => INVALID_ARGUMENT,
            Ok(real) => by_index(real, handle),
            Err(_) => {
                let found = loader::next(c"nvmlDeviceGetHandleByUUID", &["libnvidia-ml"]);
                let by_name = std::mem::transmute::<Address, Option<ByName>>(found);
                by_name.map_or(INVALID_ARGUMENT, |by_name| by_name(real.as_ptr(), handle))
            }
        }
    }
}

hooks! {
    library &["libnvidia-ml"], missing 999;

    fn nvmlDeviceGetCount_v2(count: *mut c_uint) |next| replace(next(count), count, total());
    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, handle: Address)
        |next| handle_of(index, handle, next);
}
