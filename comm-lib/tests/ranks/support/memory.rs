//! One rank's memory, on the host or on its GPU, and a way to run raw calls on it.

use std::ffi::c_void;
use std::sync::Arc;

use comm_lib::cudarc::driver::result::{free_sync, malloc_sync};
use comm_lib::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use comm_lib::cudarc::driver::{
    CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr, DeviceRepr,
};
use comm_lib::{Backend, Call, Collectives, Communicator, Group, Result};

pub fn new_stream() -> Arc<CudaStream> {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: the tests synchronise a stream before another uses or frees its buffers.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

pub fn capture(stream: &Arc<CudaStream>, body: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    body();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap()
}

pub fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> CudaSlice<T> {
    let buffer = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    buffer
}

pub fn download<T: DeviceRepr>(stream: &Arc<CudaStream>, buffer: &CudaSlice<T>) -> Vec<T> {
    stream.synchronize().unwrap();
    let values = stream.clone_dtoh(buffer).unwrap();
    stream.synchronize().unwrap();
    values
}

enum Storage {
    Host(Vec<u128>),
    Gpu(Arc<CudaStream>, CudaSlice<u8>),
}

/// It is allocated once, since allocating on a GPU can wait for a peer's kernel.
pub struct Memory<'a> {
    pub comm: &'a Communicator,
    storage: Storage,
    is_shareable: bool,
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        let storage = std::mem::replace(&mut self.storage, Storage::Host(Vec::new()));
        if let (Storage::Gpu(_, buffer), true) = (storage, self.is_shareable) {
            // SAFETY: `shareable` allocated it. The slice would return it to a pool.
            unsafe { free_sync(buffer.leak()) }.unwrap();
        }
    }
}

impl<'a> Memory<'a> {
    pub fn new(comm: &'a Communicator, bytes: usize) -> Self {
        if comm.backend() == Backend::Host {
            return Self {
                comm,
                storage: Storage::Host(vec![0; bytes.div_ceil(16)]),
                is_shareable: false,
            };
        }
        let stream = new_stream();
        let buffer = stream.alloc_zeros(bytes).unwrap();
        stream.synchronize().unwrap();
        Self { comm, storage: Storage::Gpu(stream, buffer), is_shareable: false }
    }

    /// On a GPU, from `cuMemAlloc`. Unlike a memory pool's, that can be shared with the peers.
    pub fn shareable(comm: &'a Communicator, bytes: usize) -> Self {
        let stream = new_stream();
        // SAFETY: the slice takes over the new allocation, and the tests write before they read.
        let buffer = unsafe { stream.upgrade_device_ptr(malloc_sync(bytes).unwrap(), bytes) };
        Self { comm, storage: Storage::Gpu(stream, buffer), is_shareable: true }
    }

    pub fn at(&mut self, offset: usize) -> *mut c_void {
        match &mut self.storage {
            Storage::Host(buffer) => buffer.as_mut_ptr().wrapping_byte_add(offset).cast(),
            Storage::Gpu(stream, buffer) => (buffer.device_ptr(stream).0 as usize + offset) as _,
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let range = offset..offset + bytes.len();
        match &mut self.storage {
            Storage::Host(buffer) => bytemuck::cast_slice_mut(buffer)[range].copy_from_slice(bytes),
            Storage::Gpu(stream, buffer) => {
                stream.memcpy_htod(bytes, &mut buffer.slice_mut(range)).unwrap();
                stream.synchronize().unwrap();
            }
        }
    }

    pub fn read(&self, range: std::ops::Range<usize>) -> Vec<u8> {
        match &self.storage {
            Storage::Host(buffer) => bytemuck::cast_slice(buffer)[range].to_vec(),
            Storage::Gpu(stream, buffer) => {
                let bytes = stream.clone_dtoh(&buffer.slice(range)).unwrap();
                stream.synchronize().unwrap();
                bytes
            }
        }
    }

    /// Runs a group on the host, or queues it on the GPU. Its buffers must lie in this memory.
    pub fn queue(&self, calls: &[Call]) -> Result<()> {
        let mut group = Group::new();
        for call in calls {
            let call = match &self.storage {
                Storage::Host(_) => *call,
                Storage::Gpu(stream, _) => call.on_stream(stream.cu_stream().cast()),
            };
            // SAFETY: the tests' calls lie in this memory, which they read only after `finish`.
            unsafe { group.push(self.comm, call) }?;
        }
        group.run()
    }

    pub fn finish(&self) -> Result<()> {
        match &self.storage {
            Storage::Host(_) => Ok(()),
            Storage::Gpu(stream, _) => self.comm.on(stream).synchronize(),
        }
    }

    pub fn run(&self, calls: &[Call]) -> Result<()> {
        self.queue(calls).and_then(|()| self.finish())
    }

    pub fn capture(&self, calls: &[Call]) -> CudaGraph {
        let Storage::Gpu(stream, _) = &self.storage else { panic!("the host has no graphs") };
        capture(stream, || self.queue(calls).unwrap())
    }

    /// Runs `body` and waits for its work. On a GPU, host barriers surround that: the test's copies
    /// can wait for the whole GPU, so they must not overlap a peer's spinning kernel.
    pub fn between_barriers(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let barrier = || match self.storage {
            Storage::Host(_) => Ok(()),
            Storage::Gpu(..) => self.comm.barrier(),
        };
        barrier()?;
        body()?;
        self.finish()?;
        barrier()
    }
}
