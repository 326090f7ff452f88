//! A GPU, and the few objects that the engine owns on it.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;

use memmap2::MmapRaw;

use super::driver::{Driver, Facts, Grid, Handle, Ticket};
use crate::error::Doing;
use crate::fork::PerProcess;
use crate::log::{Subsystem, info};
use crate::team::segment::anonymous_file;
use crate::{Error, ErrorKind, Result};

/// The value of both vendors' relaxed capture mode.
const RELAXED: u32 = 2;

/// It stays open for good, as its kernels stay loaded.
pub(super) struct Gpu {
    pub driver: &'static dyn Driver,
    pub ordinal: usize,
    pub facts: Facts,
    context: Handle,
}

/// Keeps a GPU current on this thread.
pub(super) struct Entered {
    gpu: &'static Gpu,
    previous: Option<Handle>,
}

impl Gpu {
    pub fn open(driver: &'static dyn Driver, ordinal: usize) -> Result<&'static Self> {
        static OPEN: PerProcess<Vec<&Gpu>> = PerProcess::new();
        let mut open = OPEN.lock();
        if let Some(gpu) = open
            .iter()
            .find(|gpu| gpu.driver.backend() == driver.backend() && gpu.ordinal == ordinal)
        {
            return Ok(gpu);
        }
        match driver.device_count()? {
            0 => {
                return Err(Error::new(
                    ErrorKind::Gpu,
                    format!("the {} back end found no driver or no GPU", driver.backend()),
                ));
            }
            count if ordinal >= count => {
                return Err(Error::argument(format!("there is no GPU {ordinal} among {count}")));
            }
            _ => {}
        }
        let (context, facts) = driver.open(ordinal)?;
        let gpu = Box::leak(Box::new(Self { driver, ordinal, facts, context }));
        open.push(gpu);
        Ok(gpu)
    }

    #[inline]
    pub fn enter(&'static self) -> Result<Entered> {
        // SAFETY: the context is never closed.
        Ok(Entered { gpu: self, previous: unsafe { self.driver.enter(self.context) }? })
    }

    /// Runs a call that would otherwise break another thread's capture of a graph.
    fn outside_captures<T>(
        &'static self,
        call: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        let (_entered, mut mode) = (self.enter()?, RELAXED);
        self.driver.exchange_capture_mode(&mut mode)?;
        let result = call(self.driver);
        self.driver.exchange_capture_mode(&mut mode).and(result)
    }

    /// Has `queue` fill a stream that waits for no other, and waits for that work.
    pub fn on_new_stream(&'static self, queue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.outside_captures(|driver| {
            let stream = Stream { handle: driver.new_stream()?, driver };
            // SAFETY: the stream is this function's own.
            unsafe {
                let done = queue(&stream).and(driver.synchronize(stream.handle));
                driver.destroy_stream(stream.handle);
                done
            }
        })
    }

    fn release(&'static self, call: impl FnOnce(&dyn Driver)) {
        let _ = self.outside_captures(|driver| {
            call(driver);
            Ok(())
        });
    }

    pub fn allow_access_to(&'static self, peer: &Self) -> Result<()> {
        if self.context == peer.context {
            return Ok(());
        }
        // SAFETY: contexts are never closed.
        self.outside_captures(|driver| unsafe { driver.allow_access_to(peer.context) })
    }

    /// The kernels stay loaded: loading and unloading wait for running kernels, which may in turn
    /// be waiting for this thread.
    pub fn load(&'static self, image: &[u8], names: &[&CStr]) -> Result<Vec<Kernel>> {
        // SAFETY: images come from the compiler, or from the cache with their checksum.
        self.outside_captures(|driver| unsafe {
            let module = driver.load(image)?;
            names.iter().map(|name| driver.kernel(module, name).map(Kernel)).collect()
        })
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`.
        self.previous.into_iter().for_each(|previous| unsafe { self.gpu.driver.leave(previous) });
    }
}

#[derive(Clone, Copy)]
pub(super) struct Kernel(Handle);

/// GPU memory: this process's own, or another's mapped into it.
pub(crate) struct Memory {
    pub(super) gpu: &'static Gpu,
    pub address: u64,
    imported: bool,
}

impl Memory {
    pub(super) fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        info!(Subsystem::Alloc, "allocating {bytes} bytes on GPU {}", gpu.ordinal);
        let memory = Self {
            gpu,
            address: gpu.outside_captures(|driver| driver.allocate(bytes))?,
            imported: false,
        };
        // SAFETY: this is the whole allocation.
        gpu.on_new_stream(|stream| unsafe { gpu.driver.zero(stream.handle, memory.address, bytes) })
            .map(|()| memory)
    }

    pub fn export(&self) -> Result<Ticket> {
        // SAFETY: the address is an allocation's start.
        self.gpu.outside_captures(|driver| unsafe { driver.export(self.address) })
    }

    pub(super) fn import(gpu: &'static Gpu, ticket: Ticket) -> Result<Self> {
        Ok(Self {
            gpu,
            address: gpu.outside_captures(|driver| driver.import(ticket))?,
            imported: true,
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let what = if self.imported { "unmapping a peer's" } else { "freeing" };
        info!(Subsystem::Alloc, "{what} memory on GPU {}", self.gpu.ordinal);
        // SAFETY: this owns the address. The driver waits for kernels that may still use it.
        self.gpu.release(|driver| unsafe {
            if self.imported {
                driver.close_import(self.address)
            } else {
                driver.free(self.address)
            }
        });
    }
}

/// Host memory that kernels can read and write, which starts with a `T`.
pub(super) struct Pinned<T> {
    gpu: &'static Gpu,
    pub map: MmapRaw,
    pub address: u64,
    start: PhantomData<T>,
}

impl<T: bytemuck::Zeroable + Sync> Pinned<T> {
    pub fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let file =
            anonymous_file(bytes.max(size_of::<T>()).next_multiple_of(rustix::param::page_size()))?;
        Self::new(gpu, MmapRaw::map_raw(&file).doing("mapping memory for the GPU")?)
    }

    /// `map` was zero at first, and has been used only as a `T` since.
    pub fn new(gpu: &'static Gpu, map: MmapRaw) -> Result<Self> {
        assert!(map.len() >= size_of::<T>());
        // SAFETY: the mapping outlives its pinning.
        let address = gpu
            .outside_captures(|driver| unsafe { driver.pin(map.as_mut_ptr().cast(), map.len()) })?;
        Ok(Self { gpu, map, address, start: PhantomData })
    }
}

impl<T> std::ops::Deref for Pinned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned to a page, and holds a valid `T`.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`.
        self.gpu.release(|driver| unsafe { driver.unpin(self.map.as_mut_ptr().cast()) });
    }
}

