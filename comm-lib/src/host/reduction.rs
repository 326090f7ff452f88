//! Element-wise reduction of several buffers, a block of registers at a time. The loops have
//! fixed lengths so that the compiler vectorises them, once more for AVX2 where the CPU has it.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::elements::{Arithmetic, Stored};
use crate::{DataType, ReduceOp};

/// What to reduce: `bytes` from `source(0)` to `source(sources - 1)`, in that order.
pub(super) struct Job<'a> {
    pub datatype: DataType,
    pub op: ReduceOp,
    pub sources: usize,
    pub source: &'a dyn Fn(usize) -> *const u8,
    pub target: *mut u8,
    pub bytes: usize,
    /// For an average: what the first source and each other one are multiplied by, and what their
    /// sum is divided by.
    pub weights: [f64; 2],
    pub divisor: f64,
    /// With this, there is one source, and it is only multiplied by the element here.
    pub factor: Option<*const u8>,
}

impl<'a> Job<'a> {
    #[inline]
    pub fn new(
        datatype: DataType,
        op: ReduceOp,
        sources: usize,
        source: &'a dyn Fn(usize) -> *const u8,
        target: *mut u8,
        bytes: usize,
    ) -> Self {
        let scale = datatype.average_scale(sources);
        Self {
            datatype,
            op,
            sources,
            source,
            target,
            bytes,
            weights: [scale; 2],
            divisor: sources as f64 * scale,
            factor: None,
        }
    }
}

/// # Safety
/// As for [`reduce`], and `factor` points to one element.
pub(super) unsafe fn multiply(
    datatype: DataType,
    factor: *const u8,
    from: *const u8,
    to: *mut u8,
    bytes: usize,
) {
    let source = &|_| from;
    // SAFETY: the caller's promise.
    unsafe {
        reduce(&Job {
            factor: Some(factor),
            ..Job::new(datatype, ReduceOp::Sum, 1, source, to, bytes)
        })
    }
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
            DataType::Float8E4M3 => by_op::<F8E4M3, 32>(job),
            DataType::Float8E5M2 => by_op::<F8E5M2, 32>(job),
            DataType::Float32 => by_op::<f32, 32>(job),
            DataType::Float64 => by_op::<f64, 16>(job),
        }
    }
}

#[inline(always)]
unsafe fn by_op<T: Stored, const BLOCK: usize>(job: &Job) {
    let as_is = |total| total;
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(factor) = job.factor {
            let [factor] = T::widen(factor.cast::<[T; 1]>().read_unaligned());
            return in_blocks::<T, BLOCK>(job, as_is, Arithmetic::multiply, |value| {
                value.multiply(factor)
            });
        }
        match job.op {
            ReduceOp::Sum => in_blocks::<T, BLOCK>(job, as_is, Arithmetic::add, as_is),
            ReduceOp::Prod => in_blocks::<T, BLOCK>(job, as_is, Arithmetic::multiply, as_is),
            ReduceOp::Max => in_blocks::<T, BLOCK>(job, as_is, Arithmetic::larger, as_is),
            ReduceOp::Min => in_blocks::<T, BLOCK>(job, as_is, Arithmetic::smaller, as_is),
            ReduceOp::Avg => {
                let ([first, other], divisor) =
                    (job.weights.map(T::Wide::of), T::Wide::of(job.divisor));
                in_blocks::<T, BLOCK>(
                    job,
                    |value| value.multiply(first),
                    |total, value| total.add(value.multiply(other)),
                    |total| total.divide(divisor),
                )
            }
        }
    }
}

#[inline(always)]
unsafe fn in_blocks<T: Stored, const BLOCK: usize>(
    job: &Job,
    start: impl Fn(T::Wide) -> T::Wide + Copy,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy,
    finish: impl Fn(T::Wide) -> T::Wide + Copy,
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
            block::<T, BLOCK>(job, sources, offset, start, combine, finish);
        }
        for offset in (whole..job.bytes).step_by(size_of::<T>()) {
            block::<T, 1>(job, sources, offset, start, combine, finish);
        }
    }
}

#[inline(always)]
unsafe fn block<T: Stored, const N: usize>(
    job: &Job,
    sources: &[*const u8],
    offset: usize,
    start: impl Fn(T::Wide) -> T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
    finish: impl Fn(T::Wide) -> T::Wide,
) {
    // SAFETY: the caller keeps the block within every buffer.
    let load = |source: *const u8| unsafe { source.add(offset).cast::<[T; N]>().read_unaligned() };
    let mut total = T::widen(load(sources[0]));
    for total in &mut total {
        *total = start(*total);
    }
    for source in &sources[1..] {
        for (total, value) in total.iter_mut().zip(T::widen(load(*source))) {
            *total = combine(*total, value);
        }
    }
    for total in &mut total {
        *total = finish(*total);
    }
    // SAFETY: as above. Every source's block has been read, so the target may be one of them.
    unsafe { job.target.add(offset).cast::<[T; N]>().write_unaligned(T::narrow(total)) }
}
