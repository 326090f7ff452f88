//! The library that the harness preloads into tests. It shows one GPU as several, and records which
//! file provides NCCL's functions.
//!
//! NVIDIA's own libraries and the collective library keep seeing the one real GPU. Each hook has
//! the safety conditions of the function that it interposes.

#![cfg(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu"))]
#![allow(non_snake_case)]

mod collectives;
mod devices;
mod driver;
mod environment;
mod getenv;
mod hook;
mod loader;
mod lookup;
mod nvml;
mod runtime;
mod variables;
