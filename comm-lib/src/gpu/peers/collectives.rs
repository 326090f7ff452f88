//! Turns a collective into launches.

use super::Peers;
use crate::config::choices::Protocol;
use crate::gpu::Round;
use crate::gpu::device::{Kernel, Stream};
use crate::gpu::driver::Grid;
use crate::gpu::kernel_set::Untyped;
use crate::gpu::layout::{Collective, Path, Ranks, Rows, STAGING_BYTES, Stage, phase};
use crate::signature::PRE_MULTIPLIED_SUM;
use crate::{Call, DataType, Factor, Operation, ReduceOp, Result};

/// With up to nine launches each, these fill under a third of the driver's queue for a stream.
const PIECES_IN_A_ROUND: usize = 32;

/// Who gives whom which block.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub only_sender: Option<usize>,
    pub only_receiver: Option<usize>,
    /// The input has a block for each receiver.
    pub deals: bool,
    /// The output has a block for each sender.
    pub collects: bool,
}

impl Pattern {
    pub fn of(operation: Operation) -> Self {
        use Operation::*;
        Self {
            only_sender: if let Broadcast { root } | Scatter { root } = operation {
                Some(root)
            } else {
                None
            },
            only_receiver: if let Reduce { root, .. } | Gather { root } = operation {
                Some(root)
            } else {
                None
            },
            deals: matches!(operation, ReduceScatter { .. } | Scatter { .. } | AllToAll),
            collects: matches!(operation, AllGather | Gather { .. } | AllToAll),
        }
    }

    fn strides(self, block: usize) -> (u64, u64) {
        (u64::from(self.deals) * block as u64, u64::from(self.collects) * block as u64)
    }
}

impl Peers {
    /// Launches one round of a call's pieces.
    ///
    /// # Safety
    /// As for [`Engine::launch`](crate::gpu::Engine::launch).
    pub unsafe fn launch_collective(
        &self,
        stream: &Stream,
        call: &Call,
        round: usize,
    ) -> Result<Round> {
        let (pattern, planner) =
            (Pattern::of(call.operation), self.planner.limited_to(call.max_blocks));
        let protocol = planner.protocol(call.operation, call.bytes());
        if round == 0 {
            call.log(self.team.rank as usize, protocol, self.way());
        }
        let kernel =
            self.kernels.collective(protocol, call.operation.reduction().map(|_| call.datatype));
        let whole = self.arguments(call, pattern);
        let is_staged = protocol == Protocol::Simple && self.planner.path == Path::Staged;
        let rows = if pattern.deals || pattern.collects { self.team.ranks as usize } else { 1 };
        let longest = match protocol {
            Protocol::Simple if is_staged => STAGING_BYTES / rows.next_power_of_two(),
            Protocol::Ll | Protocol::Ll128 if self.bell.is_some() => {
                planner.bytes_in_a_turn(protocol)
            }
            _ => usize::MAX,
        };
        let mut pieces = call.pieces(longest).skip(round * PIECES_IN_A_ROUND);
        let mut launches = 0;
        for piece in pieces.by_ref().take(PIECES_IN_A_ROUND) {
            launches += if self.bell.is_some() { 7 } else { 1 } + 2 * usize::from(is_staged);
            let grid = planner.collective_grid(protocol, pattern, piece.len());
            let args = Collective {
                send: whole.send + piece.start as u64,
                recv: whole.recv + piece.start as u64,
                bytes: piece.len() as u64,
                ends_call: (piece.end == call.bytes()).into(),
                ..whole
            };
            // SAFETY: the piece lies in the caller's buffers, and the arenas outlive the kernels.
            unsafe {
                match is_staged {
                    true => self.launch_staged(stream, kernel, grid, call, args),
                    false => self.launch_phases(stream, kernel, grid, protocol, args),
                }
            }?;
        }
        Ok(Round { launches, is_last: pieces.next().is_none() })
    }

    fn arguments(&self, call: &Call, pattern: Pattern) -> Collective {
        let ranks = |only: Option<usize>| {
            only.map_or(Ranks { first: 0, count: self.team.ranks }, |rank| Ranks {
                first: rank as u32,
                count: 1,
            })
        };
        let (send_stride, recv_stride) = pattern.strides(call.bytes());
        Collective {
            team: self.team,
            send: call.send.addr() as u64,
            recv: call.recv.addr() as u64,
            bytes: call.bytes() as u64,
            send_stride,
            recv_stride,
            signature: call.signature().0,
            free_bits: call.signature().free_bits(),
            factor: match call.factor {
                None if call.operation.reduction() == Some(ReduceOp::Avg) => {
                    let scale = call.datatype.average_scale(self.team.ranks as usize);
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
            phases: phase::ALL,
            ends_call: 1,
        }
    }

    unsafe fn launch_phases(
        &self,
        stream: &Stream,
        kernel: Kernel,
        grid: Grid,
        protocol: Protocol,
        mut args: Collective,
    ) -> Result<()> {
        let launches: &[u32] = match (self.bell, protocol) {
            (None, _) => &[phase::ALL],
            (Some(_), Protocol::Simple) => &[phase::POST, phase::WORK, phase::END],
            (Some(_), _) => &[phase::POST, phase::WORK | phase::END],
        };
        for &phases in launches {
            args.phases = phases;
            // SAFETY: the promise of `launch_collective`'s caller.
            unsafe {
                self.launch(stream, kernel, grid, &args)?;
                if phases & phase::END == 0 {
                    self.gate(stream, Untyped::GateCollective, self.planner.warp, &args)?;
                }
            }
        }
        Ok(())
    }

    /// Runs a piece in place in the staging buffers, between a copy in and a copy out.
    unsafe fn launch_staged(
        &self,
        stream: &Stream,
        kernel: Kernel,
        grid: Grid,
        call: &Call,
        piece: Collective,
    ) -> Result<()> {
        let (rank, pattern, bytes) =
            (self.team.rank as usize, Pattern::of(call.operation), piece.bytes as usize);
        let (blocks_in, blocks_out) = call.operation.blocks(rank, self.team.ranks as usize);
        let stride = bytes.next_multiple_of(128);
        let place = |is_own_block: bool| {
            (self.offsets.staging + usize::from(is_own_block) * rank * stride) as u64
        };
        let (send, recv) =
            (place(pattern.collects && !pattern.deals), place(pattern.deals && !pattern.collects));
        let (send_stride, recv_stride) = pattern.strides(stride);
        let arena = self.team.arenas[rank];
        let stage = |rows: Rows| match rows.bytes * rows.count {
            0 => Ok(()),
            // SAFETY: the rows lie in the caller's buffers and in the staging buffer.
            _ => unsafe {
                self.launch(
                    stream,
                    self.kernels.untyped(Untyped::Stage),
                    self.planner.copy_grid(bytes),
                    &Stage { rows, arena },
                )
            },
        };
        stage(Rows::new(piece.send, arena + send, bytes, blocks_in, [call.bytes(), stride]))?;
        let staged = Collective { send, recv, send_stride, recv_stride, ..piece };
        // SAFETY: every rank's staging buffer holds the piece.
        unsafe { self.launch_phases(stream, kernel, grid, Protocol::Simple, staged) }?;
        stage(Rows::new(arena + recv, piece.recv, bytes, blocks_out, [stride, call.bytes()]))
    }
}
