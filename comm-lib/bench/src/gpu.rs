//! The benchmark's own use of the GPU: buffers, result checks, timers and copy bandwidth.

use std::os::unix::process::CommandExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig,
    PushKernelArg,
};

use crate::operation::Expected;
use crate::point::median;

const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (512, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

pub struct Gpu {
    pub context: Arc<CudaContext>,
    prepare: CudaFunction,
    count_wrong: CudaFunction,
}

/// Kills the child when the thread that starts it ends, so that no kernel is left spinning.
pub fn kill_with_parent(child: &mut std::process::Command) {
    // SAFETY: the closure only calls `prctl` and reads errno, which is safe between fork and exec.
    unsafe {
        child.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        });
    }
}

pub fn context() -> Result<Arc<CudaContext>> {
    // SAFETY: this loads libcuda, whose initialisers have no preconditions.
    ensure!(unsafe { cudarc::driver::sys::is_culib_present() }, "there is no CUDA driver");
    CudaContext::new(0).context("opening GPU 0")
}

impl Gpu {
    pub fn open() -> Result<Self> {
        let context = context()?;
        // SAFETY: this loads libnvrtc, whose initialisers have no preconditions.
        ensure!(unsafe { cudarc::nvrtc::sys::is_culib_present() }, "libnvrtc was not found");
        // SAFETY: only `Buffers` allocates memory, and it uses and frees it on a single stream.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(cudarc::nvrtc::compile_ptx(include_str!("data.cu"))?)?;
        Ok(Self {
            prepare: module.load_function("prepare")?,
            count_wrong: module.load_function("count_wrong")?,
            context,
        })
    }

    /// Reads plus writes of a 1 GiB copy, in GB/s.
    pub fn copy_bandwidth(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        let mut buffers = Buffers::new(self, BYTES / 4)?;
        buffers.prepare(BYTES / 4, 0, 0)?;
        let Buffers { stream, send, recv, .. } = &mut buffers;
        let timer = Timer::new(stream)?;
        let mut copy = || timer.microseconds(|| Ok(stream.memcpy_dtod(&*send, &mut *recv)?));
        let samples = (0..9).map(|_| copy()).collect::<Result<Vec<_>>>()?;
        Ok(2.0 * BYTES as f64 / median(&samples) / 1e3)
    }
}

/// One rank's stream and memory.
pub struct Buffers<'a> {
    gpu: &'a Gpu,
    stream: Arc<CudaStream>,
    addresses: (u64, u64),
    send: CudaSlice<f32>,
    recv: CudaSlice<f32>,
    wrong: CudaSlice<u64>,
}

impl<'a> Buffers<'a> {
    pub fn new(gpu: &'a Gpu, count: usize) -> Result<Self> {
        let stream = gpu.context.new_stream()?;
        let (send, recv) = (stream.alloc_zeros::<f32>(count)?, stream.alloc_zeros::<f32>(count)?);
        let addresses = (send.device_ptr(&stream).0, recv.device_ptr(&stream).0);
        Ok(Self { gpu, addresses, send, recv, wrong: stream.alloc_zeros(1)?, stream })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The send and receive buffers' addresses. Panics unless each holds `count` floats.
    pub fn addresses(&self, count: usize) -> (u64, u64) {
        assert!(count <= self.send.len());
        self.addresses
    }

    /// Writes new inputs and poisons the output.
    pub fn prepare(&mut self, count: usize, seed: usize, rank: usize) -> Result<()> {
        assert!(count <= self.send.len());
        let mut launch = self.stream.launch_builder(&self.gpu.prepare);
        launch.arg(&mut self.send).arg(&mut self.recv).arg(&count).arg(&seed).arg(&rank);
        // SAFETY: the arguments match the kernel's parameters, and both buffers hold `count` floats.
        unsafe { launch.launch(GRID) }?;
        Ok(self.stream.synchronize()?)
    }

    pub fn check(&mut self, expected: Expected, seed: usize) -> Result<()> {
        let Expected { pieces, count, first_rank, summed, offset } = expected;
        let total = pieces * count;
        assert!(total <= self.recv.len());
        let mut launch = self.stream.launch_builder(&self.gpu.count_wrong);
        launch.arg(&self.recv).arg(&pieces).arg(&count).arg(&first_rank).arg(&summed).arg(&offset);
        launch.arg(&seed).arg(&mut self.wrong);
        // SAFETY: the arguments match the kernel's parameters, and `recv` holds `total` floats.
        unsafe { launch.launch(GRID) }?;
        let wrong = self.stream.clone_dtoh(&self.wrong)?;
        self.stream.synchronize()?;
        ensure!(wrong[0] == 0, "{} of {total} elements are wrong", wrong[0]);
        Ok(())
    }
}

pub struct Timer {
    stream: Arc<CudaStream>,
    start: CudaEvent,
    end: CudaEvent,
}

impl Timer {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let event = || stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Self { stream: stream.clone(), start: event()?, end: event()? })
    }

    /// The GPU's time for the work that `queue` puts on the stream.
    pub fn microseconds(&self, queue: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.start.record(&self.stream)?;
        queue()?;
        self.end.record(&self.stream)?;
        Ok(f64::from(self.start.elapsed_ms(&self.end)?) * 1e3)
    }
}
