//! Registered slots, through which packets and unregistered data pass.

use std::sync::Arc;

use super::endpoint::Endpoint;
use crate::Result;
use crate::os::memory::{Mapping, Output, anonymous_file};
use crate::types::Context;

pub struct Slot {
    memory: Arc<Mapping>,
    offset: usize,
    pub len: usize,
}

impl Slot {
    pub fn view(&self, len: usize) -> Output<'_> {
        assert!(len <= self.len);
        // SAFETY: the range is mapped, and no other slot overlaps it. The provider uses it only
        // while the slot is stored with its operation, where nothing views it.
        unsafe { Output::from_raw(self.memory.0.as_mut_ptr().add(self.offset), len) }
    }
}

/// Slots of one size. It grows on demand, so taking a slot never waits.
pub struct Pool {
    slot_bytes: usize,
    slots_per_region: usize,
    free: Vec<Slot>,
}

impl Pool {
    pub fn new(slot_bytes: usize, slots_per_region: usize) -> Self {
        Self { slot_bytes, slots_per_region, free: Vec::new() }
    }

    pub fn take(&mut self, endpoint: &mut Endpoint) -> Result<Slot> {
        if self.free.is_empty() {
            let (len, bytes) = (self.slot_bytes, self.slot_bytes * self.slots_per_region);
            // A fork does not copy shared memory on write, which would move it from under the NIC.
            let memory = Arc::new(Mapping::new(&anonymous_file(bytes)?, 0, bytes)?);
            endpoint.register(&memory).context("registering buffers with libfabric")?;
            let slot = |offset| Slot { memory: memory.clone(), offset, len };
            self.free.extend((0..bytes).step_by(len).map(slot));
        }
        Ok(self.free.pop().expect("a region has slots"))
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
