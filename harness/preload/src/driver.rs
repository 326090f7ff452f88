//! Hooks for the CUDA driver. Every virtual GPU has the real GPU's handle, but PyTorch also passes
//! ordinals as handles. These functions have the same signature in all releases.

use std::ffi::{c_int, c_uint};

use crate::devices::{self, real};
use crate::hook::{hooks, replace};
use crate::loader::Address;

const DEVICE_LOCATION: c_int = 1;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    fn real(self) -> Self {
        Self { id: if self.kind == DEVICE_LOCATION { real(self.id) } else { self.id }, ..self }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Allocation {
    kinds: [c_int; 2],
    location: Location,
    rest: [usize; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Access {
    location: Location,
    flags: c_uint,
}

fn on_real(allocation: Option<&Allocation>) -> Option<Allocation> {
    allocation.map(|allocation| Allocation { location: allocation.location.real(), ..*allocation })
}

/// One entry for each real location, with the union of its virtual GPUs' access flags.
fn merged(accesses: &[Access]) -> Vec<Access> {
    let mut merged: Vec<Access> = Vec::new();
    for &Access { location, flags } in accesses {
        let location = location.real();
        let key = |location: Location| (location.kind, location.id);
        match merged.iter_mut().find(|other| key(other.location) == key(location)) {
            Some(other) => other.flags |= flags,
            None => merged.push(Access { location, flags }),
        }
    }
    merged
}

hooks! {
    library &["libcuda.so"], missing 999;

    fn cuDeviceGetCount(count: *mut c_int) |next| replace(next(count), count, devices::visible());
    fn cuDeviceGet(handle: Address, ordinal: c_int) |next| next(handle, real(ordinal));
    fn cuDeviceGetAttribute(value: Address, which: c_int, device: c_int)
        |next| next(value, which, real(device));
    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Address, is_active: Address)
        |next| next(real(device), flags, is_active);
    fn cuDevicePrimaryCtxRetain(context: Address, device: c_int) |next| next(context, real(device));

    // PyTorch's expandable segments.
    fn cuMemCreate(handle: Address, bytes: usize, request: Option<&Allocation>, flags: u64)
        |next| next(handle, bytes, on_real(request).as_ref(), flags);
    fn cuMemGetAllocationGranularity(result: Address, request: Option<&Allocation>, option: c_int)
        |next| next(result, on_real(request).as_ref(), option);
    fn cuMemSetAccess(start: u64, bytes: usize, accesses: *const Access, count: usize) |next| {
        if accesses.is_null() {
            return next(start, bytes, accesses, count);
        }
        let accesses = merged(std::slice::from_raw_parts(accesses, count));
        next(start, bytes, accesses.as_ptr(), accesses.len())
    };
}
