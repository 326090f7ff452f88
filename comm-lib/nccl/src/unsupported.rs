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
    DEVICE_SIDE => ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties ncclWinGetUserPtr;
    "one-sided calls" => ncclPutSignal ncclSignal ncclWaitSignal;
    "growing and revoking; abort or shrink, and start a new communicator" =>
        ncclCommGrow ncclCommGetUniqueId ncclCommRevoke;
    "suspending" => ncclCommSuspend ncclCommResume ncclCommMemStats;
    "options for a single call; use the function without Config" =>
        ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig
        ncclReduceScatterConfig ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig;
    "encryption" => ncclSetEncryption;
    "NCCL's parameters" =>
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamDumpAll
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetAllParameterKeys
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

/// `ncclTeam_t`.
#[repr(C)]
struct Team([c_int; 3]);

/// An empty team is how it fails in NCCL.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa() -> Team {
    refuse("ncclTeamLsa", DEVICE_SIDE);
    Team([0; 3])
}
