//! The functions of NCCL that comm-lib lacks. They are exported so that a program that links them
//! still loads, and gets an error only if it calls one. Their arguments are not read.

use std::ffi::c_int;

use comm_lib::{Error, ErrorKind, Result};

use crate::ffi::export;
use crate::result::guard;

const DEVICE_SIDE: &str = "NCCL's device-side interface";

fn unsupported(feature: &str) -> Result<()> {
    Err(Error::new(ErrorKind::Unsupported, format!("comm-lib does not have {feature}")))
}

macro_rules! unsupported {
    ($($feature:expr => $($name:ident)*;)*) => {$($(
        export!(fn $name() -> Result<()> { unsupported($feature) });
    )*)*};
}

unsupported! {
    DEVICE_SIDE =>
        ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties ncclWinGetUserPtr
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
        ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
        ncclGetPeerDeviceLeInfo ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
        ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    "one-sided calls" => ncclPutSignal ncclSignal ncclWaitSignal;
    "suspending" => ncclCommSuspend ncclCommResume ncclCommMemStats;
    "encryption" => ncclSetEncryption;
    "NCCL's parameters" =>
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamDumpAll
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetAllParameterKeys
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

/// `ncclTeam_t`.
#[repr(C)]
pub struct Team([c_int; 3]);

/// These record the error and return an empty team, no rank or no slots, as NCCL's do on failure.
macro_rules! without_result_code {
    ($($type:ty = $value:expr => $($name:ident)*;)*) => {$($(
        export!(#[unguarded] fn $name() -> $type {
            guard(stringify!($name), || unsupported(DEVICE_SIDE));
            $value
        });
    )*)*};
}

without_result_code! {
    Team = Team([0; 3]) => ncclTeamLsa ncclTeamWorld ncclTeamRail ncclTeamCft ncclTeamCftMultimem;
    c_int = -1 => ncclTeamRankToLsa ncclTeamRankToWorld;
    c_int = 0 => ncclLLA2ACalcSlots;
}
