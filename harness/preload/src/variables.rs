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
/// The directory for the notes on NCCL calls. Without it, no calls are recorded.
pub const NOTES: &CStr = c"HARNESS_NOTES";
/// The faults to inject, with `;` between them. Each is its kind, rank, call number, operation or
/// `-`, milliseconds of delay, and its text, with spaces between them.
pub const FAULTS: &CStr = c"HARNESS_FAULTS";
/// A directory that gets a file for each fault that has fired, with the fault's index as its name.
pub const FIRED: &CStr = c"HARNESS_FAULTS_FIRED";

/// The variables in which launchers give a process's rank and the number of ranks. A launcher that
/// may run inside another comes first.
pub const LAUNCHERS: [(&CStr, &CStr); 4] = [
    (c"RANK", c"WORLD_SIZE"),
    (c"OMPI_COMM_WORLD_RANK", c"OMPI_COMM_WORLD_SIZE"),
    (c"PMI_RANK", c"PMI_SIZE"),
    (c"SLURM_PROCID", c"SLURM_NTASKS"),
];
