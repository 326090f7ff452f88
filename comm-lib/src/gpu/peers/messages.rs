//! Turns a group's sends and receives into launches.

use bytemuck::Zeroable;

use super::Peers;
use crate::config::choices::Protocol;
use crate::gpu::device::Stream;
use crate::gpu::driver::Grid;
use crate::gpu::kernel_set::Untyped;
use crate::gpu::layout::{
    Lane, MAX_RANKS, MAX_THREADS, MAX_TRANSFERS, Messages, Path, SLOTS, STORED_TRANSFERS,
    TABLE_TRANSFERS, TablePart, Transfer, phase,
};
use crate::{Call, Operation, Result};

/// What a warp copies straight from a sender's buffer before another is worth having.
const BYTES_PER_BORROWER: usize = 4 << 10;

impl Peers {
    /// `calls` are sorted by lane.
    ///
    /// # Safety
    /// As for [`Engine::launch`](crate::gpu::Engine::launch).
    pub unsafe fn launch_messages(&self, stream: &Stream, calls: &[Call]) -> Result<()> {
        let mut lanes: Vec<_> =
            calls.chunk_by(|a, b| a.operation.lane() == b.operation.lane()).collect();
        while !lanes.is_empty() {
            // If the table cannot hold them all, it has an equal share of each lane.
            let fits = lanes.iter().map(|lane| lane.len()).sum::<usize>() <= TABLE_TRANSFERS;
            let depth = TABLE_TRANSFERS / if fits { 1 } else { lanes.len() };
            let batch = lanes.iter_mut().flat_map(|lane| lane.split_off(..lane.len().min(depth)));
            let (mut args, transfers, grid) = self.arrange(batch);
            // SAFETY: the caller's promise.
            unsafe {
                match args.transfers.get_mut(..transfers.len()) {
                    Some(inline) => inline.copy_from_slice(&transfers),
                    None => args.table = self.store_in_table(stream, &transfers)?,
                }
                self.launch_batch(stream, args, &transfers, grid)?;
            }
            lanes.retain(|lane| !lane.is_empty());
        }
        Ok(())
    }

    /// Kernels write it from their arguments, so it is in the stream's order and replays in a graph.
    fn store_in_table(&self, stream: &Stream, transfers: &[Transfer]) -> Result<u64> {
        let table = self.team.arenas[self.team.rank as usize] + self.offsets.table as u64;
        let grid =
            Grid { blocks: 1, threads: STORED_TRANSFERS.next_multiple_of(self.planner.warp) };
        let mut part = TablePart { to: table, count: 0, transfers: [Zeroable::zeroed(); _] };
        for stored in transfers.chunks(STORED_TRANSFERS) {
            part.count = stored.len() as u64;
            part.transfers[..stored.len()].copy_from_slice(stored);
            // SAFETY: the table holds a batch, and the arena outlives the kernel.
            unsafe {
                stream.launch(self.kernels.untyped(Untyped::StoreTransfers), grid, false, &part)
            }?;
            part.to += size_of_val(stored) as u64;
        }
        Ok(table)
    }

    fn arrange<'a>(
        &self,
        lanes: impl Iterator<Item = &'a [Call]>,
    ) -> (Messages, Vec<Transfer>, Grid) {
        let mut args = Messages { team: self.team, phases: phase::ALL, ..Zeroable::zeroed() };
        let (mut transfers, mut wishes) =
            (Vec::with_capacity(MAX_RANKS), Vec::with_capacity(MAX_TRANSFERS));
        for (lane, calls) in args.lanes.iter_mut().zip(lanes) {
            let is_receive = matches!(calls[0].operation, Operation::Recv { .. });
            let index =
                calls[0].operation.peer().unwrap_or(0) + usize::from(is_receive) * MAX_RANKS;
            *lane = Lane {
                index: index as u16,
                first_transfer: transfers.len() as u16,
                transfers: calls.len() as u16,
                ..*lane
            };
            let mut wish = 1;
            for call in calls {
                let protocol = self.planner.protocol(call.operation, call.bytes());
                call.log(self.team.rank as usize, protocol, self.way());
                let transfer = Transfer {
                    address: if is_receive { call.recv.addr() } else { call.send.addr() } as u64,
                    bytes: call.bytes() as u64,
                    signature: call.signature().0,
                    chunk_bytes: self.planner.chunk_bytes(
                        protocol,
                        call.bytes(),
                        self.offsets.chunk_bytes,
                    ) as u32,
                    protocol: protocol as u32,
                };
                let borrows =
                    is_receive && protocol == Protocol::Simple && self.planner.path == Path::Direct;
                wish = wish.max(if borrows {
                    call.bytes().div_ceil(BYTES_PER_BORROWER)
                } else {
                    chunks(&transfer).min(SLOTS)
                });
                transfers.push(transfer);
            }
            wishes.push(wish);
        }
        let grid = self.planner.share_warps(&mut wishes);
        let mut first_worker = 0;
        for (lane, workers) in args.lanes.iter_mut().zip(&wishes) {
            (lane.first_worker, lane.workers) = (first_worker, *workers as u16);
            first_worker += lane.workers;
        }
        args.lane_count = wishes.len() as u32;
        (args, transfers, grid)
    }

    /// With gates, launches that do what they can without waiting come first. Each gate opens for
    /// a message or a ring full of one, so the last launch should find all that is left in place.
    unsafe fn launch_batch(
        &self,
        stream: &Stream,
        mut args: Messages,
        transfers: &[Transfer],
        grid: Grid,
    ) -> Result<()> {
        let kernel = self.kernels.untyped(Untyped::PassMessages);
        // SAFETY: the promise of `launch_messages`'s caller.
        unsafe {
            if self.bell.is_none() {
                // The kernel reads its transfers before it waits for its predecessor.
                return stream.launch(kernel, grid, self.starts_early && args.table == 0, &args);
            }
            // Gates for very many messages would fill the driver's queue. The last launch may spin.
            let refills: usize =
                transfers.iter().map(|transfer| chunks(transfer).div_ceil(SLOTS) - 1).sum();
            let gates = transfers.len().min(MAX_TRANSFERS) + refills;
            for round in 0..gates {
                args.phases = if round == 0 { phase::POST } else { phase::WORK };
                self.launch(stream, kernel, grid, &args)?;
                self.gate(stream, Untyped::GateMessages, MAX_THREADS, &args)?;
            }
            args.phases = phase::END;
            self.launch(stream, kernel, grid, &args)?;
            self.launch(
                stream,
                self.kernels.untyped(Untyped::GateMessages),
                Grid { blocks: 1, threads: self.planner.warp },
                &args,
            )
        }
    }
}

fn chunks(transfer: &Transfer) -> usize {
    match transfer.chunk_bytes {
        0 => 1,
        each => transfer.bytes.div_ceil(each.into()).max(1) as usize,
    }
}
