//! Defines each operation, and a call of one.
//!
//! # Adding a collective
//!
//! 1. In `operation.rs`, add a variant to [`Operation`], its name to [`NAMES`] and a row to `parts`.
//! 2. Add its [`Pattern`] to `pattern`: who sends which block to whom. The GPU kernels and the host's
//!    algorithms read only that, so a [`Call`] of it now runs on every back end. A data flow that
//!    `Pattern` cannot express needs a new field, read in `host/reduce.rs` and `gpu/kernels/`.
//! 3. Add it to `tests/ranks/support/conformance.rs`, with its expected result.
//!
//! Typed methods in `api/`, a C function in `nccl/src/operations.rs` and faster algorithms in
//! `host/messages/` are optional.

mod call;
mod operation;
mod signature;

pub use call::Call;
pub(crate) use call::ParentCall;
pub use operation::Operation;
pub(crate) use operation::{NAMES, Pattern};
pub(crate) use signature::{PRE_MULTIPLIED_SUM, Signature};
