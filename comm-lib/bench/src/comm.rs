//! One rank's communicator, and the benchmark's calls on it.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::Result;

use crate::buffers::Buffers;
use crate::library::{Collective, Handle, Library, UniqueId, WithOpOrRoot};
use crate::operation::{Operation, ROOT};
use crate::setup::Datatype;

const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;
const SUM: c_int = 0;
const WIN_COLL_SYMMETRIC: c_int = 1;

pub struct Comm<'a> {
    library: &'a Library,
    handle: Handle,
    ranks: usize,
    next: c_int,
    previous: c_int,
    windows: Vec<Handle>,
}

// SAFETY: any thread may use a communicator and its windows, if only one does at a time.
unsafe impl Send for Comm<'_> {}

impl<'a> Comm<'a> {
    pub fn new(library: &'a Library, id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is writable, and the other arguments are passed by value.
        let status = unsafe { (library.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        library.checked("ncclCommInitRank", status)?;
        Ok(Self::with_handle(library, handle, rank, ranks))
    }

    /// Makes every rank in one group, and calls `prepare` before each.
    pub fn all(
        library: &'a Library,
        id: UniqueId,
        ranks: usize,
        prepare: impl Fn(usize),
    ) -> Result<Vec<Self>> {
        let mut handles = vec![null_mut(); ranks];
        // SAFETY: the call has no arguments.
        library.checked("ncclGroupStart", unsafe { (library.group_start)() })?;
        let started = handles.iter_mut().enumerate().try_for_each(|(rank, handle)| {
            prepare(rank);
            // SAFETY: `handle` stays writable until the group has ended.
            let status = unsafe { (library.init_rank)(handle, ranks as c_int, id, rank as c_int) };
            library.checked("ncclCommInitRank", status)
        });
        // SAFETY: the call has no arguments, and `handles` is still alive.
        started.and(library.checked("ncclGroupEnd", unsafe { (library.group_end)() }))?;
        let comm = |(rank, handle)| Self::with_handle(library, handle, rank, ranks);
        Ok(handles.into_iter().enumerate().map(comm).collect())
    }

    fn with_handle(library: &'a Library, handle: Handle, rank: usize, ranks: usize) -> Self {
        let [next, previous] = [1, ranks - 1].map(|distance| ((rank + distance) % ranks) as c_int);
        Self { library, handle, ranks, next, previous, windows: Vec::new() }
    }

    /// Makes windows of the first `bytes` of both buffers, until `destroy`. All ranks must call it.
    pub fn register(&mut self, buffers: &Buffers, bytes: usize) -> Result<()> {
        let register = self.library.windows()?.register;
        for address in buffers.addresses(bytes) {
            let mut window = null_mut();
            // SAFETY: the handle is live, the buffer holds `bytes`, and `window` is writable.
            let status =
                unsafe { register(self.handle, address, bytes, &mut window, WIN_COLL_SYMMETRIC) };
            self.library.checked("ncclCommWindowRegister", status)?;
            self.windows.push(window);
        }
        Ok(())
    }

    /// Queues one call on the buffers' stream. `bytes` is the size of a rank's larger buffer.
    pub fn call(&self, operation: Operation, bytes: usize, buffers: &Buffers) -> Result<()> {
        let Self { library, handle, ranks, next, previous, .. } = *self;
        let count = operation.count(bytes / buffers.datatype().size(), ranks);
        let [send, recv] = buffers.addresses(bytes);
        let datatype = match buffers.datatype() {
            Datatype::Float32 => FLOAT32,
            Datatype::Bfloat16 => BFLOAT16,
        };
        let (stream, root) = (buffers.stream().cu_stream().cast(), ROOT as c_int);
        // SAFETY: `handle` is live. For this `count`, no operation touches over `bytes` of a
        // buffer, and both hold that many. They are freed only after the work on `stream`.
        let status = unsafe {
            let plain = |call: Collective| call(send, recv, count, datatype, handle, stream);
            let with =
                |call: WithOpOrRoot, one| call(send, recv, count, datatype, one, handle, stream);
            match operation {
                Operation::AllReduce => with(library.all_reduce, SUM),
                Operation::Broadcast => with(library.broadcast, root),
                Operation::Reduce => {
                    (library.reduce)(send, recv, count, datatype, SUM, root, handle, stream)
                }
                Operation::AllGather => plain(library.all_gather),
                Operation::ReduceScatter => with(library.reduce_scatter, SUM),
                Operation::AllToAll => plain(library.all_to_all),
                Operation::Gather => with(library.gather, root),
                Operation::Scatter => with(library.scatter, root),
                Operation::SendRecv => {
                    let statuses = [
                        (library.group_start)(),
                        (library.send)(send, count, datatype, next, handle, stream),
                        (library.recv)(recv, count, datatype, previous, handle, stream),
                        (library.group_end)(),
                    ];
                    statuses.into_iter().find(|status| *status != 0).unwrap_or(0)
                }
            }
        };
        library.checked("the call", status)
    }

    /// An all-reduce on comm-lib's host back end, which ends before it returns.
    pub fn sum_on_host(&self, send: &[f32], recv: &mut [f32]) -> Result<()> {
        assert_eq!(send.len(), recv.len());
        let (from, to, stream) = (send.as_ptr() as u64, recv.as_mut_ptr() as u64, null_mut());
        // SAFETY: the handle is live, and both slices hold the count until the call returns.
        let status = unsafe {
            (self.library.all_reduce)(from, to, send.len(), FLOAT32, SUM, self.handle, stream)
        };
        self.library.checked("ncclAllReduce", status)
    }

    pub fn destroy(self) -> Result<()> {
        for window in self.windows {
            // SAFETY: the window belongs to this live handle, and this is its last use.
            let status = unsafe { (self.library.windows()?.deregister)(self.handle, window) };
            self.library.checked("ncclCommWindowDeregister", status)?;
        }
        // SAFETY: the handle is live, and this is its last use.
        self.library.checked("ncclCommDestroy", unsafe { (self.library.destroy)(self.handle) })
    }
}
