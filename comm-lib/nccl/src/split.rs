//! Splitting, shrinking and growing communicators.

use std::cell::Cell;
use std::ffi::c_int;
use std::num::NonZeroUsize;

use comm_lib::{Config, Result, SplitConfig, UniqueId};

use crate::comm::{Comm, CommHandle};
use crate::config::{CommOptions, ConfigPtr};
use crate::ffi::{Len, List, Out, RawId, export, non_negative, write_result};
use crate::group::{NewComm, submit_new_comm};
use crate::init::ncclCommInitRankConfig;
use crate::jobs::SplitRequest;
use crate::result::{ResultCode, ensure, invalid_argument};

const SPLIT_NOCOLOR: c_int = -1;
const SHRINK_DEFAULT: c_int = 0;
const SHRINK_ABORT: c_int = 1;
/// What an existing rank passes to `ncclCommGrow` as its rank.
const SAME_RANK: c_int = -1;

/// Without a config, the child inherits its parent's options.
fn new_request(parent: CommHandle, child_config: ConfigPtr) -> Result<SplitRequest> {
    let parent = parent.get()?;
    let (backend, mut config) = (parent.for_split()?.backend(), SplitConfig::default());
    let mut is_non_blocking = parent.is_non_blocking;
    if child_config.is_some() {
        let options = CommOptions::read(child_config)?;
        let max_blocks = options.apply(Config::from_env_on(backend)?).max_blocks;
        // `None` would inherit the parent's limit.
        config.max_blocks = max_blocks.or(Some(NonZeroUsize::MAX));
        is_non_blocking = options.is_non_blocking;
    }
    let child = Comm::uninitialized(is_non_blocking);
    config.abort_handle = Some(child.abort_handle.clone());
    Ok(SplitRequest { parent, child, config })
}

export!(
    fn ncclCommSplit(
        comm: CommHandle,
        color: c_int,
        key: c_int,
        child: NewComm,
        config: ConfigPtr,
    ) -> Result<ResultCode> {
        submit_new_comm(child, |jobs| {
            let request = new_request(comm, config)?;
            let color = (color != SPLIT_NOCOLOR).then(|| non_negative(color, "color"));
            let color = color.transpose()?.map(|color| color as u32);
            let child = color.map(|_| request.child.clone());
            jobs.splits.push((request, (color, key)));
            Ok(child)
        })
    }

    fn ncclCommShrink(
        comm: CommHandle,
        excluded: Option<List<c_int>>,
        count: Len,
        child: NewComm,
        config: ConfigPtr,
        flags: c_int,
    ) -> Result<ResultCode> {
        submit_new_comm(child, |jobs| {
            let request = new_request(comm, config)?;
            let is_empty = non_negative(count.get(), "number of excluded ranks")? == 0;
            ensure(is_empty || excluded.is_some(), "the list of excluded ranks is null")?;
            let excluded = excluded.into_iter().flat_map(|list| list.read(count));
            let excluded = excluded.map(|rank| non_negative(rank, "excluded rank"));
            let excluded = excluded.collect::<Result<Vec<_>>>()?;
            // Check the list first: a refused call must not abort the parent.
            request.parent.inner()?.remaining_ranks(&excluded)?;
            match flags {
                SHRINK_DEFAULT => {}
                SHRINK_ABORT => request.parent.inner()?.abort(),
                _ => return Err(invalid_argument(format!("{flags} is not a flag for shrinking"))),
            }
            let child = request.child.clone();
            jobs.shrinks.push((request, excluded));
            Ok(Some(child))
        })
    }

    fn ncclCommGetUniqueId(comm: CommHandle, id: Option<&Out<RawId>>) -> Result<()> {
        write_result(id, || Ok(RawId(comm.get()?.for_split()?.unique_id()?.to_bytes())))
    }

    /// `id` is a `Cell` because it may overlap `grown`.
    fn ncclCommGrow(
        comm: CommHandle,
        size: c_int,
        id: Option<&Cell<RawId>>,
        rank: c_int,
        grown: NewComm,
        config: ConfigPtr,
    ) -> Result<ResultCode> {
        if let Some(id) = id.filter(|_| comm.is_null()) {
            return Ok(ncclCommInitRankConfig(grown, size, id.get(), rank, config));
        }
        submit_new_comm(grown, |jobs| {
            ensure(
                !comm.is_null() && rank == SAME_RANK,
                "an old rank gives its communicator and the rank -1, and a new one the id and its rank",
            )?;
            let request = new_request(comm, config)?;
            let size = non_negative(size, "number of ranks")?;
            request.parent.inner()?.check_can_grow_to(size)?;
            // As in NCCL, an existing rank may pass an id that it never filled in.
            let id = id.and_then(|id| UniqueId::from_bytes(&id.get().0).ok());
            let child = request.child.clone();
            jobs.grows.push((request, (size, id)));
            Ok(Some(child))
        })
    }
);
