//! The values that every layer shares: data types, reductions, protocols and errors.

mod backend;
mod datatype;
mod error;
mod protocol;
mod reduction;

pub use backend::Backend;
pub(crate) use datatype::parts;
pub use datatype::{DataType, Element};
pub(crate) use error::Context;
pub use error::{Error, ErrorKind, Result};
pub(crate) use protocol::Protocol;
pub use reduction::{Factor, PreMulSum, ReduceOp, Reduction};
