//! One rank's stream and memory: allocation, inputs and the check of the outputs.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaSlice, CudaStream, PushKernelArg, result};

use crate::gpu::{GRID, Gpu};
use crate::library::Library;
use crate::operation::Expected;
use crate::setup::{BufferKind, Datatype, Setup};

/// Dropping this frees neither buffer. Freeing can wait for another rank's spinning kernel, and a
/// rank that has failed must get to report it.
pub struct Buffers<'a> {
    gpu: &'a Gpu,
    library: &'a Library,
    setup: Setup,
    stream: Arc<CudaStream>,
    bytes: usize,
    send: u64,
    recv: u64,
    wrong: CudaSlice<u64>,
}

impl<'a> Buffers<'a> {
    pub fn new(gpu: &'a Gpu, library: &'a Library, setup: Setup, bytes: usize) -> Result<Self> {
        let stream = gpu.context.new_stream()?;
        let allocate = || match setup.buffers {
            // Not cudarc's stream-ordered allocator, whose memory other processes cannot map.
            // SAFETY: `new_stream` made the context current, and `prepare` initialises the memory.
            BufferKind::Plain => Ok(unsafe { result::malloc_sync(bytes) }?),
            BufferKind::Windows => library.mem_alloc(bytes),
        };
        let (send, recv, wrong) = (allocate()?, allocate()?, stream.alloc_zeros(1)?);
        Ok(Self { gpu, library, setup, stream, bytes, send, recv, wrong })
    }

    pub fn free(self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: each address goes back to its allocator once, after the stream's work has ended.
        [self.send, self.recv].into_iter().try_for_each(|address| unsafe {
            match self.setup.buffers {
                BufferKind::Plain => Ok(result::free_sync(address)?),
                BufferKind::Windows => self.library.mem_free(address),
            }
        })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub fn datatype(&self) -> Datatype {
        self.setup.datatype
    }

    /// The send and receive buffers' addresses. Panics unless each holds `bytes`.
    pub fn addresses(&self, bytes: usize) -> [u64; 2] {
        assert!(bytes <= self.bytes);
        [self.send, self.recv]
    }

    /// Writes new inputs and poisons the output.
    pub fn prepare(&mut self, bytes: usize, seed: usize, rank: usize) -> Result<()> {
        let ([send, recv], size) = (self.addresses(bytes), self.datatype().size());
        let count = bytes / size;
        let mut launch = self.stream.launch_builder(&self.gpu.prepare);
        launch.arg(&send).arg(&recv).arg(&size).arg(&count).arg(&seed).arg(&rank);
        // SAFETY: the arguments match the kernel's parameters, and both buffers hold `bytes`.
        unsafe { launch.launch(GRID) }?;
        Ok(self.stream.synchronize()?)
    }

    pub fn check(&mut self, expected: Expected, seed: usize) -> Result<()> {
        let Expected { pieces, count, first_rank, summed, offset } = expected;
        let (total, size) = (pieces * count, self.datatype().size());
        let [_, recv] = self.addresses(total * size);
        let mut launch = self.stream.launch_builder(&self.gpu.count_wrong);
        launch.arg(&recv).arg(&size).arg(&pieces).arg(&count).arg(&first_rank).arg(&summed);
        launch.arg(&offset).arg(&seed).arg(&mut self.wrong);
        // SAFETY: the arguments match the kernel's parameters, and `recv` holds `total` elements.
        unsafe { launch.launch(GRID) }?;
        let wrong = self.stream.clone_dtoh(&self.wrong)?;
        self.stream.synchronize()?;
        ensure!(wrong[0] == 0, "{} of {total} elements are wrong", wrong[0]);
        Ok(())
    }
}
