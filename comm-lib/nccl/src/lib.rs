//! comm-lib behind NCCL's C interface. `include/nccl.h` documents each exported function.
//!
//! The layers, from the bottom: `result`, `ffi`, `comm` and `config`, `jobs`, `group`. The other
//! modules hold the exported functions, by topic.

#![allow(non_snake_case)]

mod comm;
mod config;
mod destroy;
mod ffi;
mod group;
mod init;
mod jobs;
mod memory;
mod operations;
mod queries;
mod reductions;
mod result;
mod split;
mod unsupported;
