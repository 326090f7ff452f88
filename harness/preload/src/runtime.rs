//! Hooks for the CUDA runtime. They work only where it is linked as a shared library.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint};

use crate::devices::{self, is_virtual, real};
use crate::driver;
use crate::hook::{OK, hooks, replace};
use crate::loader::Address;

const DEVICE_MEMORY: c_int = 2;

thread_local! {
    static CURRENT: Cell<c_int> = const { Cell::new(0) };
}

fn current() -> Option<c_int> {
    devices::visible().map(|_| CURRENT.get())
}

/// The start of `cudaPointerAttributes`.
#[repr(C)]
struct Pointer {
    kind: c_int,
    device: c_int,
}

unsafe fn replace_entry_point(status: c_int, name: *const c_char, entry: *mut Address) -> c_int {
    // SAFETY: the pointers are used only after the call has succeeded, which shows that `name` is a
    // NUL-terminated string and that `entry` has been written.
    unsafe {
        let is_found = status == OK && devices::total().is_some() && !entry.read().is_null();
        replace(
            status,
            entry,
            is_found.then(|| driver::find(CStr::from_ptr(name).to_bytes())).flatten(),
        )
    }
}

hooks! {
    library &["libcudart"], missing 999;

    fn cudaGetDeviceCount(count: *mut c_int) |next| replace(next(count), count, devices::visible());
    fn cudaGetDevice(device: *mut c_int) |next| replace(next(device), device, current());
    fn cudaSetDevice(device: c_int) |next| {
        let status = next(real(device));
        if status == OK {
            CURRENT.set(device);
        }
        status
    };
    fn cudaInitDevice(device: c_int, own_flags: c_uint, flags: c_uint)
        |next| next(real(device), own_flags, flags);
    fn cudaGetDeviceProperties(result: Address, device: c_int) |next| next(result, real(device));
    fn cudaGetDeviceProperties_v2(result: Address, device: c_int) |next| next(result, real(device));
    fn cudaDeviceGetAttribute(value: Address, which: c_int, device: c_int)
        |next| next(value, which, real(device));
    fn cudaDeviceGetPCIBusId(text: Address, length: c_int, device: c_int)
        |next| next(text, length, real(device));
    fn cudaDeviceGetDefaultMemPool(pool: Address, device: c_int) |next| next(pool, real(device));
    fn cudaDeviceGetMemPool(pool: Address, device: c_int) |next| next(pool, real(device));

    fn cudaDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) |next| {
        let answer = is_virtual(device).then_some((device != peer).into());
        replace(next(can, real(device), real(peer)), can, answer)
    };
    fn cudaDeviceEnablePeerAccess(peer: c_int, flags: c_uint)
        |next| if is_virtual(peer) && peer != CURRENT.get() { OK } else { next(real(peer), flags) };
    fn cudaDeviceDisablePeerAccess(peer: c_int)
        |next| if is_virtual(peer) && peer != CURRENT.get() { OK } else { next(real(peer)) };
    fn cudaMemcpyPeer(to: Address, to_device: c_int, from: Address, from_device: c_int, bytes: usize)
        |next| next(to, real(to_device), from, real(from_device), bytes);
    fn cudaMemcpyPeerAsync(
        to: Address, to_device: c_int, from: Address, from_device: c_int, bytes: usize, stream: Address
    ) |next| next(to, real(to_device), from, real(from_device), bytes, stream);

    // Memory belongs to every virtual GPU alike.
    fn cudaPointerGetAttributes(result: *mut Pointer, pointer: Address) |next| {
        let status = next(result, pointer);
        if status == OK && (*result).kind == DEVICE_MEMORY {
            replace(status, &raw mut (*result).device, current());
        }
        status
    };

    fn cudaGetDriverEntryPoint(name: *const c_char, entry: *mut Address, flags: u64, result: Address)
        |next| replace_entry_point(next(name, entry, flags, result), name, entry);
    fn cudaGetDriverEntryPointByVersion(
        name: *const c_char, entry: *mut Address, version: c_uint, flags: u64, result: Address
    ) |next| replace_entry_point(next(name, entry, version, flags, result), name, entry);
}
