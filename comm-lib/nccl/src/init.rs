//! Unique ids, and the init of new communicators.

use std::ffi::c_int;

use comm_lib::{Backend, Communicator, Config, Result, UniqueId};

use crate::comm::{Comm, OwnedCommHandle};
use crate::config::{CommOptions, ConfigPtr};
use crate::ffi::{Len, List, Out, OutList, RawId, export};
use crate::ffi::{non_negative, non_null, parse_timeout, write_result};
use crate::group::{NewComm, submit_new_comm};
use crate::result::{ResultCode, invalid_argument};

/// Queues one rank's init. `settings` returns the id, the config, and whether it is non-blocking.
fn init_rank(
    result: NewComm,
    size: c_int,
    rank: c_int,
    settings: impl FnOnce() -> Result<(UniqueId, Config, bool)>,
) -> Result<ResultCode> {
    submit_new_comm(result, |jobs| {
        let (rank, size) = (non_negative(rank, "rank")?, non_negative(size, "number of ranks")?);
        Communicator::validate_rank(rank, size)?;
        let (id, mut config, is_non_blocking) = settings()?;
        let comm = Comm::uninitialized(is_non_blocking);
        config.abort_handle = Some(comm.abort_handle.clone());
        jobs.inits.push((comm.clone(), (id, rank, size, config.on_current_device())));
        Ok(Some(comm))
    })
}

fn read_settings(id: &RawId, config: ConfigPtr) -> Result<(UniqueId, Config, bool)> {
    let (id, from_env) = (UniqueId::from_bytes(&id.0)?, Config::from_env()?);
    let options = CommOptions::read(config)?;
    Ok((id, options.apply(from_env), options.is_non_blocking))
}

fn default_config() -> Result<Config> {
    Ok(CommOptions::default().apply(Config::from_env()?))
}

export!(
    fn ncclGetUniqueId(id: Option<&Out<RawId>>) -> Result<()> {
        write_result(id, || Ok(RawId(UniqueId::new()?.to_bytes())))
    }

    fn ncclCommInitRank(comm: NewComm, size: c_int, id: RawId, rank: c_int) -> Result<ResultCode> {
        init_rank(comm, size, rank, || read_settings(&id, None))
    }

    fn ncclCommInitRankConfig(
        comm: NewComm,
        size: c_int,
        id: RawId,
        rank: c_int,
        config: ConfigPtr,
    ) -> Result<ResultCode> {
        init_rank(comm, size, rank, || read_settings(&id, config))
    }

    fn ncclCommInitRankScalable(
        comm: NewComm,
        size: c_int,
        rank: c_int,
        id_count: Len,
        ids: Option<List<RawId>>,
        config: ConfigPtr,
    ) -> Result<ResultCode> {
        init_rank(comm, size, rank, || {
            let message = || format!("{size} ranks need a list of 1 to {size} ids");
            let ids = ids.filter(|_| (1..=size).contains(&id_count.get()));
            let ids: Vec<_> =
                ids.ok_or_else(|| invalid_argument(message()))?.read(id_count).collect();
            let (first, config, is_non_blocking) = read_settings(&ids[0], config)?;
            let ids = ids.iter().map(|id| UniqueId::from_bytes(&id.0));
            let config =
                config.with_ids(&ids.collect::<Result<Vec<_>>>()?, rank as usize, size as usize);
            Ok((first, config, is_non_blocking))
        })
    }

    fn ncclCommInitAll(
        comms: Option<OutList<OwnedCommHandle>>,
        len: Len,
        devices: Option<List<c_int>>,
    ) -> Result<()> {
        let (comms, config) = (non_null(comms)?, default_config()?);
        let size = non_negative(len.get(), "number of ranks")?;
        Communicator::validate_rank(0, size)?;
        let mut devices = devices.map(|devices| devices.read(len));
        let mut configs = vec![config; size];
        for (rank, config) in configs.iter_mut().enumerate() {
            let listed = devices.as_mut().and_then(Iterator::next);
            config.device = Some(listed.map_or(Ok(rank), |device| non_negative(device, "device"))?);
        }
        comms.write(len, Communicator::join_all(&configs)?.into_iter().map(Comm::new_handle));
        Ok(())
    }

    #[no_alias]
    fn commlibCommInitRankHost(
        comm: NewComm,
        size: c_int,
        id: RawId,
        rank: c_int,
        timeout_seconds: f64,
    ) -> Result<ResultCode> {
        init_rank(comm, size, rank, || {
            let mut config = Config::from_env_on(Backend::Host)?;
            config.timeout = parse_timeout(timeout_seconds)?;
            Ok((UniqueId::from_bytes(&id.0)?, config, false))
        })
    }

    #[no_alias]
    fn commlibCommInitFromLauncher(comm: NewComm) -> Result<()> {
        write_result(comm, || Communicator::from_launcher(&default_config()?).map(Comm::new_handle))
    }
);
