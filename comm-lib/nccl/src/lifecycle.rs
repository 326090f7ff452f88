//! Starting, querying and ending communicators.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use comm_lib::{Backend, Communicator, Config, Result, UniqueId};

use crate::group::with_open;
use crate::handle::{Comm, Handle, natural, output};
use crate::status::{Status, guarded, invalid, status_of};

/// The NCCL release whose interface this is.
const VERSION: c_int = 23203;

/// `ncclUniqueId`.
#[repr(C)]
struct RawId([u8; UniqueId::BYTES]);

unsafe fn answer<T>(name: &str, pointer: *mut T, value: impl FnOnce() -> Result<T>) -> Status {
    guarded(name, || {
        // SAFETY: the crate's conditions.
        unsafe { output(pointer)?.write(value()?) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { answer("ncclGetVersion", version, || Ok(VERSION)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut RawId) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { answer("ncclGetUniqueId", id, || Ok(RawId(UniqueId::new()?.to_bytes()))) }
}

unsafe fn init_rank(
    name: &str,
    comm: *mut Comm,
    (size, id, rank): (c_int, RawId, c_int),
    config: impl FnOnce() -> Result<Config>,
) -> Status {
    with_open(name, |group| {
        let comm = output(comm)?;
        // SAFETY: the crate's conditions.
        let store = |handle| unsafe { NonNull::write(comm, handle) };
        store(std::ptr::null());
        let (id, config) = (UniqueId::from_bytes(&id.0)?, config()?);
        let (rank, size) = (natural(rank, "rank")?, natural(size, "number of ranks")?);
        match group {
            None => store(Handle::export(Communicator::join(&id, rank, size, &config)?)),
            Some(group) => {
                let handle = Arc::new(Handle::default());
                group.joins.push((handle.clone(), (id, rank, size, config.on_current_device())));
                store(Arc::into_raw(handle));
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    size: c_int,
    id: RawId,
    rank: c_int,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { init_rank("ncclCommInitRank", comm, (size, id, rank), Config::from_env) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommInitRankHost(
    comm: *mut Comm,
    size: c_int,
    id: RawId,
    rank: c_int,
    timeout_seconds: f64,
) -> Status {
    let config = || {
        let mut config = Config::from_env_on(Backend::Host)?;
        config.timeout = Duration::try_from_secs_f64(timeout_seconds)
            .ok()
            .filter(|timeout| !timeout.is_zero())
            .ok_or_else(|| {
                invalid(format!("a timeout of {timeout_seconds} s is not positive and under 1e19"))
            })?;
        Ok(config)
    };
    // SAFETY: the crate's conditions.
    unsafe { init_rank("commlibCommInitRankHost", comm, (size, id, rank), config) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommInitFromLauncher(comm: *mut Comm) -> Status {
    let join = || Communicator::from_launcher(&Config::from_env()?).map(Handle::export);
    // SAFETY: the crate's conditions.
    unsafe { answer("commlibCommInitFromLauncher", comm, join) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    comms: *mut Comm,
    size: c_int,
    devices: *const c_int,
) -> Status {
    guarded("ncclCommInitAll", || {
        let (comms, common) = (output(comms)?, Config::from_env()?);
        let config_of = |rank| {
            let mut config = common.clone();
            // SAFETY: a list that is not null has `size` entries.
            let listed = (!devices.is_null()).then(|| unsafe { devices.add(rank).read() });
            config.device = Some(listed.map_or(Ok(rank), |device| natural(device, "device"))?);
            Ok(config)
        };
        let (size, most) = (natural(size, "number of ranks")?, Communicator::MAX_RANKS);
        if size > most {
            return Err(invalid(format!("a communicator has 1 to {most} ranks, not {size}")));
        }
        let configs = (0..size).map(config_of).collect::<Result<Vec<_>>>()?;
        for (rank, comm) in Communicator::join_all(&configs)?.into_iter().enumerate() {
            // SAFETY: `comms` has room for `size` handles.
            unsafe { comms.add(rank).write(Handle::export(comm)) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    guarded("ncclCommDestroy", || {
        // SAFETY: the crate's conditions.
        drop(unsafe { Handle::take(comm) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    with_open("ncclCommAbort", |group| {
        // SAFETY: the crate's conditions.
        let handle = unsafe { Handle::take(comm) };
        handle.iter().flat_map(|handle| handle.comm.get()).for_each(Communicator::abort);
        // Freeing waits for its kernels, which may be queued behind those of the next to be aborted.
        if let Some(group) = group {
            group.aborted.extend(handle);
        }
        Ok(())
    })
}

macro_rules! queries {
    ($($name:ident: $read:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(comm: Comm, result: *mut c_int) -> Status {
            let read: fn(&Communicator) -> c_int = $read;
            // SAFETY: the crate's conditions.
            unsafe { answer(stringify!($name), result, || Ok(read(Handle::share(comm)?.get()?))) }
        }
    )*};
}

queries! {
    ncclCommCount: |comm| comm.size() as c_int;
    ncclCommUserRank: |comm| comm.rank() as c_int;
    ncclCommCuDevice: |comm| comm.device().map_or(-1, |device| device as c_int);
    ncclCommGetAsyncError: |comm| status_of("an earlier call", comm.check());
}
