//! The values that every layer shares: data types, reductions, protocols and errors.

mod backend;
mod datatype;
mod error;
mod partition;
mod protocol;
mod reduction;

pub use backend::Backend;
pub(crate) use datatype::parts;
pub use datatype::{DataType, Element};
pub(crate) use error::Context;
pub use error::{Error, ErrorKind, Result};
pub(crate) use partition::Partition;
pub(crate) use protocol::Protocol;
pub use reduction::{Factor, PreMulSum, ReduceOp, Reduction};
