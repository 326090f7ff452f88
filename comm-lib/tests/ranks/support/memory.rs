//! One rank's memory, on the host or on its GPU, and a way to run raw calls on it.

use std::ffi::c_void;
use std::sync::Arc;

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

enum Place {
    Host(Vec<u128>),
    Gpu(Arc<CudaStream>, CudaSlice<u8>),
}

/// It is allocated once, since allocating on a GPU can wait for a peer's kernel.
pub struct Memory<'a> {
    pub comm: &'a Communicator,
    place: Place,
}

impl<'a> Memory<'a> {
    pub fn new(comm: &'a Communicator, bytes: usize) -> Self {
        if comm.backend() == Backend::Host {
            return Self { comm, place: Place::Host(vec![0; bytes.div_ceil(16)]) };
        }
        let stream = new_stream();
        let slab = stream.alloc_zeros(bytes).unwrap();
        stream.synchronize().unwrap();
        Self { comm, place: Place::Gpu(stream, slab) }
    }

    pub fn at(&mut self, offset: usize) -> *mut c_void {
        match &mut self.place {
            Place::Host(slab) => slab.as_mut_ptr().wrapping_byte_add(offset).cast(),
            Place::Gpu(stream, slab) => (slab.device_ptr(stream).0 as usize + offset) as _,
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let range = offset..offset + bytes.len();
        match &mut self.place {
            Place::Host(slab) => bytemuck::cast_slice_mut(slab)[range].copy_from_slice(bytes),
            Place::Gpu(stream, slab) => {
                stream.memcpy_htod(bytes, &mut slab.slice_mut(range)).unwrap();
                stream.synchronize().unwrap();
            }
        }
    }

    pub fn read(&self, range: std::ops::Range<usize>) -> Vec<u8> {
        match &self.place {
            Place::Host(slab) => bytemuck::cast_slice(slab)[range].to_vec(),
            Place::Gpu(stream, slab) => {
                let bytes = stream.clone_dtoh(&slab.slice(range)).unwrap();
                stream.synchronize().unwrap();
                bytes
            }
        }
    }

    /// Runs a group, or queues it. The calls' buffers must lie in this memory.
    pub fn queue(&self, calls: &[Call]) -> Result<()> {
        let mut group = Group::new();
        for call in calls {
            let call = match &self.place {
                Place::Host(_) => *call,
                Place::Gpu(stream, _) => call.on_stream(stream.cu_stream().cast()),
            };
            // SAFETY: the tests' calls lie in this memory, which they read only after `finish`.
            unsafe { group.push(self.comm, call) }?;
        }
        group.run()
    }

    pub fn finish(&self) -> Result<()> {
        match &self.place {
            Place::Host(_) => Ok(()),
            Place::Gpu(stream, _) => self.comm.on(stream).synchronize(),
        }
    }

    pub fn run(&self, calls: &[Call]) -> Result<()> {
        self.queue(calls).and_then(|()| self.finish())
    }

    pub fn capture(&self, calls: &[Call]) -> CudaGraph {
        let Place::Gpu(stream, _) = &self.place else { panic!("the host has no graphs") };
        capture(stream, || self.queue(calls).unwrap())
    }

    /// Keeps what can wait for a whole GPU, such as copies, away from peers' waiting kernels.
    pub fn together(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let meet = || match self.place {
            Place::Host(_) => Ok(()),
            Place::Gpu(..) => self.comm.barrier(),
        };
        meet()?;
        body()?;
        self.finish()?;
        meet()
    }
}
