//! Defines each operation, and a call of one.
//!
//! # Adding a collective
//!
//! 1. In `operation.rs`, add a variant to [`Operation`], its name to [`NAMES`] and a row to `parts`.
//! 2. Add its [`Pattern`] to `pattern`: who sends which block to whom. The back ends know nothing
//!    else about a collective, so a [`Call`] of it then runs on all of them.
//! 3. For a data flow that `Pattern` cannot express yet, such as a scan, add a field. The host reads
//!    patterns in `host/reduce.rs`, `host/shared/` and `host/messages/bruck.rs`. The GPU passes them
//!    to its kernels in `gpu/p2p/collectives.rs`, and sizes their grids in `tuning/gpu.rs`.
//! 4. Add it to `tests/ranks/support/conformance.rs`, with its expected result.
//!
//! Typed methods in `api/`, a C function in `nccl/src/operations.rs`, a method of the Python back end
//! and faster algorithms in `host/messages/` are optional.

mod call;
mod operation;
mod signature;

pub use call::Call;
pub(crate) use call::ParentCall;
pub use operation::Operation;
pub(crate) use operation::{NAMES, Pattern};
pub(crate) use signature::{PRE_MULTIPLIED_SUM, Signature};
