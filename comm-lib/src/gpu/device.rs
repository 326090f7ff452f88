//! A GPU, and the modules, memory and events that the back end owns on it.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Arc;

use super::driver::{DeviceProps, Driver, Handle, IpcHandle, ShareableAllocation};
use super::stream::Stream;
use crate::log::{Subsystem, info};
use crate::os::fork::PerProcess;
use crate::os::memory::{Mapping, anonymous_file};
use crate::{Error, ErrorKind, Result};

/// The value of both vendors' relaxed capture mode.
const RELAXED: u32 = 2;

/// It is never closed, because its kernels are never unloaded.
pub(super) struct Gpu {
    pub driver: &'static dyn Driver,
    pub ordinal: usize,
    pub props: DeviceProps,
    context: Handle,
}

/// Keeps a GPU's context current on this thread.
pub(super) struct ContextGuard {
    pub gpu: &'static Gpu,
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
        let (context, props) = driver.open(ordinal)?;
        let gpu = Box::leak(Box::new(Self { driver, ordinal, props, context }));
        open.push(gpu);
        Ok(gpu)
    }

    #[inline]
    pub fn enter(&'static self) -> Result<ContextGuard> {
        // SAFETY: the context is never closed.
        Ok(ContextGuard { gpu: self, previous: unsafe { self.driver.enter(self.context) }? })
    }

    /// Runs a call that would otherwise break another thread's capture of a graph.
    fn outside_captures<T>(
        &'static self,
        call: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        let (_context, mut mode) = (self.enter()?, RELAXED);
        self.driver.exchange_capture_mode(&mut mode)?;
        let result = call(self.driver);
        self.driver.exchange_capture_mode(&mut mode).and(result)
    }

    /// Runs `queue` with a new non-blocking stream, and waits for the work that it queues.
    pub fn on_new_stream(&'static self, queue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.outside_captures(|driver| {
            let stream = Stream { handle: driver.new_stream()?, driver };
            // SAFETY: the stream was created above, and is destroyed after its last use.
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

    pub fn shareable_allocation_at(&self, address: u64) -> Option<ShareableAllocation> {
        self.driver.shareable_allocation_at(self.context, address)
    }

    /// `address` is the start of an allocation.
    pub fn export(&'static self, address: u64) -> Result<IpcHandle> {
        self.outside_captures(|driver| driver.export(address))
    }

    /// The kernels stay loaded: loading and unloading wait for running kernels, which may in turn
    /// be waiting for this thread.
    pub fn load(&'static self, image: &[u8]) -> Result<Module> {
        // SAFETY: images come from the compiler, or from the cache with their checksum.
        let handle = self.outside_captures(|driver| unsafe { driver.load(image) })?;
        Ok(Module { gpu: self, handle })
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `previous` came from this driver's `enter`, on this thread.
        self.previous.into_iter().for_each(|previous| unsafe { self.gpu.driver.leave(previous) });
    }
}

pub(super) struct Module {
    gpu: &'static Gpu,
    handle: Handle,
}

impl Module {
    pub fn kernel<Args>(&self, name: &CStr) -> Result<Kernel<Args>> {
        // SAFETY: modules are never unloaded.
        let handle =
            self.gpu.outside_captures(|driver| unsafe { driver.kernel(self.handle, name) })?;
        Ok(Kernel(handle, PhantomData))
    }
}

/// A loaded kernel, whose only parameter is an `Args`.
pub(super) struct Kernel<Args>(pub Handle, PhantomData<fn(Args)>);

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
        // SAFETY: the range is exactly the new allocation.
        gpu.on_new_stream(|stream| unsafe { gpu.driver.zero(stream.handle, memory.address, bytes) })
            .map(|()| memory)
    }

    pub(super) fn import(gpu: &'static Gpu, ipc_handle: IpcHandle) -> Result<Self> {
        Ok(Self {
            gpu,
            address: gpu.outside_captures(|driver| driver.import(ipc_handle))?,
            imported: true,
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let what = if self.imported { "unmapping a peer's" } else { "freeing" };
        info!(Subsystem::Alloc, "{what} memory on GPU {}", self.gpu.ordinal);
        // SAFETY: this value owns the address. The driver waits for kernels that may still use it.
        self.gpu.release(|driver| unsafe {
            if self.imported {
                driver.close_import(self.address)
            } else {
                driver.free(self.address)
            }
        });
    }
}

/// Host memory that holds a `T`, and that kernels can read and write.
pub(super) struct Pinned<T> {
    gpu: &'static Gpu,
    pub mapping: Arc<Mapping>,
    /// The address by which kernels reach it.
    pub address: u64,
    start: PhantomData<T>,
}

impl<T: bytemuck::Zeroable + Sync> Pinned<T> {
    pub fn zeroed(gpu: &'static Gpu) -> Result<Self> {
        let bytes = size_of::<T>().next_multiple_of(rustix::param::page_size());
        Self::new(gpu, Mapping::new(&anonymous_file(bytes)?, 0, bytes)?)
    }

    pub fn new(gpu: &'static Gpu, mapping: Mapping) -> Result<Self> {
        let (start, len) = (mapping.0.as_mut_ptr().cast(), mapping.0.len());
        // SAFETY: this value owns the mapping, and unpins it before it is unmapped.
        let address = gpu.outside_captures(|driver| unsafe { driver.pin(start, len) })?;
        Ok(Self { gpu, mapping: mapping.into(), address, start: PhantomData })
    }

    /// The kernels' address of a part of the `T`.
    pub fn address_of<Part>(&self, part: *const Part) -> u64 {
        self.address + (part.addr() - self.mapping.0.as_ptr().addr()) as u64
    }
}

impl<T: bytemuck::Zeroable + Sync> std::ops::Deref for Pinned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.mapping.at(0)
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` pinned this mapping, which is still mapped.
        self.gpu.release(|driver| unsafe { driver.unpin(self.mapping.0.as_mut_ptr().cast()) });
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

    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.gpu.outside_captures(|driver| unsafe { driver.is_complete(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event, which is not used again.
        self.gpu.release(|driver| unsafe { driver.destroy_event(self.handle) });
    }
}
