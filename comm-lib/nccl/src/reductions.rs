//! `ncclRedOp_t`: the built-in reductions, and pre-multiplied sums that a communicator has made.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use comm_lib::{DataType, Factor, ReduceOp, Result};

use crate::handle::{Comm, Handle, output};
use crate::operations::datatype_of;
use crate::status::{Status, guarded, invalid};

const ON_DEVICE: c_int = 0;
const IMMEDIATE: c_int = 1;

#[derive(Clone, Copy)]
struct Made(DataType, Factor);

// SAFETY: the address is only passed on.
unsafe impl Send for Made {}

/// Their codes follow those of the built-in ones.
#[derive(Default)]
pub struct PreMultiplied(Mutex<Vec<Option<Made>>>);

impl PreMultiplied {
    fn list(&self) -> MutexGuard<'_, Vec<Option<Made>>> {
        crate::locked(&self.0)
    }

    #[inline]
    pub fn resolve(&self, code: c_int, datatype: DataType) -> Result<(ReduceOp, Option<Factor>)> {
        if let Some(op) = usize::try_from(code).ok().and_then(|index| ReduceOp::ALL.get(index)) {
            return Ok((*op, None));
        }
        match index_of(code).and_then(|index| *self.list().get(index)?) {
            Some(Made(made_for, factor)) if made_for == datatype => {
                Ok((ReduceOp::Sum, Some(factor)))
            }
            Some(Made(made_for, _)) => {
                Err(invalid(format!("the reduction was made for {made_for}, not {datatype}")))
            }
            None => Err(invalid(format!("{code} is not a reduction"))),
        }
    }
}

fn index_of(code: c_int) -> Option<usize> {
    usize::try_from(code).ok()?.checked_sub(ReduceOp::ALL.len())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut c_int,
    scalar: *mut c_void,
    datatype: c_int,
    residence: c_int,
    comm: Comm,
) -> Status {
    // SAFETY: the crate's conditions.
    guarded("ncclRedOpCreatePreMulSum", || unsafe {
        let (op, datatype, handle) = (output(op)?, datatype_of(datatype)?, Handle::share(comm)?);
        let factor = match residence {
            _ if scalar.is_null() => return Err(invalid("the scalar's address is null")),
            ON_DEVICE => Factor::At(scalar),
            IMMEDIATE => {
                let mut bytes = [0; 8];
                scalar.cast::<u8>().copy_to(bytes.as_mut_ptr(), datatype.size());
                Factor::Value(bytes)
            }
            _ => return Err(invalid(format!("{residence} is not a scalar's residence"))),
        };
        let mut list = handle.reductions.list();
        let index = list.iter().position(Option::is_none).unwrap_or_else(|| {
            list.push(None);
            list.len() - 1
        });
        list[index] = Some(Made(datatype, factor));
        op.write((ReduceOp::ALL.len() + index) as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpDestroy(op: c_int, comm: Comm) -> Status {
    guarded("ncclRedOpDestroy", || {
        // SAFETY: the crate's conditions.
        let handle = unsafe { Handle::share(comm) }?;
        let made = index_of(op).and_then(|index| handle.reductions.list().get_mut(index)?.take());
        made.map(drop).ok_or_else(|| {
            invalid(format!("{op} is not a reduction that this communicator has made"))
        })
    })
}
