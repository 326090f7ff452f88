//! The boundary with C, and the only module that dereferences a raw pointer.
//!
//! Pointers arrive as wrappers with private fields. Rust code can make only null ones and new
//! handles, so every other value came from the C caller, who must keep the rules in `nccl.h`. The
//! types cannot check two things: an exported function's signature must match the header's, and it
//! must use each pointer only for that call, with that call's length, data type and operation.

mod call;
mod export;
mod pointers;

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::Duration;

use comm_lib::{DataType, Result, UniqueId};

use crate::result::invalid_argument;
pub use call::{Buffer, Count, Event, PreMulSum, Scalar, Stream, UserCall};
pub(crate) use export::export;
pub use pointers::{CText, Handle, Len, List, OutList, OwnedHandle, Versioned};

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawId(pub [u8; UniqueId::BYTES]);

/// Where the caller wants a result. It is a `Cell` because `&mut` would promise exclusive access,
/// but the memory may overlap another argument, and another thread may poll it.
#[repr(transparent)]
pub struct Out<T>(Cell<MaybeUninit<T>>);

impl<T> Out<T> {
    pub fn write(&self, value: T) {
        self.0.set(MaybeUninit::new(value));
    }
}

/// Checks a result pointer. Call it before the work, whose result would otherwise be lost.
pub fn non_null<T>(result: Option<T>) -> Result<T> {
    result.ok_or_else(|| invalid_argument("the pointer for the result is null"))
}

/// Checks `result`, then computes `value` and writes it there.
pub fn write_result<T>(result: Option<&Out<T>>, value: impl FnOnce() -> Result<T>) -> Result<()> {
    non_null(result).and_then(|result| value().map(|value| result.write(value)))
}

#[inline]
pub fn non_negative(value: c_int, what: &str) -> Result<usize> {
    let error = |_| invalid_argument(format!("the {what} is {value}, which is negative"));
    value.try_into().map_err(error)
}

pub fn parse_datatype(code: c_int) -> Result<DataType> {
    let known = usize::try_from(code).ok().and_then(|index| DataType::ALL.get(index));
    known.copied().ok_or_else(|| invalid_argument(format!("{code} is not a data type")))
}

pub fn parse_timeout(seconds: f64) -> Result<Duration> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| {
        invalid_argument(format!("a timeout of {seconds} s is not positive and under 1e19"))
    })
}
