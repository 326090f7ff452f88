//! Turns a group's sends and receives into launches.

use bytemuck::Zeroable;

use super::P2p;
use crate::gpu::driver::Scheduling;
use crate::gpu::layout::{
    ALL_PHASES, END, MAX_TRANSFERS, POST, PeerQueue, STORED_TRANSFERS, SendRecvArgs,
    StoreTransfersArgs, TABLE_TRANSFERS, Transfer, WORK,
};
use crate::gpu::order::GraphLifetime;
use crate::gpu::stream::{Stream, StreamCall};
use crate::tuning::gpu::{
    Grid, MAX_P2P_RANKS, MAX_THREADS, RECEIVED_BYTES_PER_WARP, SLOTS, WarpCounts,
};
use crate::types::Protocol;
use crate::{Operation, Result, log};

impl P2p {
    /// `calls` are sorted by queue.
    pub fn launch_send_recv(
        &self,
        stream: &Stream,
        calls: &[StreamCall],
        graph: Option<&GraphLifetime>,
    ) -> Result<()> {
        let mut queues: Vec<_> =
            calls.chunk_by(|a, b| a.operation.queue() == b.operation.queue()).collect();
        while !queues.is_empty() {
            // If the table cannot hold all transfers, each queue gets an equal share of it.
            let fits = queues.iter().map(|queue| queue.len()).sum::<usize>() <= TABLE_TRANSFERS;
            let depth = TABLE_TRANSFERS / if fits { 1 } else { queues.len() };
            let batch =
                queues.iter_mut().flat_map(|queue| queue.split_off(..queue.len().min(depth)));
            let (mut args, transfers, grid) = self.arrange(batch, graph);
            match args.transfers.get_mut(..transfers.len()) {
                Some(inline) => inline.copy_from_slice(&transfers),
                None => args.table = self.store_in_table(stream, &transfers)?,
            }
            self.launch_batch(stream, args, &transfers, grid)?;
            queues.retain(|queue| !queue.is_empty());
        }
        Ok(())
    }

    /// Kernels write the table from their arguments, so the write is in stream order and replays in
    /// a graph.
    fn store_in_table(&self, stream: &Stream, transfers: &[Transfer]) -> Result<u64> {
        let table = self.dev_comm.arenas[self.rank()] + self.offsets.table as u64;
        let grid =
            Grid { blocks: 1, threads: STORED_TRANSFERS.next_multiple_of(self.planner.warp) };
        let mut part =
            StoreTransfersArgs { to: table, count: 0, transfers: [Zeroable::zeroed(); _] };
        for stored in transfers.chunks(STORED_TRANSFERS) {
            part.count = stored.len() as u64;
            part.transfers[..stored.len()].copy_from_slice(stored);
            stream.launch(&self.kernels.store_transfers, grid, Scheduling::default(), &part)?;
            part.to += size_of_val(stored) as u64;
        }
        Ok(table)
    }

