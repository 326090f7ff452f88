//! Element-wise reduction of several buffers, a block of registers at a time. The loops have
//! fixed lengths so that the compiler vectorises them, once more for AVX2 where the CPU has it.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DataType, ReduceOp};

/// What to reduce: `bytes` from `source(0)` to `source(sources - 1)`, in that order.
pub(super) struct Job<'a> {
    pub datatype: DataType,
    pub op: ReduceOp,
    pub sources: usize,
    pub source: &'a dyn Fn(usize) -> *const u8,
    pub target: *mut u8,
    pub bytes: usize,
}

/// # Safety
/// Every pointer is valid for `bytes`, at any alignment. The target is one of the sources or
/// overlaps none.
pub(super) unsafe fn reduce(job: &Job) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn with_avx2(job: &Job) {
            // SAFETY: the caller's promise.
            unsafe { by_type(job) }
        }
        // SAFETY: the caller's promise, and the CPU has AVX2.
        return unsafe { with_avx2(job) };
    }
    // SAFETY: the caller's promise.
    unsafe { by_type(job) }
}

#[inline(always)]
unsafe fn by_type(job: &Job) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.datatype {
            DataType::Int8 => by_op::<i8, 128>(job),
            DataType::Uint8 => by_op::<u8, 128>(job),
            DataType::Int32 => by_op::<i32, 32>(job),
            DataType::Uint32 => by_op::<u32, 32>(job),
            DataType::Int64 => by_op::<i64, 16>(job),
            DataType::Uint64 => by_op::<u64, 16>(job),
            DataType::Float16 => by_op::<f16, 128>(job),
            DataType::Bfloat16 => by_op::<bf16, 32>(job),
            DataType::Float32 => by_op::<f32, 32>(job),
            DataType::Float64 => by_op::<f64, 16>(job),
        }
    }
}

#[inline(always)]
unsafe fn by_op<T: Stored, const BLOCK: usize>(job: &Job) {
    // SAFETY: the caller's promise.
    unsafe {
        match job.op {
            ReduceOp::Sum | ReduceOp::Avg => in_blocks::<T, BLOCK>(job, Arithmetic::add),
            ReduceOp::Prod => in_blocks::<T, BLOCK>(job, Arithmetic::multiply),
            ReduceOp::Max => in_blocks::<T, BLOCK>(job, Arithmetic::larger),
            ReduceOp::Min => in_blocks::<T, BLOCK>(job, Arithmetic::smaller),
        }
    }
}

#[inline(always)]
unsafe fn in_blocks<T: Stored, const BLOCK: usize>(
    job: &Job,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy,
) {
    let mut table = [const { std::mem::MaybeUninit::uninit() }; crate::team::MAX_RANKS];
    for (index, slot) in table[..job.sources].iter_mut().enumerate() {
        slot.write((job.source)(index));
    }
    let whole = job.bytes - job.bytes % size_of::<[T; BLOCK]>();
    // SAFETY: the loop above filled these slots, and each block lies within `bytes`.
    unsafe {
        let sources = std::slice::from_raw_parts(table.as_ptr().cast(), job.sources);
        for offset in (0..whole).step_by(size_of::<[T; BLOCK]>()) {
            block::<T, BLOCK>(job, sources, offset, combine);
        }
        for offset in (whole..job.bytes).step_by(size_of::<T>()) {
            block::<T, 1>(job, sources, offset, combine);
        }
    }
}

#[inline(always)]
unsafe fn block<T: Stored, const N: usize>(
    job: &Job,
    sources: &[*const u8],
    offset: usize,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    // SAFETY: the caller keeps the block within every buffer.
    let load = |source: *const u8| unsafe { source.add(offset).cast::<[T; N]>().read_unaligned() };
    let mut total = T::widen(load(sources[0]));
    for source in &sources[1..] {
        for (total, value) in total.iter_mut().zip(T::widen(load(*source))) {
            *total = combine(*total, value);
        }
    }
    if job.op == ReduceOp::Avg {
        for total in &mut total {
            *total = total.divide(sources.len());
        }
    }
    // SAFETY: as above. Every source's block has been read, so the target may be one of them.
    unsafe { job.target.add(offset).cast::<[T; N]>().write_unaligned(T::narrow(total)) }
}

trait Arithmetic: Copy {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn divide(self, ranks: usize) -> Self;
}

macro_rules! arithmetic {
    ($add:path, $multiply:path: $($type:ty),*) => {$(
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
            fn divide(self, ranks: usize) -> Self { self / ranks as Self }
        }
    )*};
}

arithmetic!(Self::wrapping_add, Self::wrapping_mul: i8, u8, i32, u32, i64, u64);
arithmetic!(std::ops::Add::add, std::ops::Mul::mul: f32, f64);

/// A type in memory, with the type that it is accumulated in.
trait Stored: Copy {
    type Wide: Arithmetic;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(values: [Self::Wide; N]) -> [Self; N];
}

impl<T: Arithmetic> Stored for T {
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
impl Stored for f16 {
    type Wide = f32;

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
impl Stored for bf16 {
    type Wide = f32;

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
