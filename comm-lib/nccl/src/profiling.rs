//! NCCL's profiling interface: each function again, with a `p` before its name. A tool that takes
//! a function's place calls this one to reach the library.

#[cfg(target_arch = "aarch64")]
macro_rules! jump_to {
    ($name:ident) => {
        concat!("b ", stringify!($name))
    };
}

#[cfg(not(target_arch = "aarch64"))]
macro_rules! jump_to {
    ($name:ident) => {
        concat!("jmp ", stringify!($name), "@PLT")
    };
}

/// A jump leaves the arguments as they are. The linker binds it within this library: see build.rs.
macro_rules! aliases {
    ($($name:ident)*) => {$(
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn alias() {
                std::arch::naked_asm!(jump_to!($name))
            }
        };
    )*};
}

aliases! {
    ncclAllGather ncclAllGatherConfig ncclAllReduce ncclAllReduceConfig ncclAlltoAll
    ncclAlltoAllConfig ncclBcast ncclBroadcast ncclBroadcastConfig ncclCommAbort ncclCommCount
    ncclCommCuDevice ncclCommDeregister ncclCommDestroy ncclCommFinalize ncclCommGetAsyncError
    ncclCommGetUniqueId ncclCommGrow ncclCommInitAll ncclCommInitRank ncclCommInitRankConfig
    ncclCommInitRankScalable ncclCommMemStats ncclCommQueryProperties ncclCommRegister
    ncclCommResume ncclCommRevoke ncclCommShrink ncclCommSplit ncclCommSuspend ncclCommUserRank
    ncclCommWindowDeregister ncclCommWindowRegister ncclDevCommCreate ncclDevCommDestroy ncclGather
    ncclGatherConfig ncclGetCftDeviceLeInfo ncclGetErrorString ncclGetLastError
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo
    ncclGetMultimemDevicePointer ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer ncclGetUniqueId
    ncclGetVersion ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
    ncclGinOutboxCreateRequirement ncclGroupEnd ncclGroupSimulateEnd ncclGroupStart
    ncclLLA2ACalcSlots ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement ncclMemAlloc
    ncclMemFree ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys
    ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetI8 ncclParamGetParameter
    ncclParamGetStr ncclParamGetU16 ncclParamGetU32 ncclParamGetU64 ncclParamGetU8 ncclPutSignal
    ncclRecv ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclReduce ncclReduceConfig
    ncclReduceScatter ncclReduceScatterConfig ncclResetDebugInit ncclScatter ncclScatterConfig
    ncclSend ncclSetEncryption ncclSignal ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail
    ncclTeamRankToLsa ncclTeamRankToWorld ncclTeamWorld ncclWaitSignal ncclWinGetUserPtr
}
