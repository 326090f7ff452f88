//! The functions of NCCL that comm-lib lacks. They are exported so that a program that links them
//! starts, and gets an error only if it calls one. Their arguments are not read.

use std::ffi::c_int;

use comm_lib::{Error, ErrorKind};

use crate::status::{Status, guarded};

const DEVICE_SIDE: &str = "NCCL's device-side interface";

fn refuse(name: &str, feature: &str) -> Status {
    let why = format!("comm-lib does not have {feature}");
    guarded(name, || Err::<(), _>(Error::new(ErrorKind::Unsupported, why)))
}

macro_rules! unsupported {
    ($($feature:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            refuse(stringify!($name), $feature)
        }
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
struct Team([c_int; 3]);

/// Those that return no result code give an empty team, or no rank, as NCCL's do when they fail.
macro_rules! without_result_code {
    ($($type:ty = $value:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            refuse(stringify!($name), DEVICE_SIDE);
            $value
        }
    )*)*};
}

without_result_code! {
    Team = Team([0; 3]) => ncclTeamLsa ncclTeamWorld ncclTeamRail ncclTeamCft ncclTeamCftMultimem;
    c_int = -1 => ncclTeamRankToLsa ncclTeamRankToWorld;
    c_int = 0 => ncclLLA2ACalcSlots;
}
