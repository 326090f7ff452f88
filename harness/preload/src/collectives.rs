//! Hooks for the functions of NCCL, RCCL and comm-lib that create a communicator. The file that
//! provides them is the library that a test really uses.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::environment::variable;
use crate::hook::hooks;
use crate::loader::{self, Address};
use crate::{devices, variables};

/// More ranks in one process is a caller's mistake, which is left to the library to report.
const MAX_RANKS: c_int = 4096;

/// `ncclUniqueId`.
#[repr(C)]
struct Id([u8; 128]);

/// Records the file that holds `function`. If this fails, the harness finds no proof of its use.
fn record_use(function: Address) {
    let Some(dir) = variable(variables::USES) else { return };
    let loaded_as = Path::new(OsStr::from_bytes(loader::path_at(function)));
    let file = loaded_as.canonicalize().unwrap_or(loaded_as.to_owned());
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let record =
        Path::new(OsStr::from_bytes(dir.to_bytes())).join(format!("{:016x}", hasher.finish()));
    let _ = std::fs::File::create_new(record)
        .and_then(|mut record| record.write_all(file.as_os_str().as_bytes()));
}

/// `dlsym` for a program that has opened a collective library with `dlopen`.
pub unsafe extern "C" fn look_up(handle: Address, name: *const c_char) -> Address {
    // SAFETY: the caller of `dlsym` passes a live handle and a NUL-terminated name.
    let (found, name) = unsafe { (loader::real_dlsym()(handle, name), CStr::from_ptr(name)) };
    let own = find(name.to_bytes()).unwrap_or_default();
    if found.is_null() || found == own {
        found
    } else if found == loader::next(name, "libnccl") {
        own
    } else {
        record_use(found);
        found
    }
}

hooks! {
    library "libnccl", missing 3;

    fn ncclCommInitRank(comm: Address, size: c_int, id: Id, rank: c_int) |next| {
        record_use(next as Address);
        next(comm, size, id, rank)
    };
    fn ncclCommInitRankConfig(comm: Address, size: c_int, id: Id, rank: c_int, config: Address) |next| {
        record_use(next as Address);
        next(comm, size, id, rank, config)
    };
    fn ncclCommInitRankScalable(
        comm: Address, size: c_int, rank: c_int, id_count: c_int, ids: Address, config: Address
    ) |next| {
        record_use(next as Address);
        next(comm, size, rank, id_count, ids, config)
    };
    fn commlibCommInitRankHost(comm: Address, size: c_int, id: Id, rank: c_int, timeout: f64) |next| {
        record_use(next as Address);
        next(comm, size, id, rank, timeout)
    };
    fn commlibCommInitFromLauncher(comm: Address) |next| {
        record_use(next as Address);
        next(comm)
    };
    fn ncclCommInitAll(comms: Address, size: c_int, list: *const c_int) |next| {
        record_use(next as Address);
        if devices::total().is_none() || size > MAX_RANKS {
            return next(comms, size, list);
        }
        let named = |rank| if list.is_null() { rank } else { list.add(rank as usize).read() };
        let real: Vec<_> = (0..size).map(named).map(devices::real).collect();
        next(comms, size, real.as_ptr())
    };
}
