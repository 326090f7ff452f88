//! Turns a collective into launches.

use bytemuck::Zeroable;

use super::P2p;
use crate::collective::PRE_MULTIPLIED_SUM;
use crate::gpu::driver::Scheduling;
use crate::gpu::launch::Batch;
use crate::gpu::layout::{ALL_PHASES, CollectiveArgs, END, POST, RankRange, SimpleArgs, WORK};
use crate::gpu::order::GraphLifetime;
use crate::gpu::stream::{Stream, StreamCall};
use crate::tuning::gpu::{Grid, Planner};
use crate::tuning::pipeline::LAG;
use crate::types::Protocol;
use crate::{Call, DataType, Factor, ReduceOp, Result, log};

/// With up to four entries each, these fill under a third of the driver's queue for a stream.
const LAUNCHES_IN_A_BATCH: usize = 64;

impl P2p {
    /// Queues one batch of a call's launches. Only a long call with stream waits has several.
    pub fn launch_collective(
        &self,
        stream: &Stream,
        call: &StreamCall,
        graph: Option<&GraphLifetime>,
        batch: usize,
    ) -> Result<Batch> {
        let planner = self.planner.limited_to(call.max_blocks);
        match planner.protocol(call.operation, call.bytes()) {
            Protocol::Simple => self.launch_simple(stream, call, &planner, graph, batch),
            protocol => self.launch_ll(stream, call, &planner, protocol, batch),
        }
    }

    fn launch_ll(
        &self,
        stream: &Stream,
        call: &Call,
        planner: &Planner,
        protocol: Protocol,
        batch: usize,
    ) -> Result<Batch> {
        if batch == 0 {
            log::route(call, self.rank(), protocol, self.route_name());
        }
        let (kernel, whole) =
            (self.kernels.collectives(call).with_flags(protocol), self.arguments(call));
        let grid = |bytes| planner.collective_grid(protocol, call.operation.pattern(), bytes);
        if self.wait_flag.is_none() {
            self.launch(stream, kernel, grid(call.bytes()), &whole)?;
            return Ok(Batch { launches: 1, is_last: true });
        }
        let (mut launches, most) = (0, LAUNCHES_IN_A_BATCH / 2);
        let mut pieces = call.pieces(planner.bytes_per_epoch(protocol)).skip(batch * most);
        for piece in pieces.by_ref().take(most) {
            let args = CollectiveArgs {
                send: whole.send + piece.start as u64,
                recv: whole.recv + piece.start as u64,
                bytes: piece.len() as u64,
                ends_call: (piece.end == call.bytes()).into(),
                phases: POST,
                ..whole
            };
            self.launch(stream, kernel, grid(piece.len()), &args)?;
            self.wait_on_stream(stream, &args)?;
            self.launch(
                stream,
                kernel,
                grid(piece.len()),
                &CollectiveArgs { phases: WORK | END, ..args },
            )?;
            launches += 7;
        }
        Ok(Batch { launches, is_last: pieces.next().is_none() })
    }

