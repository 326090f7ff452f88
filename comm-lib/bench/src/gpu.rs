//! The benchmark's own use of the GPU: its kernels, timers and copy bandwidth.

use std::os::unix::process::CommandExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};

use crate::point::median;

pub const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (512, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub prepare: CudaFunction,
    pub count_wrong: CudaFunction,
    randomise: CudaFunction,
    pause: CudaFunction,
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
        // SAFETY: each allocation is used and freed on a single stream.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(cudarc::nvrtc::compile_ptx(include_str!("data.cu"))?)?;
        Ok(Self {
            prepare: module.load_function("prepare")?,
            count_wrong: module.load_function("count_wrong")?,
            randomise: module.load_function("randomise")?,
            pause: module.load_function("pause")?,
            context,
        })
    }

    /// An event that can be timed.
    pub fn event(&self) -> Result<CudaEvent> {
        Ok(self.context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
    }

    /// Keeps the stream busy with a single thread.
    pub fn pause(&self, stream: &Arc<CudaStream>, cycles: u64) -> Result<()> {
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the argument matches the kernel's parameter.
        unsafe { stream.launch_builder(&self.pause).arg(&cycles).launch(one) }?;
        Ok(())
    }

    /// Fills `memory` with bfloat16 values from -1 to 1.
    pub fn randomise(&self, stream: &Arc<CudaStream>, memory: &mut CudaSlice<u8>) -> Result<()> {
        let count = memory.len() / 2;
        let mut launch = stream.launch_builder(&self.randomise);
        // SAFETY: the arguments match the kernel's parameters, and `memory` holds `count` elements.
        unsafe { launch.arg(memory).arg(&count).launch(GRID) }?;
        Ok(())
    }

    /// Reads plus writes of a 1 GiB copy, in GB/s.
    pub fn copy_bandwidth(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        let stream = self.context.new_stream()?;
        let (mut from, mut to) = (stream.alloc_zeros::<u8>(BYTES)?, stream.alloc_zeros(BYTES)?);
        self.randomise(&stream, &mut from)?;
        let timer = Timer::new(self, &stream)?;
        let mut copy = || timer.microseconds(|| Ok(stream.memcpy_dtod(&from, &mut to)?));
        let samples = (0..9).map(|_| copy()).collect::<Result<Vec<_>>>()?;
        Ok(2.0 * BYTES as f64 / median(&samples) / 1e3)
    }
}

pub struct Timer {
    stream: Arc<CudaStream>,
    start: CudaEvent,
    end: CudaEvent,
}

impl Timer {
    pub fn new(gpu: &Gpu, stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self { stream: stream.clone(), start: gpu.event()?, end: gpu.event()? })
    }

    /// The GPU's time for the work that `queue` puts on the stream.
    pub fn microseconds(&self, queue: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.start.record(&self.stream)?;
        queue()?;
        self.end.record(&self.stream)?;
        Ok(f64::from(self.start.elapsed_ms(&self.end)?) * 1e3)
    }
}
