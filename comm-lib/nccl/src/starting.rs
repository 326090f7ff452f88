//! Starting communicators.

use std::ffi::c_int;
use std::ptr::null;

use comm_lib::{Backend, Communicator, Config, Result, UniqueId};

use crate::group::with_start;
use crate::handle::{Comm, Handle, natural, output, timeout_of};
use crate::options::{Options, RawConfig};
use crate::status::{Status, answer, guarded, invalid};

/// `ncclUniqueId`.
#[repr(C)]
pub struct RawId(pub [u8; UniqueId::BYTES]);

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut RawId) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { answer("ncclGetUniqueId", id, || Ok(RawId(UniqueId::new()?.to_bytes()))) }
}

/// `prepare` gives the id, the settings, and whether the call must not block.
unsafe fn init_rank(
    name: &str,
    comm: *mut Comm,
    (size, rank): (c_int, c_int),
    prepare: impl FnOnce() -> Result<(UniqueId, Config, bool)>,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        with_start(name, comm, |jobs| {
            let (rank, size) = (natural(rank, "rank")?, natural(size, "number of ranks")?);
            Communicator::validate_rank(rank, size)?;
            let (id, mut config, is_non_blocking) = prepare()?;
            let handle = Handle::new(is_non_blocking);
            config.abort_handle = Some(handle.abort_handle.clone());
            jobs.joins.push((handle.clone(), (id, rank, size, config.on_current_device())));
            Ok(Some(handle))
        })
    }
}

unsafe fn with_settings(id: &RawId, given: *const RawConfig) -> Result<(UniqueId, Config, bool)> {
    // SAFETY: the crate's conditions.
    let (id, config, options) =
        (UniqueId::from_bytes(&id.0)?, Config::from_env()?, unsafe { Options::read(given) }?);
    Ok((id, options.applied_to(config), options.is_non_blocking))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    size: c_int,
    id: RawId,
    rank: c_int,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { init_rank("ncclCommInitRank", comm, (size, rank), || with_settings(&id, null())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut Comm,
    size: c_int,
    id: RawId,
    rank: c_int,
    config: *const RawConfig,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        init_rank("ncclCommInitRankConfig", comm, (size, rank), || with_settings(&id, config))
    }
}

/// One meeting point is enough for so few ranks. Rank `i` closes that of id `i`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: *mut Comm,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const RawId,
    config: *const RawConfig,
) -> Status {
    let prepare = || {
        if ids.is_null() || !(1..=size).contains(&id_count) {
            return Err(invalid(format!("{size} ranks need a list of 1 to {size} ids")));
        }
        // SAFETY: the list has `id_count` entries.
        let ids = unsafe { std::slice::from_raw_parts(ids, id_count as usize) };
        if let Some(spare) = ids.get(rank as usize).filter(|own| own.0 != ids[0].0) {
            // Its maker may have ended it by exiting.
            let _ = UniqueId::from_bytes(&spare.0)?.discard();
        }
        // SAFETY: the crate's conditions.
        unsafe { with_settings(&ids[0], config) }
    };
    // SAFETY: the crate's conditions.
    unsafe { init_rank("ncclCommInitRankScalable", comm, (size, rank), prepare) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommInitRankHost(
    comm: *mut Comm,
    size: c_int,
    id: RawId,
    rank: c_int,
    timeout_seconds: f64,
) -> Status {
    let prepare = || {
        let mut config = Config::from_env_on(Backend::Host)?;
        config.timeout = timeout_of(timeout_seconds)?;
        Ok((UniqueId::from_bytes(&id.0)?, config, false))
    };
    // SAFETY: the crate's conditions.
    unsafe { init_rank("commlibCommInitRankHost", comm, (size, rank), prepare) }
}

fn usual_config() -> Result<Config> {
    Config::from_env().map(|config| Options::default().applied_to(config))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommInitFromLauncher(comm: *mut Comm) -> Status {
    let join = || Communicator::from_launcher(&usual_config()?).map(Handle::export);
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
        let (comms, common) = (output(comms)?, usual_config()?);
        let config_of = |rank| {
            let mut config = common.clone();
            // SAFETY: a list that is not null has `size` entries.
            let listed = (!devices.is_null()).then(|| unsafe { devices.add(rank).read() });
            config.device = Some(listed.map_or(Ok(rank), |device| natural(device, "device"))?);
            Ok(config)
        };
        let size = natural(size, "number of ranks")?;
        Communicator::validate_rank(0, size)?;
        let configs = (0..size).map(config_of).collect::<Result<Vec<_>>>()?;
        for (rank, comm) in Communicator::join_all(&configs)?.into_iter().enumerate() {
            // SAFETY: `comms` has room for `size` handles.
            unsafe { comms.add(rank).write(Handle::export(comm)) };
        }
        Ok(())
    })
}
