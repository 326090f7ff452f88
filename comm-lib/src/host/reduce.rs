//! Element-wise reduction of several buffers, a vector of registers at a time. The loops have
//! fixed lengths so that the compiler vectorises them, once more for AVX2 where the CPU has it.

use std::ops::Range;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use smallvec::SmallVec;

use super::elements::{Accumulate, Arithmetic};
use super::task::Task;
use crate::os::memory::{Input, Output};
use crate::{DataType, ReduceOp};

/// Reduces `sources`, in their order, into `target`, which may be one of them.
pub(super) struct Job<'a> {
    pub datatype: DataType,
    pub method: Method<'a>,
    pub sources: &'a [Input<'a>],
    pub target: Output<'a>,
}

pub(super) enum Method<'a> {
    /// For an average, the first source and the others are multiplied by `weights`, and their sum is
    /// divided by `divisor`.
    Reduce { op: ReduceOp, weights: [f64; 2], divisor: f64 },
    /// Multiplies the only source by this element.
    Multiply(Input<'a>),
}

/// Writes one piece of this rank's output, if it has any. `source` gives a sender's piece for it.
#[inline]
pub(super) fn fill_output<'a>(
    task: &Task,
    piece: &Range<usize>,
    source: impl Fn(usize) -> Input<'a>,
) {
    let pattern = task.call.operation.pattern();
    let output = |block| task.call.output.block(block, task.call.bytes()).slice(piece.clone());
    if piece.is_empty() || !pattern.receives(task.comm.rank) {
        return;
    }
    match pattern.only_sender {
        Some(root) => output(0).copy_from(source(root)),
        None if pattern.gathers => {
            (0..task.comm.size).for_each(|sender| output(sender).copy_from(source(sender)))
        }
        None => all_ranks(task, source, output(0)),
    }
}

/// Applies the call's reduction to every rank's `source`, in rank order.
#[inline]
pub(super) fn all_ranks<'a>(task: &Task, source: impl Fn(usize) -> Input<'a>, target: Output) {
    let (datatype, size) = (task.call.datatype, task.comm.size);
    let (op, scale) =
        (task.call.operation.reduction().expect("a reduction"), datatype.average_scale(size));
    let mut sources = SmallVec::<[_; 16]>::new();
    (0..size).for_each(|rank| sources.push(source(rank)));
    let method = Method::Reduce { op, weights: [scale; 2], divisor: size as f64 * scale };
    Job { datatype, method, sources: &sources, target }.run();
}

pub(super) fn multiply(datatype: DataType, factor: Input, from: Input, target: Output) {
    Job { datatype, method: Method::Multiply(factor), sources: &[from], target }.run();
}

impl Job<'_> {
    pub fn run(&self) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn with_avx2(job: &Job) {
                job.by_type()
            }
            // SAFETY: the CPU has AVX2.
            return unsafe { with_avx2(self) };
        }
        self.by_type()
    }

    #[inline(always)]
    fn by_type(&self) {
        match self.datatype {
            DataType::Int8 => self.by_op::<i8, 128>(),
            DataType::Uint8 => self.by_op::<u8, 128>(),
            DataType::Int32 => self.by_op::<i32, 32>(),
            DataType::Uint32 => self.by_op::<u32, 32>(),
            DataType::Int64 => self.by_op::<i64, 16>(),
            DataType::Uint64 => self.by_op::<u64, 16>(),
            DataType::Float16 => self.by_op::<f16, 128>(),
            DataType::Bfloat16 => self.by_op::<bf16, 32>(),
            DataType::Float8E4M3 => self.by_op::<F8E4M3, 32>(),
            DataType::Float8E5M2 => self.by_op::<F8E5M2, 32>(),
            DataType::Float32 => self.by_op::<f32, 32>(),
            DataType::Float64 => self.by_op::<f64, 16>(),
        }
    }

    #[inline(always)]
    fn by_op<T: Accumulate, const LANES: usize>(&self) {
        let as_is = |total| total;
        match self.method {
            Method::Multiply(factor) => {
                let [factor] = T::widen(factor.with_slice(|bytes| {
                    bytemuck::pod_read_unaligned::<[T; 1]>(&bytes[..size_of::<T>()])
                }));
                self.in_vectors::<T, LANES>(as_is, Arithmetic::multiply, |value| {
                    value.multiply(factor)
                })
            }
            Method::Reduce { op, weights, divisor } => match op {
                ReduceOp::Sum => self.in_vectors::<T, LANES>(as_is, Arithmetic::add, as_is),
                ReduceOp::Prod => self.in_vectors::<T, LANES>(as_is, Arithmetic::multiply, as_is),
                ReduceOp::Max => self.in_vectors::<T, LANES>(as_is, Arithmetic::larger, as_is),
                ReduceOp::Min => self.in_vectors::<T, LANES>(as_is, Arithmetic::smaller, as_is),
                ReduceOp::Avg => {
                    let [first, other] = weights.map(T::Wide::of);
                    self.in_vectors::<T, LANES>(
                        |value| value.multiply(first),
                        |total, value| total.add(value.multiply(other)),
                        |total| total.divide(divisor, T::LARGEST),
                    )
                }
            },
        }
    }

    #[inline(always)]
    fn in_vectors<T: Accumulate, const LANES: usize>(
        &self,
        start: impl Fn(T::Wide) -> T::Wide + Copy,
        combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy,
        finish: impl Fn(T::Wide) -> T::Wide + Copy,
    ) {
        let bytes = self.target.len();
        let whole = bytes - bytes % size_of::<[T; LANES]>();
        if whole > 0 {
            self.reduce_range::<T, LANES>(0..whole, start, combine, finish);
        }
        if whole < bytes {
            self.reduce_range::<T, 1>(whole..bytes, start, combine, finish);
        }
    }

    /// Reads each vector of every source before it writes the target's.
    #[inline(always)]
    fn reduce_range<T: Accumulate, const N: usize>(
        &self,
        range: Range<usize>,
        start: impl Fn(T::Wide) -> T::Wide,
        combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
        finish: impl Fn(T::Wide) -> T::Wide,
    ) {
        let (target, (&first, others)) =
            (self.target, self.sources.split_first().expect("a source"));
        assert!(range.end <= target.len() && self.sources.iter().all(|it| range.end <= it.len()));
        for index in 0..range.len() / size_of::<[T; N]>() {
            let offset = range.start + index * size_of::<[T; N]>();
            // SAFETY: the vector lies in `range`, which the assertion found to be in every source.
            // A check of each access would cost a tenth of the speed.
            let load = |source: Input| unsafe {
                source.as_ptr().add(offset).cast::<[T; N]>().read_unaligned()
            };
            let mut total = T::widen(load(first));
            for total in &mut total {
                *total = start(*total);
            }
            for source in others {
                for (total, value) in total.iter_mut().zip(T::widen(load(*source))) {
                    *total = combine(*total, value);
                }
            }
            for total in &mut total {
                *total = finish(*total);
            }
            // SAFETY: the vector lies in `range`, which the assertion found to be in the target.
            unsafe {
                target.as_ptr().add(offset).cast::<[T; N]>().write_unaligned(T::narrow(total))
            };
        }
    }
}
