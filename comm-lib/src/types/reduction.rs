use std::ffi::c_void;

use crate::Element;

/// How the ranks' elements are combined. The values are NCCL's.
///
/// Every rank gets the same bits, on every run. Integers wrap, and the 8-bit floats saturate. On
/// one node, elements are combined in rank order, and floats of 8 and 16 bits are accumulated
/// in 32 and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum = 0,
    /// The product.
    Prod = 1,
    /// The largest, ignoring NaN.
    Max = 2,
    /// The smallest, ignoring NaN.
    Min = 3,
    /// The sum divided by the number of ranks, towards zero for integers.
    Avg = 4,
}

impl ReduceOp {
    /// Every reduction, in the order of their values.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];
}

impl std::fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The sum of the inputs, each first multiplied by its rank's factor and rounded to its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PreMulSum<T>(pub T);

/// The factor of a raw [`Call`](crate::Call): one value of its data type.
#[derive(Clone, Copy, Debug)]
pub enum Factor {
    /// The value's bytes, padded to 8.
    Value([u8; 8]),
    /// An address in the same memory as the buffers, which is read when the call runs.
    At(*const c_void),
}

/// A [`ReduceOp`], or a [`PreMulSum`] for elements of type `T`.
pub trait Reduction<T: Element>: Copy + sealed::Sealed {
    /// The reduction as a raw [`Call`](crate::Call) takes it.
    fn into_parts(self) -> (ReduceOp, Option<Factor>);
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::ReduceOp {}
    impl<T> Sealed for super::PreMulSum<T> {}
}

impl<T: Element> Reduction<T> for ReduceOp {
    #[inline]
    fn into_parts(self) -> (ReduceOp, Option<Factor>) {
        (self, None)
    }
}

impl<T: Element> Reduction<T> for PreMulSum<T::Real> {
    fn into_parts(self) -> (ReduceOp, Option<Factor>) {
        let mut bytes = [0; 8];
        bytes[..size_of::<T::Real>()].copy_from_slice(bytemuck::bytes_of(&self.0));
        (ReduceOp::Sum, Some(Factor::Value(bytes)))
    }
}
