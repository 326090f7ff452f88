use std::ffi::c_void;

use memmap2::{MmapOptions, MmapRaw};

use crate::error::Doing;
use crate::{Backend, Error, Result, gpu};

/// Zeroed memory of a back end, for programs that leave it to the library where buffers are.
pub struct Allocation(Place);

enum Place {
    Host(MmapRaw),
    Gpu(gpu::Memory),
}

impl Allocation {
    /// On the calling thread's current GPU, or else the first.
    pub fn new(backend: Backend, bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Err(Error::argument("an allocation has at least one byte"));
        }
        let place = match gpu::driver_for(backend)? {
            Some(driver) => Place::Gpu(gpu::allocate(driver, bytes)?),
            None => {
                let map = MmapOptions::new().len(bytes).map_anon();
                Place::Host(map.doing(&format!("allocating {bytes} bytes"))?.into())
            }
        };
        Ok(Self(place))
    }

    /// Its start, which is aligned to at least 256 bytes.
    pub fn address(&self) -> *mut c_void {
        match &self.0 {
            Place::Host(map) => map.as_mut_ptr().cast(),
            Place::Gpu(memory) => memory.address as *mut c_void,
        }
    }
}
