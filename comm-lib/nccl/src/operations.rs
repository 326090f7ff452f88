//! The collectives, send and receive.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use comm_lib::{Backend, Call, DataType, Operation, ReduceOp, Result};

use crate::group::with_open;
use crate::handle::{Comm, Handle, natural};
use crate::status::{Status, invalid};

type In = *const c_void;
type Out = *mut c_void;

pub fn datatype_of(code: c_int) -> Result<DataType> {
    let known = usize::try_from(code).ok().and_then(|index| DataType::ALL.get(index));
    known.copied().ok_or_else(|| invalid(format!("{code} is not a data type")))
}

#[inline]
unsafe fn submit(
    name: &str,
    operation: impl FnOnce(ReduceOp) -> Result<Operation>,
    (send, recv, count, datatype, op): (In, Out, usize, c_int, c_int),
    comm: Comm,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the crate's conditions.
    with_open(name, |group| unsafe {
        let handle = Handle::share(comm)?;
        let comm = handle.open()?;
        let datatype = datatype_of(datatype)?;
        let (op, factor) = handle.reductions.resolve(op, datatype)?;
        let call = Call::new(operation(op)?, send, recv, count, datatype);
        let call = factor.map_or(call, |factor| call.pre_multiplied(factor));
        let call = if comm.backend() == Backend::Host { call } else { call.on_stream(stream) };
        let Some(group) = group else { return comm.submit(&call) };
        // Now, so that a bad argument is reported by the call that has it.
        comm.validate(&call)?;
        group.calls.push((handle, call));
        Ok(())
    })
}

/// Stands in where an operation has no reduction.
const NONE: c_int = ReduceOp::Sum as c_int;

/// Each line is a C function without its last two parameters, its data and its operation.
macro_rules! operations {
    ($($name:ident($($parameter:ident: $type:ty),*) $data:tt => $operation:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)* comm: Comm, stream: *mut c_void) -> Status {
            // SAFETY: the crate's conditions.
            unsafe { submit(stringify!($name), $operation, $data, comm, stream) }
        }
    )*};
}

operations! {
    ncclAllReduce(send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype, op) => |op| Ok(Operation::AllReduce { op });
    ncclBroadcast(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Broadcast { root });
    ncclBcast(buffer: Out, count: usize, datatype: c_int, root: c_int)
        (buffer, buffer, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Broadcast { root });
    ncclReduce(send: In, recv: Out, count: usize, datatype: c_int, op: c_int, root: c_int)
        (send, recv, count, datatype, op)
        => |op| natural(root, "root").map(|root| Operation::Reduce { op, root });
    ncclAllGather(send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype, NONE) => |_| Ok(Operation::AllGather);
    ncclReduceScatter(send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype, op) => |op| Ok(Operation::ReduceScatter { op });
    ncclAlltoAll(send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype, NONE) => |_| Ok(Operation::AllToAll);
    ncclGather(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Gather { root });
    ncclScatter(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Scatter { root });
    ncclSend(send: In, count: usize, datatype: c_int, peer: c_int)
        (send, null_mut(), count, datatype, NONE)
        => |_| natural(peer, "peer").map(|peer| Operation::Send { peer });
    ncclRecv(recv: Out, count: usize, datatype: c_int, peer: c_int)
        (null(), recv, count, datatype, NONE)
        => |_| natural(peer, "peer").map(|peer| Operation::Recv { peer });
    commlibBarrier() (null(), null_mut(), 0, 0, NONE) => |_| Ok(Operation::Barrier);
}
