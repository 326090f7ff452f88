//! comm-lib's tests with real ranks. They are one binary, because each would take long to compile.
//!
//! The CUDA tests share GPU 0. Run each in a process of its own, as the harness does, with
//! `CUDA_DEVICE_MAX_CONNECTIONS=32`: ranks that share a hardware queue wait for each other.

mod conformance;
mod cuda;
mod failures;
mod fake_driver;
mod graphs;
mod held_streams;
mod host;
mod kills;
mod launchers;
mod libfabric;
mod logging;
mod many_ranks;
mod namespaces;
mod nccl_compatibility;
mod recovery;
mod registration;
mod resources;
mod support;
mod unauthenticated_clients;
mod warnings;
