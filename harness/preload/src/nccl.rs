//! Hooks for the functions of NCCL, RCCL and comm-lib.

use std::ffi::{CStr, c_char, c_int};

use crate::calls::{self, IN_PROGRESS, in_library};
use crate::creation::{self, Ending, id_of};
use crate::hook::{OK, hooks};
use crate::layout::Operation::{self, *};
use crate::layout::{self, REDUCTIONS, Signature};
use crate::loader::{self, Address, NCCL};
use crate::usage::record_use;
use crate::{devices, faults};

/// More ranks in one process is a caller's mistake, which is left to the library to report.
const MAX_RANKS: c_int = 4096;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u8; 128]);

/// `dlsym` for one of these functions, in a library that the program has opened or in all of them.
pub unsafe extern "C" fn look_up(handle: Address, name: *const c_char) -> Address {
    // SAFETY: the caller of `dlsym` passes a live handle and a NUL-terminated name.
    let (real, name) = unsafe { (|name| loader::real_dlsym()(handle, name), CStr::from_ptr(name)) };
    let (own, next) = (find_hook(name.to_bytes()).unwrap_or_default(), loader::next(name, NCCL));
    // The lookup that decides comes last, for the sake of `dlerror`.
    match real(name.as_ptr()) {
        // A program may ask whether its release has a function.
        found if found == own && next.is_null() => real(c"no such NCCL function".as_ptr()),
        found if found.is_null() || found == own => found,
        found if found == next => own,
        found => {
            if name.to_string_lossy().contains("CommInit") {
                record_use(found);
            }
            found
        }
    }
}

/// An operation with its count, type, reduction, and root or peer.
fn on(
    operation: Operation,
    count: usize,
    datatype: c_int,
    reduction: c_int,
    rank: c_int,
) -> Signature {
    let reduction = (reduction as u32).min(REDUCTIONS.len() as u32 - 1) as u8;
    let count = (count as u64).min(layout::VALUE_MASK);
    Signature { operation, count, datatype: datatype as u8, reduction, rank: rank as u32 }
}

fn call(signature: Signature, comm: Address, stream: usize, next: impl FnOnce() -> c_int) -> c_int {
    let Some(communicator) = creation::find_ready(comm) else { return next() };
    if let Some(error) = faults::inject(communicator, signature, stream) {
        return error;
    }
    let call = calls::begin(communicator, signature, stream);
    let status = in_library(next);
    calls::end(call, status);
    status
}

unsafe fn init(
    comm: Address,
    id: &Id,
    rank: c_int,
    size: c_int,
    next: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: `comm` is the output that the program passes to the library.
    unsafe { creation::init(comm, id_of(&id.0), rank..rank.saturating_add(1), size, None, next) }
}

/// A pointer that only the library follows.
type Data = Address;

