//! Turns the algorithms' jobs into commands, and posts them to the blocks of a running kernel. Each
//! block has a FIFO of its own, so several commands run at a time.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;

use super::progress::ProxyState;
use crate::collective::PRE_MULTIPLIED_SUM;
use crate::gpu::layout::{FIFO_SLOTS, ProxyCommand, ProxyFifo};
use crate::gpu::stream::StreamCall;
use crate::host::device::{Action, Buffer, Device, Job, Ticket, Weights};
use crate::os::lock;
use crate::os::memory::Output;
use crate::tuning::gpu::{PROXY_ROW_BYTES, proxy_command_bytes};
use crate::{Call, DataType, Factor, Result};

/// The kernel of one operation.
pub(super) struct RunningKernel<'a> {
    state: &'a ProxyState,
    /// The operation's first call.
    call: StreamCall,
    fifos: &'a [ProxyFifo],
    /// The block for the next command. Its lock makes the threads post one at a time.
    next_block: Mutex<usize>,
}

impl<'a> RunningKernel<'a> {
    pub fn new(state: &'a ProxyState, call: StreamCall, blocks: usize) -> Self {
        Self {
            state,
            call,
            fifos: &state.memory.pinned.mailbox.fifos[..blocks],
            next_block: Mutex::new(0),
        }
    }

    /// Each block ends when it has run its earlier commands.
    pub fn end(self) -> Result<()> {
        self.fifos.iter().try_for_each(|fifo| self.post_to(fifo, &ProxyCommand::zeroed()).map(drop))
    }

    fn post_to(&self, fifo: &ProxyFifo, command: &ProxyCommand) -> Result<u64> {
        let serial = fifo.posted.load(Ordering::Relaxed);
        while serial - fifo.done.load(Ordering::Acquire) >= FIFO_SLOTS as u64 {
            self.state.comm.check()?;
            std::thread::yield_now();
        }
        let used = std::mem::offset_of!(ProxyCommand, sources) / 8 + command.source_count as usize;
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(command));
        for (slot, word) in fifo.commands[serial as usize % FIFO_SLOTS].iter().zip(&words[..used]) {
            slot.store(*word, Ordering::Relaxed);
        }
        fifo.posted.store(serial + 1, Ordering::Release);
        Ok(serial + 1)
    }

    /// Divides a long command among several blocks.
    fn post(&self, command: &ProxyCommand, ticket: &mut Ticket) -> Result<()> {
        let (mut block, longest) =
            (lock(&self.next_block), proxy_command_bytes(command.bytes as usize));
        for offset in (0..command.bytes).step_by(longest) {
            let mut part =
                ProxyCommand { bytes: (command.bytes - offset).min(longest as u64), ..*command };
            part.sources.iter_mut().chain(&mut part.targets).for_each(|address| *address += offset);
            let serial = self.post_to(&self.fifos[*block], &part)?;
            ticket.retain(|(earlier, _)| *earlier != *block);
            ticket.push((*block, serial));
            *block = (*block + 1) % self.fifos.len();
        }
        Ok(())
    }

    fn command_for(&self, job: &Job) -> ProxyCommand {
        let mut command = ProxyCommand {
            bytes: job.sources[0].len() as u64,
            rows: 1,
            source_count: job.sources.len() as u32,
            target_count: job.targets.len() as u32,
            reduces: (!matches!(job.action, Action::Copy)).into(),
            ..Zeroable::zeroed()
        };
        for (addresses, buffers) in
            [(&mut command.sources[..], &job.sources[..]), (&mut command.targets, &job.targets)]
        {
            for (index, buffer) in buffers.iter().enumerate() {
                assert!(buffer.len() == job.sources[0].len());
                addresses[index] = self.state.memory.address_of(*buffer);
            }
        }
        match (job.action, self.call.factor) {
            (Action::Reduce(Weights { terms, count, unit }), _) => {
                // Narrower floats are accumulated in float32.
                let bits = |weight: f64| match self.call.datatype {
                    DataType::Float64 => weight.to_bits(),
                    _ => (weight as f32).to_bits().into(),
                };
                command.op = self.call.operation.reduction().expect("a reduction") as u32;
                [command.first_factor, command.factor] = terms.map(bits);
                (command.count, command.unit) = (count as u32, bits(unit));
            }
            (Action::Multiply, Some(Factor::Value(bytes))) => {
                (command.op, command.factor) = (PRE_MULTIPLIED_SUM, u64::from_le_bytes(bytes));
            }
            (Action::Multiply, Some(Factor::At(address))) => {
                (command.op, command.factor, command.factor_is_address) =
                    (PRE_MULTIPLIED_SUM, address.addr() as u64, 1);
            }
            _ => {}
        }
        command
    }
}

/// Adds `next` to `rows` if both are short copies, at equal distances. A call among many ranks has
/// one for each rank.
fn add_row(rows: &mut ProxyCommand, next: &ProxyCommand) -> bool {
    let is_row = |it: &ProxyCommand| {
        it.reduces == 0 && it.target_count == 1 && it.bytes <= PROXY_ROW_BYTES as u64
    };
    let distances = [
        next.sources[0].wrapping_sub(rows.sources[0]),
        next.targets[0].wrapping_sub(rows.targets[0]),
    ];
    let strides = if rows.rows == 1 { distances } else { [rows.source_stride, rows.target_stride] };
    let fits = is_row(rows)
        && is_row(next)
        && rows.bytes == next.bytes
        && distances == strides.map(|stride| stride.wrapping_mul(rows.rows.into()))
        && (rows.bytes as usize) * (rows.rows as usize) < proxy_command_bytes(usize::MAX);
    if fits {
        ([rows.source_stride, rows.target_stride], rows.rows) = (strides, rows.rows + 1);
    }
    fits
}

impl Device for RunningKernel<'_> {
    fn call(&self) -> Call {
        *self.call
    }

    fn scratch(&self) -> Output<'_> {
        self.state.memory.pinned.scratch.view()
    }

    fn outbox(&self, member: usize, lane: usize, step: u64) -> Buffer<'_> {
        self.state.memory.outbox(member, lane, step)
    }

    fn ring(&self, sender: usize, receiver: usize) -> Buffer<'_> {
        self.state.memory.ring(sender, receiver)
    }

    fn threads(&self) -> usize {
        self.state.threads
    }

    fn start(&self, jobs: &[Job]) -> Result<Ticket> {
        let (mut ticket, mut commands) =
            (Ticket::new(), jobs.iter().map(|job| self.command_for(job)).peekable());
        while let Some(mut command) = commands.next() {
            while commands.next_if(|next| add_row(&mut command, next)).is_some() {}
            self.post(&command, &mut ticket)?;
        }
        Ok(ticket)
    }

    fn is_done(&self, ticket: &Ticket) -> bool {
        ticket
            .iter()
            .all(|(block, serial)| self.fifos[*block].done.load(Ordering::Acquire) >= *serial)
    }
}
