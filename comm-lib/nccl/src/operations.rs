//! The collectives, send and receive.

use std::ffi::c_int;

use comm_lib::Operation::{self, *};
use comm_lib::{Group, ReduceOp, Result};

use crate::comm::CommHandle;
use crate::config::CollConfigPtr;
use crate::ffi::{Buffer, Count, Len, List, Stream, UserCall, export};
use crate::ffi::{non_negative, parse_datatype};
use crate::group::with_group;
use crate::reductions::resolve_reduction;
use crate::result::invalid_argument;

/// Submits one operation, or queues it in this thread's open group.
#[inline]
fn enqueue(
    (send, recv, op): (Buffer, Buffer, c_int),
    operation: impl FnOnce(ReduceOp) -> Result<Operation>,
    count: Count,
    datatype: c_int,
    comm: CommHandle,
    stream: Stream,
    config: CollConfigPtr,
) -> Result<()> {
    with_group(|group| {
        let comm = comm.get()?;
        let (inner, datatype) = (comm.for_operation()?, parse_datatype(datatype)?);
        let (op, pre_mul_sum) = resolve_reduction(&comm, op, datatype)?;
        let call = UserCall::new(operation(op)?, (send, recv), count, datatype);
        let call = pre_mul_sum.map_or(call, |sum| call.pre_multiplied(sum));
        let call = config.map_or(Ok(call), |config| config.read().apply(call))?;
        let call = call.on_stream(inner, stream);
        let Some(group) = group else { return call.submit(inner) };
        // Validate now, so that the call with the bad argument is the one that reports it.
        inner.validate(call.as_call())?;
        group.calls.push((comm, call));
        Ok(())
    })
}

/// The placeholder `op` of an operation that does not reduce.
const NO_OP: c_int = ReduceOp::Sum as c_int;

/// `name(buffers; ints) => (send, recv, op), operation` exports the C function
/// `name(buffers, count, datatype, ints, comm, stream)`, and gives the right side to [`enqueue`].
/// A second name is the variant that also takes an `ncclCollConfig_t`.
macro_rules! operations {
    ($($name:ident $(| $variant:ident)? ($($args:tt)*) => $data:tt, $operation:expr;)*) => {$(
        operations!(@one $name $($variant)? ($($args)*) $data $operation, None);
    )*};
    (@one $name:ident $variant:ident $args:tt $data:tt $operation:expr, None) => {
        operations!(@one $name $args $data $operation, None);
        operations!(@one $variant $args $data $operation, config, config);
    };
    (@one $name:ident ($($buffer:ident),*; $($int:ident),*) $data:tt $operation:expr,
        $config:expr $(, $config_arg:ident)?) => {
        export!(fn $name(
            $($buffer: Buffer,)* count: Count, datatype: c_int, $($int: c_int,)*
            comm: CommHandle, stream: Stream, $($config_arg: CollConfigPtr)?
        ) -> Result<()> {
            enqueue($data, $operation, count, datatype, comm, stream, $config)
        });
    };
}

operations! {
    ncclAllReduce | ncclAllReduceConfig(send, recv; op)
        => (send, recv, op), |op| Ok(AllReduce { op });
    ncclBroadcast | ncclBroadcastConfig(send, recv; root)
        => (send, recv, NO_OP), |_| Ok(Broadcast { root: non_negative(root, "root")? });
    ncclBcast(buffer; root)
        => (buffer, buffer, NO_OP), |_| Ok(Broadcast { root: non_negative(root, "root")? });
    ncclReduce | ncclReduceConfig(send, recv; op, root)
        => (send, recv, op), |op| Ok(Reduce { op, root: non_negative(root, "root")? });
    ncclAllGather | ncclAllGatherConfig(send, recv;) => (send, recv, NO_OP), |_| Ok(AllGather);
    ncclReduceScatter | ncclReduceScatterConfig(send, recv; op)
        => (send, recv, op), |op| Ok(ReduceScatter { op });
    ncclAlltoAll | ncclAlltoAllConfig(send, recv;) => (send, recv, NO_OP), |_| Ok(AllToAll);
    ncclGather | ncclGatherConfig(send, recv; root)
        => (send, recv, NO_OP), |_| Ok(Gather { root: non_negative(root, "root")? });
    ncclScatter | ncclScatterConfig(send, recv; root)
        => (send, recv, NO_OP), |_| Ok(Scatter { root: non_negative(root, "root")? });
    ncclSend(send; peer)
        => (send, Buffer::NULL, NO_OP), |_| Ok(Send { peer: non_negative(peer, "peer")? });
    ncclRecv(recv; peer)
        => (Buffer::NULL, recv, NO_OP), |_| Ok(Recv { peer: non_negative(peer, "peer")? });
}

export!(
    #[no_alias]
    fn commlibBarrier(comm: CommHandle, stream: Stream) -> Result<()> {
        let no_data = (Buffer::NULL, Buffer::NULL, NO_OP);
        enqueue(no_data, |_| Ok(Barrier), Count::default(), 0, comm, stream, None)
    }

    #[no_alias]
    fn commlibAlltoAllv(
        send: Option<List<Buffer>>,
        send_counts: Option<List<Count>>,
        recv: Option<List<Buffer>>,
        recv_counts: Option<List<Count>>,
        datatype: c_int,
        comm: CommHandle,
        stream: Stream,
    ) -> Result<()> {
        with_group(|open_group| {
            let (comm, datatype) = (comm.get()?, parse_datatype(datatype)?);
            let (Some(sends), Some(recvs)) = (send.zip(send_counts), recv.zip(recv_counts)) else {
                return Err(invalid_argument("a list of buffers or counts is null"));
            };
            let inner = comm.for_operation()?;
            let len = Len::one_per_rank(inner);
            let [sends, recvs] =
                [sends, recvs].map(|(buffers, counts)| buffers.read(len).zip(counts.read(len)));
            let mut calls = sends.zip(recvs).enumerate().flat_map(|(peer, (send, recv))| {
                let send = UserCall::new(Send { peer }, (send.0, Buffer::NULL), send.1, datatype);
                let recv = UserCall::new(Recv { peer }, (Buffer::NULL, recv.0), recv.1, datatype);
                [send.on_stream(inner, stream), recv.on_stream(inner, stream)]
            });
            let Some(open_group) = open_group else {
                let mut group = Group::new();
                calls.try_for_each(|call| call.add_to(&mut group, inner))?;
                return group.run();
            };
            calls.try_for_each(|call| {
                inner.validate(call.as_call()).map(|()| open_group.calls.push((comm.clone(), call)))
            })
        })
    }
);
