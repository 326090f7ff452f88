//! Arithmetic on each type of element, in forms that the compiler can vectorise.

use std::array::from_fn;

use float8::{F8E4M3, F8E5M2};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(super) trait Arithmetic: bytemuck::Pod {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    /// For an average. Rounding must not take a finite one beyond the `largest` value.
    fn divide(self, divisor: f64, largest: f64) -> Self;
    fn of(number: f64) -> Self;
}

macro_rules! arithmetic {
    ($add:path, $multiply:path, $divide:expr => $($type:ty as $quotient:ty),*) => {$(
        impl Arithmetic for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { $add(self, other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { $multiply(self, other) }
            #[inline(always)]
            fn larger(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn smaller(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn divide(self, divisor: f64, largest: f64) -> Self {
                let divide: fn($quotient, $quotient, $quotient) -> $quotient = $divide;
                divide(self.into(), divisor as $quotient, largest.min(Self::MAX as f64) as $quotient) as Self
            }
            #[inline(always)]
            fn of(number: f64) -> Self { number as Self }
        }
    )*};
}

// Eight bits cannot hold every number of ranks.
arithmetic!(
    Self::wrapping_add, Self::wrapping_mul, |sum, divisor, _| sum / divisor
    => i8 as i32, u8 as i32, i32 as i32, u32 as u32, i64 as i64, u64 as u64
);
arithmetic!(
    std::ops::Add::add, std::ops::Mul::mul,
    |sum, divisor, largest| if sum.is_finite() { (sum / divisor).min(largest).max(-largest) } else { sum }
    => f32 as f32, f64 as f64
);

/// A type in memory, with the type that it is accumulated in.
pub(super) trait Accumulate: bytemuck::Pod {
    type Wide: Arithmetic;
    /// The largest finite value, for a type that has infinities and a wider accumulator.
    const LARGEST: f64 = f64::MAX;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(values: [Self::Wide; N]) -> [Self; N];
}

impl<T: Arithmetic> Accumulate for T {
    type Wide = T;

    #[inline(always)]
    fn widen<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }
}

/// The slice conversions use the CPU's F16C instructions.
impl Accumulate for f16 {
    type Wide = f32;
    const LARGEST: f64 = f16::MAX.to_f64_const();

    #[inline(always)]
    fn widen<const N: usize>(values: [f16; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [f16; N] {
        let mut narrow = [f16::ZERO; N];
        narrow.convert_from_f32_slice(&values);
        narrow
    }
}

/// `half`'s conversions branch, which would keep the loops scalar.
impl Accumulate for bf16 {
    type Wide = f32;
    const LARGEST: f64 = bf16::MAX.to_f64_const();

    #[inline(always)]
    fn widen<const N: usize>(values: [bf16; N]) -> [f32; N] {
        from_fn(|index| f32::from_bits(u32::from(values[index].to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [bf16; N] {
        let mut narrow = [bf16::NAN; N];
        for (narrow, value) in narrow.iter_mut().zip(values) {
            let bits = value.to_bits();
            let to_nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            *narrow = bf16::from_bits(if value.is_nan() { 0x7fc0 } else { to_nearest_even as u16 });
        }
        narrow
    }
}

macro_rules! eight_bit_floats {
    ($($type:ty),*) => {$(
        impl Accumulate for $type {
            type Wide = f32;

            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
                static TABLE: [f32; 256] = {
                    let (mut table, mut bits) = ([0.0; 256], 0);
                    while bits < 256 {
                        table[bits] = <$type>::from_bits(bits as u8).to_f32();
                        bits += 1;
                    }
                    table
                };
                from_fn(|index| TABLE[usize::from(values[index].to_bits())])
            }

            #[inline(always)]
            fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
                values.map(Self::from_f32)
            }
        }
    )*};
}

eight_bit_floats!(F8E4M3, F8E5M2);
