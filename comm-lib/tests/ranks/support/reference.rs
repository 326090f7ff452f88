//! Seeded data, and reference reductions of it in float64.

use std::fmt::Debug;

use comm_lib::float8::{F8E4M3, F8E5M2};
use comm_lib::half::{bf16, f16};
use comm_lib::{Element, ReduceOp};

pub trait Sample: Element<Real = Self> + PartialEq + Debug + Send + Sync {
    fn from_bits(random: u64) -> Self;
    fn times(self, factor: Self) -> Self;
    /// Panics unless `self` is the reduction of `inputs`, rounded to its type so many times.
    fn assert_reduces(
        self,
        inputs: impl Iterator<Item = Self> + Clone,
        op: ReduceOp,
        roundings: usize,
        location: &dyn Fn() -> String,
    );
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn from_bits(random: u64) -> Self {
                random as Self
            }

            fn times(self, factor: Self) -> Self {
                self.wrapping_mul(factor)
            }

            fn assert_reduces(self, inputs: impl Iterator<Item = Self> + Clone, op: ReduceOp, _: usize, location: &dyn Fn() -> String) {
                let sum = inputs.clone().fold(0, Self::wrapping_add);
                let expected = match op {
                    ReduceOp::Sum => sum,
                    ReduceOp::Prod => inputs.fold(1, Self::wrapping_mul),
                    ReduceOp::Max => inputs.max().unwrap(),
                    ReduceOp::Min => inputs.min().unwrap(),
                    _ => sum / inputs.count() as Self,
                };
                assert_eq!(self, expected, "{}", location());
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $digits:expr, $narrow:expr;)*) => {$(
        impl Sample for $type {
            /// From 0.5 to 1.5 in size, so that products stay in range.
            fn from_bits(random: u64) -> Self {
                let size = 0.5 + (random >> 11) as f64 / (1u64 << 53) as f64;
                $narrow(if random % 2 == 0 { size } else { -size })
            }

            fn times(self, factor: Self) -> Self {
                $narrow(f64::from(self) * f64::from(factor))
            }

            fn assert_reduces(self, inputs: impl Iterator<Item = Self> + Clone, op: ReduceOp, roundings: usize, location: &dyn Fn() -> String) {
                let inputs = inputs.map(f64::from);
                let (ranks, sum) = (inputs.clone().count() as f64, inputs.clone().sum::<f64>());
                let (expected, scale) = match op {
                    ReduceOp::Sum => (sum, inputs.map(f64::abs).sum()),
                    ReduceOp::Prod => (inputs.clone().product(), inputs.product::<f64>().abs()),
                    ReduceOp::Max => (inputs.fold(f64::MIN, f64::max), 0.0),
                    ReduceOp::Min => (inputs.fold(f64::MAX, f64::min), 0.0),
                    _ => (sum / ranks, 1.5),
                };
                // The last rounding is of the result. Earlier ones are of partial results, and so is
                // the accumulator's for each rank.
                let half_step = 0.5f64.powi($digits);
                let partial = (1.0 + half_step).powi(roundings as i32 - 1) - 1.0 + ranks * f64::from(<$wide>::EPSILON);
                // Below this, float8e4m3 has fewer digits.
                let size = if size_of::<Self>() == 1 { expected.abs().max(1.0 / 64.0) } else { expected.abs() };
                let allowed = size * half_step + scale.max(size) * partial * (1.0 + half_step);
                let allowed = if matches!(op, ReduceOp::Max | ReduceOp::Min) { 0.0 } else { allowed };
                let error = (f64::from(self) - expected).abs();
                assert!(error <= allowed, "{}: {self} is not {expected}", location());
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);
floats! {
    F8E4M3: f32, 4, F8E4M3::from_f64;
    F8E5M2: f32, 3, F8E5M2::from_f64;
    f16: f32, 11, f16::from_f64;
    bf16: f32, 8, bf16::from_f64;
    f32: f32, 24, |value| value as f32;
    f64: f64, 53, |value| value;
}

/// Calls a generic function once for each element type.
#[macro_export]
macro_rules! for_each_type {
    ($function:ident $arguments:tt) => {
        $crate::for_each_type!($function $arguments: i8, u8, i32, u32, i64, u64, f32, f64, comm_lib::half::f16, comm_lib::half::bf16, comm_lib::float8::F8E4M3, comm_lib::float8::F8E5M2)
    };
    ($function:ident $arguments:tt: $($type:ty),*) => {{
        $($function::<$type> $arguments;)*
    }};
}

/// Random data that any rank can compute for any other.
#[derive(Clone, Copy, Debug)]
pub struct Data {
    pub seed: u64,
    pub ranks: usize,
}

impl Data {
    pub fn at<T: Sample>(self, rank: usize, index: usize) -> T {
        let stream = fastrand::Rng::with_seed(self.seed ^ (rank as u64) << 48).u64(..);
        T::from_bits(
            fastrand::Rng::with_seed(
                stream.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)),
            )
            .u64(..),
        )
    }

    pub fn of<T: Sample>(self, rank: usize, range: std::ops::Range<usize>) -> Vec<T> {
        range.map(|index| self.at(rank, index)).collect()
    }

    /// Checks that `result` is the reduction of all ranks' data from `start` on.
    pub fn assert_reduced<T: Sample>(self, result: &[T], start: usize, op: ReduceOp) {
        for (index, value) in (start..).zip(result) {
            let location =
                || format!("{op} of {} x {}, {self:?}, element {index}", result.len(), T::TYPE);
            value.assert_reduces(
                (0..self.ranks).map(|rank| self.at(rank, index)),
                op,
                1,
                &location,
            );
        }
    }
}
