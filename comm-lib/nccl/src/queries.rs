//! Queries about the library, a communicator and its errors, and the calls that tune or wait.

use std::ffi::{c_char, c_int};

use comm_lib::Result;
use comm_lib::internal::reload_log;

use crate::comm::CommHandle;
use crate::ffi::{Len, Out, OutList, Stream, export, non_null, parse_timeout, write_result};
use crate::result::{ResultCode, guard, last_error, record_error};

/// `NCCL_VERSION_CODE` in `nccl.h`.
const VERSION_CODE: c_int = 23203;

export!(
    fn ncclGetVersion(version: Option<&Out<c_int>>) -> Result<()> {
        write_result(version, || Ok(VERSION_CODE))
    }

    fn ncclCommCount(comm: CommHandle, size: Option<&Out<c_int>>) -> Result<()> {
        write_result(size, || Ok(comm.get()?.for_query()?.size() as c_int))
    }

    fn ncclCommUserRank(comm: CommHandle, rank: Option<&Out<c_int>>) -> Result<()> {
        write_result(rank, || Ok(comm.get()?.for_query()?.rank() as c_int))
    }

    fn ncclCommCuDevice(comm: CommHandle, device: Option<&Out<c_int>>) -> Result<()> {
        write_result(device, || Ok(comm.get()?.for_query()?.device().map_or(-1, |n| n as c_int)))
    }

    fn ncclCommGetAsyncError(comm: CommHandle, code: Option<&Out<ResultCode>>) -> Result<()> {
        let (code, result) = (non_null(code)?, comm.get()?.async_result());
        code.write(result.unwrap_or_else(|error| record_error("an earlier call", &error)));
        Ok(())
    }

    #[no_alias]
    fn commlibCommGetDeadRanks(
        comm: CommHandle,
        ranks: Option<OutList<c_int>>,
        count: Option<&Out<c_int>>,
    ) -> Result<()> {
        let (count, ranks, comm) = (non_null(count)?, non_null(ranks)?, comm.get()?);
        let inner = comm.for_query()?;
        let dead = inner.dead_ranks()?;
        ranks.write(Len::one_per_rank(inner), dead.iter().map(|rank| *rank as c_int));
        count.write(dead.len() as c_int);
        Ok(())
    }

    #[no_alias]
    fn commlibCommSetTimeout(comm: CommHandle, seconds: f64) -> Result<()> {
        comm.get()?.for_query()?.set_timeout(parse_timeout(seconds)?);
        Ok(())
    }

    #[no_alias]
    fn commlibStreamSynchronize(comm: CommHandle, stream: Stream) -> Result<()> {
        stream.synchronize(comm.get()?.for_query()?)
    }

    #[unguarded]
    fn ncclGetLastError(_comm: CommHandle) -> *const c_char {
        last_error()
    }

    #[unguarded]
    fn ncclGetErrorString(code: ResultCode) -> *const c_char {
        code.description().as_ptr()
    }

    #[unguarded]
    fn ncclResetDebugInit() {
        guard("ncclResetDebugInit", || {
            reload_log();
            Ok(())
        });
    }

    #[unguarded]
    #[no_alias]
    fn ncclResetDebugInitInternal() {
        ncclResetDebugInit();
    }
);
