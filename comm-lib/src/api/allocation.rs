use std::ffi::c_void;

use memmap2::{MmapOptions, MmapRaw};

use crate::types::Context;
use crate::{Backend, Error, Result, gpu};

/// Zeroed host or GPU memory, for programs that let the library choose where their buffers are.
pub struct Allocation(Storage);

enum Storage {
    Host(MmapRaw),
    Gpu(gpu::Memory),
}

impl Allocation {
    /// GPU memory is on the calling thread's current GPU, or else on GPU 0.
    pub fn new(backend: Backend, bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Err(Error::argument("an allocation has at least one byte"));
        }
        let storage = match gpu::driver_for(backend)? {
            Some(driver) => Storage::Gpu(gpu::allocate(driver, bytes)?),
            None => {
                let map = MmapOptions::new().len(bytes).map_anon();
                Storage::Host(map.context(&format!("allocating {bytes} bytes"))?.into())
            }
        };
        Ok(Self(storage))
    }

    /// Its start, which is aligned to at least 256 bytes.
    pub fn address(&self) -> *mut c_void {
        match &self.0 {
            Storage::Host(map) => map.as_mut_ptr().cast(),
            Storage::Gpu(memory) => memory.address as *mut c_void,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Storage::Gpu(memory) = &self.0 {
            gpu::stop_sharing(memory.address);
        }
    }
}
