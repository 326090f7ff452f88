//! The values that every layer shares: calls, their parts, and errors.

mod backend;
mod call;
mod datatype;
mod error;
mod operation;
mod protocol;
mod reduction;
mod signature;

pub use backend::Backend;
pub use call::Call;
pub(crate) use call::ParentCall;
pub(crate) use datatype::parts;
pub use datatype::{DataType, Element};
pub(crate) use error::Context;
pub use error::{Error, ErrorKind, Result};
pub use operation::Operation;
pub(crate) use operation::{NAMES, Pattern};
pub(crate) use protocol::Protocol;
pub use reduction::{Factor, PreMulSum, ReduceOp, Reduction};
pub(crate) use signature::{PRE_MULTIPLIED_SUM, Signature};
