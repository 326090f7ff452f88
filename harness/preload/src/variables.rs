//! The variables by which the harness configures the preload library. Both compile this file.

use std::ffi::CStr;

/// How many GPUs to show.
pub const GPU_COUNT: &CStr = c"HARNESS_VIRTUAL_GPUS";
/// The real GPU, as `CUDA_VISIBLE_DEVICES` would name it.
pub const REAL_GPU: &CStr = c"HARNESS_REAL_GPU";
/// The collective library, as `LD_PRELOAD` names it.
pub const LIBRARY: &CStr = c"HARNESS_LIBRARY";
/// A directory that gets one file for each collective library in use, holding that library's path.
pub const USES: &CStr = c"HARNESS_LIBRARY_USES";