hooks! {
    library NCCL, missing 3;

    fn ncclCommInitRank(comm: Address, size: c_int, id: Id, rank: c_int) |next| {
        record_use(next as Address);
        init(comm, &id, rank, size, || next(comm, size, id, rank))
    };
    fn ncclCommInitRankConfig(comm: Address, size: c_int, id: Id, rank: c_int, config: Data) |next| {
        record_use(next as Address);
        init(comm, &id, rank, size, || next(comm, size, id, rank, config))
    };
    fn ncclCommInitRankScalable(
        comm: Address, size: c_int, rank: c_int, id_count: c_int, ids: Option<&Id>, config: Data
    ) |next| {
        record_use(next as Address);
        let next = || next(comm, size, rank, id_count, ids, config);
        ids.filter(|_| id_count > 0).map_or_else(next, |id| init(comm, id, rank, size, next))
    };
    fn commlibCommInitRankHost(comm: Address, size: c_int, id: Id, rank: c_int, timeout: f64) |next| {
        record_use(next as Address);
        init(comm, &id, rank, size, || next(comm, size, id, rank, timeout))
    };
    fn commlibCommInitFromLauncher(comm: Address) |next| {
        record_use(next as Address);
        creation::init_from_launcher(comm, || next(comm))
    };
    fn ncclCommInitAll(comms: Address, size: c_int, list: *const c_int) |next| {
        record_use(next as Address);
        if size > MAX_RANKS {
            return next(comms, size, list);
        }
        let named = |rank| if list.is_null() { rank } else { list.add(rank as usize).read() };
        let real = devices::total().map(|_| Vec::from_iter((0..size).map(named).map(devices::real)));
        let list = real.as_ref().map_or(list, Vec::as_ptr);
        let id = layout::mix(layout::pid_namespace(), std::process::id().into());
        creation::init(comms, id, 0..size, size, None, || next(comms, size, list))
    };
    fn ncclCommSplit(comm: Address, color: c_int, key: c_int, new: Address, config: Data)
        |next| creation::split(comm, color, new, || next(comm, color, key, new, config));
    fn ncclCommShrink(
        comm: Address, ranks: *const c_int, count: c_int, new: Address, config: Data, flags: c_int
    ) |next| {
        let next = || next(comm, ranks, count, new, config, flags);
        match usize::try_from(count).ok().filter(|_| !ranks.is_null()) {
            // NCCL sorts the list in place.
            Some(count) => creation::shrink(comm, std::slice::from_raw_parts(ranks, count).iter().copied().collect(), new, next),
            None => next(),
        }
    };
    fn ncclCommGrow(comm: Address, size: c_int, id: Data, rank: c_int, new: Address, config: Data)
        |next| creation::grow(comm, size, rank, new, || next(comm, size, id, rank, new, config));

    fn ncclCommFinalize(comm: Address) |next| creation::end(comm, Ending::Finalize, || next(comm));
    fn ncclCommDestroy(comm: Address) |next| creation::end(comm, Ending::Destroy, || next(comm));
    fn ncclCommAbort(comm: Address) |next| creation::end(comm, Ending::Abort, || next(comm));
    fn ncclCommGetAsyncError(comm: Address, result: *mut c_int) |next| {
        let status = next(comm, result);
        match (status == OK).then(|| result.read()) {
            Some(OK) => drop(creation::find_ready(comm)),
            Some(IN_PROGRESS) | None => {}
            Some(error) => creation::find(comm).iter().for_each(|found| found.note_error(error)),
        }
        status
    };

    fn ncclGroupStart() |next| calls::start_group(|| next());
    fn ncclGroupSimulateEnd(result: Data) |next| calls::end_group(true, || next(result));
    fn ncclGroupEnd() |next| {
        let status = calls::end_group(false, || next());
        if status == OK {
            creation::bind_grouped();
        }
        status
    };

    fn ncclSend(from: Data, count: usize, kind: c_int, peer: c_int, comm: Address, stream: usize)
        |next| call(on(Send, count, kind, 0, peer), comm, stream, || next(from, count, kind, peer, comm, stream));
    fn ncclRecv(to: Data, count: usize, kind: c_int, peer: c_int, comm: Address, stream: usize)
        |next| call(on(Recv, count, kind, 0, peer), comm, stream, || next(to, count, kind, peer, comm, stream));
    fn ncclBcast(data: Data, count: usize, kind: c_int, root: c_int, comm: Address, stream: usize)
        |next| call(on(Broadcast, count, kind, 0, root), comm, stream, || next(data, count, kind, root, comm, stream));
    fn commlibBarrier(comm: Address, stream: usize)
        |next| call(Signature::of(Barrier), comm, stream, || next(comm, stream));
    // RCCL's.
    fn ncclAllToAll(from: Data, to: Data, count: usize, kind: c_int, comm: Address, stream: usize)
        |next| call(on(AllToAll, count, kind, 0, 0), comm, stream, || next(from, to, count, kind, comm, stream));
    fn ncclAllToAllv(
        from: Data, sent: Data, from_offsets: Data, to: Data, received: Data, to_offsets: Data,
        kind: c_int, comm: Address, stream: usize
    ) |next| call(Signature::of(AllToAllV), comm, stream, || {
        next(from, sent, from_offsets, to, received, to_offsets, kind, comm, stream)
    });
}

/// The hooks of the collectives that have a twin with a config.
macro_rules! collectives {
    ($($name:ident $twin:ident ($($argument:ident),*) => $operation:ident($reduction:tt, $root:tt);)*) => {
        hooks! {
            library NCCL, missing 3;
            $(
                fn $name(from: Data, to: Data, count: usize, kind: c_int, $($argument: c_int,)* comm: Address, stream: usize) |next| {
                    let signature = on($operation, count, kind, $reduction, $root);
                    call(signature, comm, stream, || next(from, to, count, kind, $($argument,)* comm, stream))
                };
                fn $twin(from: Data, to: Data, count: usize, kind: c_int, $($argument: c_int,)* comm: Address, stream: usize, config: Data) |next| {
                    let signature = on($operation, count, kind, $reduction, $root);
                    call(signature, comm, stream, || next(from, to, count, kind, $($argument,)* comm, stream, config))
                };
            )*
        }
    };
}

mod collectives {
    use super::*;

    collectives! {
        ncclAllReduce ncclAllReduceConfig (op) => AllReduce(op, 0);
        ncclReduce ncclReduceConfig (op, root) => Reduce(op, root);
        ncclReduceScatter ncclReduceScatterConfig (op) => ReduceScatter(op, 0);
        ncclBroadcast ncclBroadcastConfig (root) => Broadcast(0, root);
        ncclAllGather ncclAllGatherConfig () => AllGather(0, 0);
        ncclAlltoAll ncclAlltoAllConfig () => AllToAll(0, 0);
        ncclGather ncclGatherConfig (root) => Gather(0, root);
        ncclScatter ncclScatterConfig (root) => Scatter(0, root);
    }
}

pub fn find_hook(name: &[u8]) -> Option<Address> {
    find(name).or_else(|| collectives::find(name))
}
