//! `ncclRedOp_t`: the built-in reductions, followed by a communicator's pre-multiplied sums.

use std::ffi::c_int;

use comm_lib::{DataType, ReduceOp, Result};

use crate::comm::{Comm, CommHandle, lock};
use crate::ffi::{Out, PreMulSum, Scalar, export, non_null, parse_datatype};
use crate::result::invalid_argument;

/// Looks up the reduction `op` for an operation on `datatype`. A built-in one takes no lock.
#[inline]
pub fn resolve_reduction(
    comm: &Comm,
    op: c_int,
    datatype: DataType,
) -> Result<(ReduceOp, Option<PreMulSum>)> {
    if let Some(op) = usize::try_from(op).ok().and_then(|index| ReduceOp::ALL.get(index)) {
        return Ok((*op, None));
    }
    let sum = pre_mul_sum_index(op).and_then(|index| *lock(&comm.pre_mul_sums).get(index)?);
    match sum.map(PreMulSum::datatype) {
        Some(expected) if expected == datatype => Ok((ReduceOp::Sum, sum)),
        Some(expected) => {
            Err(invalid_argument(format!("the reduction was made for {expected}, not {datatype}")))
        }
        None => Err(invalid_argument(format!("{op} is not a reduction"))),
    }
}

fn pre_mul_sum_index(op: c_int) -> Option<usize> {
    usize::try_from(op).ok()?.checked_sub(ReduceOp::ALL.len())
}

export!(
    fn ncclRedOpCreatePreMulSum(
        op: Option<&Out<c_int>>,
        scalar: Scalar,
        datatype: c_int,
        residence: c_int,
        comm: CommHandle,
    ) -> Result<()> {
        let (op, datatype, comm) = (non_null(op)?, parse_datatype(datatype)?, comm.get()?);
        let sum = PreMulSum::new(scalar, datatype, residence)?;
        let mut sums = lock(&comm.pre_mul_sums);
        let index = sums.iter().position(Option::is_none).unwrap_or_else(|| {
            sums.push(None);
            sums.len() - 1
        });
        sums[index] = Some(sum);
        op.write((ReduceOp::ALL.len() + index) as c_int);
        Ok(())
    }

    fn ncclRedOpDestroy(op: c_int, comm: CommHandle) -> Result<()> {
        let comm = comm.get()?;
        let mut sums = lock(&comm.pre_mul_sums);
        let sum = pre_mul_sum_index(op).and_then(|index| sums.get_mut(index)?.take());
        sum.map(drop).ok_or_else(|| {
            invalid_argument(format!("{op} is not a reduction that this communicator has made"))
        })
    }
);