    fn arrange<'a>(
        &self,
        queues: impl Iterator<Item = &'a [StreamCall]>,
        graph: Option<&GraphLifetime>,
    ) -> (SendRecvArgs, Vec<Transfer>, Grid) {
        let mut args =
            SendRecvArgs { comm: self.dev_comm, phases: ALL_PHASES, ..Zeroable::zeroed() };
        let mut transfers = Vec::with_capacity(MAX_P2P_RANKS);
        let (mut needed_warps, mut usable_warps) = (WarpCounts::new(), WarpCounts::new());
        for (queue, calls) in args.queues.iter_mut().zip(queues) {
            let is_receive = matches!(calls[0].operation, Operation::Recv { .. });
            let index =
                calls[0].operation.peer().unwrap_or(0) + usize::from(is_receive) * MAX_P2P_RANKS;
            *queue = PeerQueue {
                index: index as u16,
                first_transfer: transfers.len() as u16,
                transfers: calls.len() as u16,
                ..*queue
            };
            let (mut needs, mut can_use) = (1, 1);
            for call in calls {
                let transfer = self.transfer(call, graph);
                if transfer.is_shared == 0 {
                    needs = needs.max(chunks(&transfer).min(SLOTS));
                }
                if is_receive && transfer.protocol == Protocol::Simple as u16 {
                    can_use = can_use.max(call.bytes().div_ceil(RECEIVED_BYTES_PER_WARP));
                }
                transfers.push(transfer);
            }
            needed_warps.push(needs);
            usable_warps.push(can_use);
        }
        let (warps, grid) = self.planner.allot_warps(&needed_warps, &usable_warps);
        let mut first_warp = 0;
        for (queue, warps) in args.queues.iter_mut().zip(&warps) {
            (queue.first_warp, queue.warps) = (first_warp, *warps as u16);
            first_warp += queue.warps;
        }
        args.queue_count = warps.len() as u32;
        (args, transfers, grid)
    }

    fn transfer(&self, call: &StreamCall, graph: Option<&GraphLifetime>) -> Transfer {
        let (protocol, bytes) =
            (self.planner.protocol(call.operation, call.bytes()), call.bytes() as u64);
        let is_receive = matches!(call.operation, Operation::Recv { .. });
        let address = if is_receive { call.recv.addr() } else { call.send.addr() } as u64;
        let in_receiver = match (call.operation, protocol, &self.registry) {
            // With stream waits, waiting for the receiver would cost more than a copy into its ring.
            (Operation::Send { peer }, Protocol::Simple, Some(registry))
                if self.wait_flag.is_none() =>
            {
                registry
                    .locate(address..address + bytes, graph)
                    .and_then(|addresses| addresses[peer])
            }
            _ => None,
        };
        log::route(call, self.rank(), protocol, self.route_name_for(in_receiver.is_some()));
        Transfer {
            address: in_receiver.unwrap_or(address),
            bytes,
            signature: call.signature().word,
            chunk_bytes: self.planner.chunk_bytes(protocol, call.bytes()) as u32,
            protocol: protocol as u16,
            is_shared: in_receiver.is_some().into(),
        }
    }

    /// With stream waits, launches that move what they can without spinning come first. Each wait
    /// ends when a message, or a full ring of one, can move. So the last launch should find the
    /// rest ready.
    fn launch_batch(
        &self,
        stream: &Stream,
        mut args: SendRecvArgs,
        transfers: &[Transfer],
        grid: Grid,
    ) -> Result<()> {
        let kernel = &self.kernels.send_recv;
        if self.wait_flag.is_none() {
            // The kernel reads its transfers before it waits for its predecessor, so it must not
            // overlap the kernel that writes the table.
            let overlaps_previous = self.scheduling.overlaps_previous && args.table == 0;
            return stream.launch(
                kernel,
                grid,
                Scheduling { overlaps_previous, ..self.scheduling },
                &args,
            );
        }
        // A stream wait for each of very many messages would fill the driver's queue. Above the
        // cap, the last launch may spin.
        let refills: usize =
            transfers.iter().map(|transfer| chunks(transfer).div_ceil(SLOTS) - 1).sum();
        let stream_waits = transfers.len().min(MAX_TRANSFERS) + refills;
        for round in 0..stream_waits {
            args.phases = if round == 0 { POST } else { WORK };
            self.launch(stream, kernel, grid, &args)?;
            self.arm_and_wait(stream, &self.kernels.arm_send_recv_wait, MAX_THREADS, &args)?;
        }
        args.phases = END;
        self.launch(stream, kernel, grid, &args)?;
        self.launch(
            stream,
            &self.kernels.arm_send_recv_wait,
            Grid { blocks: 1, threads: self.planner.warp },
            &args,
        )
    }
}

fn chunks(transfer: &Transfer) -> usize {
    match transfer.chunk_bytes {
        0 => 1,
        each => transfer.bytes.div_ceil(each.into()).max(1) as usize,
    }
}
