//! The library that the harness preloads into tests. It shows one GPU as several, notes which
//! file provides NCCL's functions, records the calls to them, and injects faults.
//!
//! NVIDIA's own libraries and the collective library keep seeing the one real GPU. Each hook has
//! the safety conditions of the function that it interposes.

#![cfg(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu"))]
#![allow(non_snake_case)]

mod calls;
mod communicator;
mod creation;
mod devices;
mod driver;
mod environment;
mod exit;
mod faults;
mod getenv;
mod hook;
mod layout;
mod loader;
mod lookup;
mod nccl;
mod notes;
mod nvml;
mod recorder;
mod runtime;
mod streams;
mod usage;
mod variables;
mod watcher;
