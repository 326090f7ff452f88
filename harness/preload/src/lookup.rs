//! `dlsym`, through which Python and PyTorch reach the driver and NVML.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char};

use crate::environment::variable;
use crate::loader::{self, Address, Lookup, RTLD_NEXT};
use crate::{devices, driver, nccl, nvml, runtime, variables};

/// The file name prefixes of NVIDIA's libraries.
const NVIDIA_PREFIXES: [&[u8]; 3] = [b"libcu", b"libnv", b"libnccl"];

/// Jumps to the function that `choose` returns, since the real `dlsym` uses its return address.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: Address, name: *const c_char) -> Address {
    naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rdx",
        "call {}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        sym choose
    )
}

fn find_hook(name: &[u8]) -> Option<Address> {
    [runtime::find, driver::find, nvml::find].iter().find_map(|find| find(name))
}

fn sees_the_real_gpu(caller: Address) -> bool {
    let file = loader::file_name_at(caller);
    NVIDIA_PREFIXES.iter().any(|start| file.starts_with(start))
        || variable(variables::LIBRARY)
            .is_some_and(|path| path.to_bytes() == loader::path_at(caller))
}

unsafe extern "C" fn choose(handle: Address, name: *const c_char, caller: Address) -> Lookup {
    // SAFETY: the caller of `dlsym` passes a NUL-terminated name.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if handle != RTLD_NEXT && nccl::find_hook(name).is_some() {
        nccl::look_up
    } else if handle.is_null() || handle == RTLD_NEXT {
        // A search in the default order finds the hooks without help.
        loader::real_dlsym()
    } else if find_hook(name).is_some() && devices::total().is_some() && !sees_the_real_gpu(caller)
    {
        look_up_hook
    } else {
        loader::real_dlsym()
    }
}

unsafe extern "C" fn look_up_hook(handle: Address, name: *const c_char) -> Address {
    // SAFETY: the caller of `dlsym` passes a live handle and a NUL-terminated name.
    let (found, name) = unsafe { (loader::real_dlsym()(handle, name), CStr::from_ptr(name)) };
    find_hook(name.to_bytes()).filter(|_| !found.is_null()).unwrap_or(found)
}
