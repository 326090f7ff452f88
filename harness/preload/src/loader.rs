//! Calls to the dynamic loader that bypass this library's own `dlsym`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

pub type Address = *mut c_void;
pub type Lookup = unsafe extern "C" fn(Address, *const c_char) -> Address;

pub const RTLD_NEXT: Address = without_provenance_mut(usize::MAX);
/// The file name prefixes of collective libraries. Any other library may have one linked in.
pub const NCCL: &[&str] = &["libnccl", "librccl", ""];
const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

/// `Dl_info`.
#[repr(C)]
struct DlInfo {
    file: *const c_char,
    rest: [usize; 3],
}

unsafe extern "C" {
    fn dlvsym(handle: Address, name: *const c_char, version: *const c_char) -> Address;
    fn dlopen(file: *const c_char, flags: c_int) -> Address;
    fn dlclose(handle: Address) -> c_int;
    fn dladdr(address: Address, info: *mut DlInfo) -> c_int;
}

pub fn real_dlsym() -> Lookup {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: both strings are NUL-terminated. Every x86-64 glibc has `dlsym@GLIBC_2.2.5`, so the
    // address is not null, and `Lookup` is its signature.
    unsafe {
        if FOUND.load(Ordering::Relaxed).is_null() {
            FOUND.store(
                dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()),
                Ordering::Relaxed,
            );
        }
        std::mem::transmute::<Address, Lookup>(FOUND.load(Ordering::Relaxed))
    }
}

/// The path by which the file that holds `address` was loaded. Valid until that file is unloaded.
pub fn path_at(address: Address) -> &'static [u8] {
    let mut info = DlInfo { file: null(), rest: [0; 3] };
    // SAFETY: `dladdr` does not dereference `address`, and `info` has the layout of `Dl_info`. A
    // non-null `file` is a NUL-terminated string that the loader owns.
    unsafe {
        match dladdr(address, &mut info) != 0 && !info.file.is_null() {
            true => CStr::from_ptr(info.file).to_bytes(),
            false => b"",
        }
    }
}

pub fn file_name_at(address: Address) -> &'static [u8] {
    path_at(address).rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

/// A function of the program or of a global library, or null.
pub fn anywhere(name: &CStr) -> Address {
    // SAFETY: a null handle is `RTLD_DEFAULT`, and `name` is NUL-terminated.
    unsafe { real_dlsym()(null_mut(), name.as_ptr()) }
}

/// The original of a hook, or null. A library loaded with `RTLD_LOCAL` is outside the global
/// search, so it is found by its file name's prefix: the first of `prefixes` that gives one. The
/// library stays open, since hooks keep its addresses.
pub fn next(name: &CStr, prefixes: &[&str]) -> Address {
    // SAFETY: `handle` is `RTLD_NEXT` or comes from `dlopen`, and `name` is NUL-terminated.
    let find = |handle| unsafe { real_dlsym()(handle, name.as_ptr()) };
    // SAFETY: `path` is NUL-terminated, and with `RTLD_NOLOAD` no library's initialiser runs.
    let open = |path: CString| unsafe { dlopen(path.as_ptr(), RTLD_LAZY | RTLD_NOLOAD) };
    let global = find(RTLD_NEXT);
    if !global.is_null() {
        let _ = CString::new(path_at(global)).map(open);
        return global;
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let code = maps
        .lines()
        .filter(|line| line.split(' ').nth(1).is_some_and(|access| access.contains('x')));
    let paths = code.filter_map(|line| line.get(line.find('/')?..));
    let with_prefix = |prefix| {
        paths
            .clone()
            .filter(move |path| path.rsplit('/').next().is_some_and(|it| it.starts_with(prefix)))
    };
    let find_in = |path| {
        let handle = Some(open(path)).filter(|handle| !handle.is_null())?;
        let is_hook = |found| std::ptr::eq(path_at(found), path_at(next as Address));
        let found = Some(find(handle)).filter(|found| !found.is_null() && !is_hook(*found));
        // SAFETY: the handle was just opened, and nothing of its library is kept.
        found.is_none().then(|| unsafe { dlclose(handle) });
        found
    };
    prefixes
        .iter()
        .flat_map(with_prefix)
        .flat_map(CString::new)
        .find_map(find_in)
        .unwrap_or_default()
}