    fn launch_simple(
        &self,
        stream: &Stream,
        call: &Call,
        planner: &Planner,
        graph: Option<&GraphLifetime>,
        batch: usize,
    ) -> Result<Batch> {
        let (kernel, pattern) = (&self.kernels.collectives(call).simple, call.operation.pattern());
        let grid = planner.collective_grid(Protocol::Simple, pattern, call.bytes());
        let mut args = SimpleArgs {
            call: self.arguments(call),
            deals_tiles: planner.deals_tiles(pattern, call.bytes(), grid).into(),
            is_on_one_gpu: self.is_on_one_gpu.into(),
            ..Zeroable::zeroed()
        };
        let mut rounds = 0;
        if let Some(slots) = planner.slots() {
            let plan = slots.plan(pattern, call.bytes(), grid.blocks);
            args.owners = RankRange { first: plan.first_owner as u32, count: plan.owners as u32 };
            (args.piece_bytes, args.steps) = (plan.piece_bytes as u32, plan.steps as u32);
            (args.slots_offset, args.slot_bytes) =
                (self.offsets.pipeline as u32, slots.bytes as u32);
            args.is_shared = self.share_buffers(call, graph, &mut args).is_some().into();
            rounds = plan.rounds();
        }
        if batch == 0 {
            log::route(
                call,
                self.rank(),
                Protocol::Simple,
                self.route_name_for(args.is_shared != 0),
            );
        }
        if self.wait_flag.is_none() {
            let awaits_first =
                args.is_shared == 0 && planner.awaits_peers_first(pattern, call.bytes());
            if awaits_first {
                let one_warp = Grid { blocks: 1, threads: planner.warp };
                self.launch(stream, &self.kernels.await_peers, one_warp, &args.call)?;
            }
            let overlaps_previous = self.scheduling.overlaps_previous && !awaits_first;
            stream.launch(
                kernel,
                grid,
                Scheduling { overlaps_previous, ..self.scheduling },
                &args,
            )?;
            return Ok(Batch { launches: 1 + usize::from(awaits_first), is_last: true });
        }
        let phases = [POST, WORK, END];
        let (first, total) = (batch * LAUNCHES_IN_A_BATCH, rounds.div_ceil(LAG).max(phases.len()));
        let launches = first..total.min(first + LAUNCHES_IN_A_BATCH);
        for launch in launches.clone() {
            if launch > 0 {
                self.wait_on_stream(stream, &args.call)?;
            }
            (args.launch, args.call.phases) = (launch as u32, phases[launch.min(2)]);
            self.launch(stream, kernel, grid, &args)?;
        }
        Ok(Batch { launches: 4 * launches.len(), is_last: launches.end == total })
    }

    fn wait_on_stream(&self, stream: &Stream, args: &CollectiveArgs) -> Result<()> {
        self.arm_and_wait(stream, &self.kernels.arm_collective_wait, self.planner.warp, args)
    }

    /// Fills in the peers' addresses for this rank's buffers, if every peer has both.
    fn share_buffers(
        &self,
        call: &Call,
        graph: Option<&GraphLifetime>,
        args: &mut SimpleArgs,
    ) -> Option<()> {
        let (registry, ranks) = (self.registry.as_ref()?, self.dev_comm.ranks as usize);
        let (blocks_in, blocks_out) = call.operation.blocks(self.rank(), ranks);
        let buffers = [
            (args.call.send, blocks_in * call.bytes(), &mut args.send_in_peers),
            (args.call.recv, blocks_out * call.bytes(), &mut args.recv_in_peers),
        ];
        for (start, bytes, in_peers) in buffers.into_iter().filter(|(_, bytes, _)| *bytes > 0) {
            let addresses = registry.locate(start..start + bytes as u64, graph)?;
            (0..ranks)
                .try_for_each(|peer| addresses[peer].map(|address| in_peers[peer] = address))?;
        }
        Some(())
    }

    fn arguments(&self, call: &Call) -> CollectiveArgs {
        let (pattern, bytes) = (call.operation.pattern(), call.bytes() as u64);
        let all = RankRange { first: 0, count: self.dev_comm.ranks };
        let ranks = |only: Option<usize>| {
            only.map_or(all, |rank| RankRange { first: rank as u32, count: 1 })
        };
        CollectiveArgs {
            comm: self.dev_comm,
            send: call.send.addr() as u64,
            recv: call.recv.addr() as u64,
            bytes,
            send_stride: u64::from(pattern.scatters) * bytes,
            recv_stride: u64::from(pattern.gathers) * bytes,
            signature: call.signature().word,
            ignored_bits: call.signature().ignored_bits(),
            factor: match call.factor {
                None if call.operation.reduction() == Some(ReduceOp::Avg) => {
                    // Narrower floats are accumulated in float32.
                    let scale = DataType::Float32.average_scale(self.dev_comm.ranks as usize);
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
}