pub(super) struct Event {
    gpu: &'static Gpu,
    pub handle: Handle,
}

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, handle: gpu.outside_captures(|driver| driver.new_event())? })
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.gpu.outside_captures(|driver| unsafe { driver.has_happened(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        self.gpu.release(|driver| unsafe { driver.destroy_event(self.handle) });
    }
}

/// A caller's stream, for the length of one call.
#[derive(Clone, Copy)]
pub(super) struct Stream<'a> {
    pub handle: Handle,
    pub driver: &'a dyn Driver,
}

impl<'a> Stream<'a> {
    /// # Safety
    /// `handle` is a live stream of the entered GPU, or one of the default streams.
    pub unsafe fn new(handle: *mut c_void, entered: &'a Entered) -> Self {
        Self { handle: handle as Handle, driver: entered.gpu.driver }
    }

    pub fn capture(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        unsafe { self.driver.capture(self.handle) }
    }

    pub fn id(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        unsafe { self.driver.stream_id(self.handle) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        unsafe { self.driver.is_idle(self.handle) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { self.driver.wait_for_event(self.handle, event.handle) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { self.driver.record(self.handle, event.handle) }
    }

    /// # Safety
    /// `address` is pinned for as long as the stream may wait.
    pub unsafe fn wait_for_zero(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.wait_for_zero(self.handle, address) }
    }

    /// With `early`, the kernel may start before the previous one has ended.
    ///
    /// # Safety
    /// `args` is the kernel's one parameter, and what it points to outlives the kernel.
    pub unsafe fn launch<A>(
        &self,
        kernel: Kernel,
        grid: Grid,
        early: bool,
        args: &A,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.driver.launch(self.handle, kernel.0, grid, early, std::ptr::from_ref(args).cast())
        }
    }
}
