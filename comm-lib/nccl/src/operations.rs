//! The collectives, send and receive.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use comm_lib::{Backend, Call, DataType, Group, Operation, ReduceOp, Result};

use crate::group::with_open;
use crate::handle::{Comm, Handle, natural};
use crate::status::{Status, invalid};

type In = *const c_void;
type Out = *mut c_void;

fn datatype_of(code: c_int) -> Result<DataType> {
    let known = usize::try_from(code).ok().and_then(|index| DataType::ALL.get(index));
    known.copied().ok_or_else(|| match code {
        10 | 11 => invalid("the 8-bit float types are not supported"),
        _ => invalid(format!("{code} is not a data type")),
    })
}

fn reduction(code: c_int) -> Result<ReduceOp> {
    let known = usize::try_from(code).ok().and_then(|index| ReduceOp::ALL.get(index));
    known.copied().ok_or_else(|| invalid(format!("{code} is not a reduction")))
}

#[inline]
unsafe fn submit(
    name: &str,
    operation: impl FnOnce() -> Result<Operation>,
    (send, recv, count, datatype): (In, Out, usize, c_int),
    comm: Comm,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the crate's conditions.
    with_open(name, |group| unsafe {
        let handle = Handle::share(comm)?;
        let comm = handle.get()?;
        let call = Call::new(operation()?, send, recv, count, datatype_of(datatype)?);
        let call = if comm.backend() == Backend::Host { call } else { call.on_stream(stream) };
        let Some(group) = group else { return comm.submit(&call) };
        // A trial, so that a bad argument is reported by the call that has it.
        Group::new().push(comm, call)?;
        group.calls.push((handle, call));
        Ok(())
    })
}

/// Each line is a C function without its last two parameters, its buffers and its operation.
macro_rules! operations {
    ($($name:ident($($parameter:ident: $type:ty),*) $buffers:tt => $operation:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)* comm: Comm, stream: *mut c_void) -> Status {
            // SAFETY: the crate's conditions.
            unsafe { submit(stringify!($name), || Ok($operation), $buffers, comm, stream) }
        }
    )*};
}

operations! {
    ncclAllReduce(send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype) => Operation::AllReduce { op: reduction(op)? };
    ncclBroadcast(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype) => Operation::Broadcast { root: natural(root, "root")? };
    ncclBcast(buffer: Out, count: usize, datatype: c_int, root: c_int)
        (buffer, buffer, count, datatype) => Operation::Broadcast { root: natural(root, "root")? };
    ncclReduce(send: In, recv: Out, count: usize, datatype: c_int, op: c_int, root: c_int)
        (send, recv, count, datatype)
        => Operation::Reduce { op: reduction(op)?, root: natural(root, "root")? };
    ncclAllGather(send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype) => Operation::AllGather;
    ncclReduceScatter(send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype) => Operation::ReduceScatter { op: reduction(op)? };
    ncclAlltoAll(send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype) => Operation::AllToAll;
    ncclGather(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype) => Operation::Gather { root: natural(root, "root")? };
    ncclScatter(send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype) => Operation::Scatter { root: natural(root, "root")? };
    ncclSend(send: In, count: usize, datatype: c_int, peer: c_int)
        (send, null_mut(), count, datatype) => Operation::Send { peer: natural(peer, "peer")? };
    ncclRecv(recv: Out, count: usize, datatype: c_int, peer: c_int)
        (null(), recv, count, datatype) => Operation::Recv { peer: natural(peer, "peer")? };
    commlibBarrier() (null(), null_mut(), 0, 0) => Operation::Barrier;
}
