//! The collectives, send and receive.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use comm_lib::{Backend, Call, Communicator, DataType, Group, Operation, ReduceOp, Result};

use crate::group::with_open;
use crate::handle::{Comm, Handle, natural};
use crate::options::RawCallConfig;
use crate::status::{Status, invalid};

type In = *const c_void;
type Out = *mut c_void;

pub fn datatype_of(code: c_int) -> Result<DataType> {
    let known = usize::try_from(code).ok().and_then(|index| DataType::ALL.get(index));
    known.copied().ok_or_else(|| invalid(format!("{code} is not a data type")))
}

#[inline]
fn on_backend(comm: &Communicator, call: Call, stream: *mut c_void) -> Call {
    if comm.backend() == Backend::Host { call } else { call.on_stream(stream) }
}

#[inline]
unsafe fn submit(
    name: &str,
    operation: impl FnOnce(ReduceOp) -> Result<Operation>,
    (send, recv, count, datatype, op): (In, Out, usize, c_int, c_int),
    comm: Comm,
    stream: *mut c_void,
    config: *const RawCallConfig,
) -> Status {
    // SAFETY: the crate's conditions.
    with_open(name, |group| unsafe {
        let handle = Handle::share(comm)?;
        let comm = handle.open()?;
        let datatype = datatype_of(datatype)?;
        let (op, factor) = handle.reductions.resolve(op, datatype)?;
        let call = Call::new(operation(op)?, send, recv, count, datatype);
        let call = factor.map_or(call, |factor| call.pre_multiplied(factor));
        let call = on_backend(comm, RawCallConfig::apply(config, call)?, stream);
        let Some(group) = group else { return comm.submit(&call) };
        // Now, so that a bad argument is reported by the call that has it.
        comm.validate(&call)?;
        group.calls.push((handle, call));
        Ok(())
    })
}

/// Stands in where an operation has no reduction.
const NONE: c_int = ReduceOp::Sum as c_int;

/// Each entry is a C function without its last two parameters, its data and its operation. A second
/// name is for the same function with a config as its last parameter.
macro_rules! operations {
    ($($($name:ident)|+ ($($parameter:ident: $type:ty),*) $data:tt => $operation:expr;)*) => {$(
        operations!(@one $($name)+ ($($parameter: $type),*) $data $operation);
    )*};
    (@one $name:ident ($($parameter:ident: $type:ty),*) $data:tt $operation:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)* comm: Comm, stream: *mut c_void) -> Status {
            // SAFETY: the crate's conditions.
            unsafe { submit(stringify!($name), $operation, $data, comm, stream, null()) }
        }
    };
    (@one $plain:ident $name:ident ($($parameter:ident: $type:ty),*) $data:tt $operation:expr) => {
        operations!(@one $plain ($($parameter: $type),*) $data $operation);

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($parameter: $type,)* comm: Comm, stream: *mut c_void, config: *const RawCallConfig,
        ) -> Status {
            // SAFETY: the crate's conditions.
            unsafe { submit(stringify!($name), $operation, $data, comm, stream, config) }
        }
    };
}

operations! {
    ncclAllReduce | ncclAllReduceConfig
        (send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype, op) => |op| Ok(Operation::AllReduce { op });
    ncclBroadcast | ncclBroadcastConfig
        (send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Broadcast { root });
    ncclBcast(buffer: Out, count: usize, datatype: c_int, root: c_int)
        (buffer, buffer, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Broadcast { root });
    ncclReduce | ncclReduceConfig
        (send: In, recv: Out, count: usize, datatype: c_int, op: c_int, root: c_int)
        (send, recv, count, datatype, op)
        => |op| natural(root, "root").map(|root| Operation::Reduce { op, root });
    ncclAllGather | ncclAllGatherConfig
        (send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype, NONE) => |_| Ok(Operation::AllGather);
    ncclReduceScatter | ncclReduceScatterConfig
        (send: In, recv: Out, count: usize, datatype: c_int, op: c_int)
        (send, recv, count, datatype, op) => |op| Ok(Operation::ReduceScatter { op });
    ncclAlltoAll | ncclAlltoAllConfig
        (send: In, recv: Out, count: usize, datatype: c_int)
        (send, recv, count, datatype, NONE) => |_| Ok(Operation::AllToAll);
    ncclGather | ncclGatherConfig
        (send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
        (send, recv, count, datatype, NONE)
        => |_| natural(root, "root").map(|root| Operation::Gather { root });
    ncclScatter | ncclScatterConfig
        (send: In, recv: Out, count: usize, datatype: c_int, root: c_int)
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

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibAlltoAllv(
    send: *const In,
    send_counts: *const usize,
    recv: *const Out,
    recv_counts: *const usize,
    datatype: c_int,
    comm: Comm,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the crate's conditions, by which each list has an entry for each rank.
    with_open("commlibAlltoAllv", |open| unsafe {
        let (handle, datatype) = (Handle::share(comm)?, datatype_of(datatype)?);
        if send.is_null() || send_counts.is_null() || recv.is_null() || recv_counts.is_null() {
            return Err(invalid("a list of buffers or counts is null"));
        }
        let comm = handle.open()?;
        let calls = (0..comm.size()).flat_map(|peer| {
            [
                Call::new(
                    Operation::Send { peer },
                    *send.add(peer),
                    null_mut(),
                    *send_counts.add(peer),
                    datatype,
                ),
                Call::new(
                    Operation::Recv { peer },
                    null(),
                    *recv.add(peer),
                    *recv_counts.add(peer),
                    datatype,
                ),
            ]
        });
        let mut calls = calls.map(|call| on_backend(comm, call, stream));
        let Some(open) = open else {
            let mut group = Group::new();
            return calls.try_for_each(|call| group.push(comm, call)).and_then(|()| group.run());
        };
        calls.try_for_each(|call| {
            comm.validate(&call).map(|()| open.calls.push((handle.clone(), call)))
        })
    })
}
