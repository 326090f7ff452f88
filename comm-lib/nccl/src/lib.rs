//! comm-lib behind NCCL's C interface. `include/nccl.h` documents each function, and its rules
//! for pointers and handles are the safety conditions of every function here.

#![allow(non_snake_case)]

mod group;
mod handle;
mod lifecycle;
mod offspring;
mod operations;
mod reductions;
mod status;
