use std::ffi::c_void;

use crate::{Communicator, Error, Result, gpu};

/// A buffer that is registered with a communicator. Dropping this ends the registration.
#[must_use = "dropping it ends the registration"]
pub struct Registration {
    _shared: Option<gpu::Registration>,
}

impl Communicator {
    /// Maps `bytes` of GPU memory into the peers, so that calls on it need no copy. The peers make no
    /// call for this, and need not register the same buffers.
    ///
    /// Memory that cannot be shared is accepted too, and its calls work as before.
    pub fn register(&self, buffer: *const c_void, bytes: usize) -> Result<Registration> {
        self.state.check_not_inherited()?;
        if buffer.is_null() || bytes == 0 {
            return Err(Error::argument("the buffer is null or empty"));
        }
        let start = buffer.addr() as u64;
        let end = start.checked_add(bytes as u64).ok_or_else(|| {
            Error::argument(format!("a buffer at {buffer:p} cannot have {bytes} bytes"))
        })?;
        Ok(Registration {
            _shared: self.gpu.as_ref().and_then(|engine| engine.register(start..end)),
        })
    }
}
