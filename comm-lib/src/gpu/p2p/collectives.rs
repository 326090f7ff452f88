//! Turns a collective into launches.

use super::P2p;
use crate::collective::{PRE_MULTIPLIED_SUM, Pattern};
use crate::gpu::device::Kernel;
use crate::gpu::launch::Round;
use crate::gpu::layout::{
    ALL_PHASES, CollectiveArgs, Copy2d, END, POST, RankRange, StageArgs, WORK,
};
use crate::gpu::stream::{Stream, StreamCall};
use crate::tuning::gpu::{Grid, Path, STAGING_BYTES};
use crate::types::Protocol;
use crate::{Call, DataType, Factor, ReduceOp, Result, log};

/// With up to nine launches each, these fill under a third of the driver's queue for a stream.
const PIECES_IN_A_ROUND: usize = 32;

/// The strides of [`CollectiveArgs`], for blocks that are `block` bytes apart.
fn strides(pattern: Pattern, block: usize) -> (u64, u64) {
    (u64::from(pattern.scatters) * block as u64, u64::from(pattern.gathers) * block as u64)
}

/// How the kernel for one piece of a collective is launched.
struct Launch<'a> {
    stream: &'a Stream<'a>,
    kernel: &'a Kernel<CollectiveArgs>,
    grid: Grid,
    protocol: Protocol,
}

impl P2p {
    /// Launches one round of a call's pieces.
    pub fn launch_collective(
        &self,
        stream: &Stream,
        call: &StreamCall,
        round: usize,
    ) -> Result<Round> {
        let (pattern, planner) =
            (call.operation.pattern(), self.planner.limited_to(call.max_blocks));
        let protocol = planner.protocol(call.operation, call.bytes());
        if round == 0 {
            log::route(call, self.dev_comm.rank as usize, protocol, self.route_name());
        }
        let kernel =
            self.kernels.collective(protocol, call.operation.reduction().map(|_| call.datatype));
        let whole = self.arguments(call, pattern);
        let is_staged = protocol == Protocol::Simple && self.planner.path == Path::Staged;
        let rows =
            if pattern.scatters || pattern.gathers { self.dev_comm.ranks as usize } else { 1 };
        let longest = match protocol {
            Protocol::Simple if is_staged => STAGING_BYTES / rows.next_power_of_two(),
            Protocol::Ll | Protocol::Ll128 if self.wait_flag.is_some() => {
                planner.bytes_per_epoch(protocol)
            }
            _ => usize::MAX,
        };
        let mut pieces = call.pieces(longest).skip(round * PIECES_IN_A_ROUND);
        let mut launches = 0;
        for piece in pieces.by_ref().take(PIECES_IN_A_ROUND) {
            launches += if self.wait_flag.is_some() { 7 } else { 1 } + 2 * usize::from(is_staged);
            let grid = planner.collective_grid(protocol, pattern, piece.len());
            let args = CollectiveArgs {
                send: whole.send + piece.start as u64,
                recv: whole.recv + piece.start as u64,
                bytes: piece.len() as u64,
                ends_call: (piece.end == call.bytes()).into(),
                ..whole
            };
            let launch = &Launch { stream, kernel, grid, protocol };
            match is_staged {
                true => self.launch_staged(launch, call, args),
                false => self.launch_phases(launch, args),
            }?;
        }
        Ok(Round { launches, is_last: pieces.next().is_none() })
    }

    fn arguments(&self, call: &Call, pattern: Pattern) -> CollectiveArgs {
        let all = RankRange { first: 0, count: self.dev_comm.ranks };
        let ranks = |only: Option<usize>| {
            only.map_or(all, |rank| RankRange { first: rank as u32, count: 1 })
        };
        let (send_stride, recv_stride) = strides(pattern, call.bytes());
        CollectiveArgs {
            comm: self.dev_comm,
            send: call.send.addr() as u64,
            recv: call.recv.addr() as u64,
            bytes: call.bytes() as u64,
            send_stride,
            recv_stride,
            signature: call.signature().0,
            ignored_bits: call.signature().ignored_bits(),
            factor: match call.factor {
                None if call.operation.reduction() == Some(ReduceOp::Avg) => {
                    let scale = call.datatype.average_scale(self.dev_comm.ranks as usize);
                    match call.datatype {
                        DataType::Float64 => scale.to_bits(),
                        _ => (scale as f32).to_bits().into(),
                    }
                }
                None => 0,
                Some(Factor::Value(bytes)) => u64::from_le_bytes(bytes),
                Some(Factor::At(address)) => address.addr() as u64,
            },
            senders: ranks(pattern.only_sender),
            receivers: ranks(pattern.only_receiver),
            op: match call.factor {
                Some(_) => PRE_MULTIPLIED_SUM,
                None => call.operation.reduction().map_or(0, |op| op as u32),
            },
            factor_is_address: matches!(call.factor, Some(Factor::At(_))).into(),
            phases: ALL_PHASES,
            ends_call: 1,
        }
    }

    fn launch_phases(&self, launch: &Launch, mut args: CollectiveArgs) -> Result<()> {
        let Launch { stream, kernel, grid, protocol } = *launch;
        let launches: &[u32] = match (self.wait_flag, protocol) {
            (None, _) => &[ALL_PHASES],
            (Some(_), Protocol::Simple) => &[POST, WORK, END],
            (Some(_), _) => &[POST, WORK | END],
        };
        for &phases in launches {
            args.phases = phases;
            self.launch(stream, kernel, grid, &args)?;
            if phases & END == 0 {
                let arm = &self.kernels.arm_collective_wait;
                self.arm_and_wait(stream, arm, self.planner.warp, &args)?;
            }
        }
        Ok(())
    }

    /// Runs a piece in place in the staging buffers, between a copy in and a copy out.
    fn launch_staged(&self, launch: &Launch, call: &Call, piece: CollectiveArgs) -> Result<()> {
        let (rank, pattern, bytes) =
            (self.dev_comm.rank as usize, call.operation.pattern(), piece.bytes as usize);
        let (blocks_in, blocks_out) = call.operation.blocks(rank, self.dev_comm.ranks as usize);
        let stride = bytes.next_multiple_of(128);
        let offset = |is_own_block: bool| {
            (self.offsets.staging + usize::from(is_own_block) * rank * stride) as u64
        };
        let (send, recv) = (
            offset(pattern.gathers && !pattern.scatters),
            offset(pattern.scatters && !pattern.gathers),
        );
        let (send_stride, recv_stride) = strides(pattern, stride);
        let arena = self.dev_comm.arenas[rank];
        let (stream, grid) = (launch.stream, self.planner.copy_grid(bytes));
        let stage = |rows: Copy2d| match rows.bytes * rows.count {
            0 => Ok(()),
            _ => self.launch(stream, &self.kernels.stage, grid, &StageArgs { rows, state: arena }),
        };
        stage(Copy2d::new(piece.send, arena + send, bytes, blocks_in, [call.bytes(), stride]))?;
        let staged = CollectiveArgs { send, recv, send_stride, recv_stride, ..piece };
        self.launch_phases(launch, staged)?;
        stage(Copy2d::new(arena + recv, piece.recv, bytes, blocks_out, [stride, call.bytes()]))
    }
}
