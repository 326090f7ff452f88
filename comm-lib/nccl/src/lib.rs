//! comm-lib behind NCCL's C interface. `include/nccl.h` documents each function, and its rules
//! for pointers and handles are the safety conditions of every function here.

#![allow(non_snake_case)]

mod ending;
mod group;
mod handle;
mod jobs;
mod memory;
mod offspring;
mod operations;
mod options;
mod profiling;
mod queries;
mod reductions;
mod starting;
mod status;
mod unsupported;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic has been reported as an error already, and must not fail every later call.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
