//! Sends and receives of GPU memory, a chunk at a time. The device copies one chunk while the
//! transport moves another.
//!
//! Within a group, chunks stay in GPU memory. They pass through a ring of slots on the receiver's
//! GPU. An empty message says that a slot is full, and a credit that it is free again.

use std::ops::Range;

use super::device::{Buffer, Device, Job, Ticket};
use super::task::Task;
use super::{Backoff, Engine, HostCall, MessageState, lock};
use crate::collective::Signature;
use crate::log;
use crate::net::ConnectionKind;
use crate::os::memory::{Input, Output};
use crate::transport::shm::CHANNEL_SLOTS;
use crate::transport::{Connection, Data};
use crate::types::Protocol;
use crate::{Call, Operation, Result};

/// A channel holds this many credits, so sending one never waits.
const RING_SLOTS: usize = CHANNEL_SLOTS as usize;

/// What a queue keeps for messages within a group.
pub(super) struct Ring {
    credits: Box<dyn Connection>,
    chunks: usize,
}

struct Transfer<'a> {
    task: &'a Task<'a>,
    device: &'a dyn Device,
    peer: usize,
    connection: &'a mut dyn Connection,
    ring: Option<&'a mut Ring>,
    slots: Buffer<'a>,
    chunk_bytes: usize,
    /// The chunks that have been given a slot.
    chunks: usize,
}

impl Engine {
    /// Whether messages to and from `peer` stay in GPU memory.
    pub fn has_ring_with(&self, peer: usize) -> bool {
        self.groups().is_some_and(|groups| !groups.is_flat() && groups.index_of(peer).is_some())
    }

    /// Without a ring, the message goes through the two halves of `staging`, which is a part of the
    /// device's scratch memory. Both ends give it the same length.
    pub async fn send_or_recv_on(
        &self,
        device: &dyn Device,
        call: &Call,
        staging: Output<'_>,
        backoff: &Backoff,
    ) -> Result<()> {
        let (rank, peer) = (self.comm.rank, call.operation.peer().expect("a send or a receive"));
        let is_send = matches!(call.operation, Operation::Send { .. });
        let (call, mut queue) =
            (&HostCall::without_buffers(*call), lock(self.queues.of(peer, is_send)).await);
        let task = &self.begin(call, backoff, &mut queue, self.message_limits)?;
        let MessageState { connection, ring } = &mut queue.state;
        let open = |kind, is_sender| self.transports.open(kind, peer, is_sender);
        let connection = connection.get_or_insert_with(|| open(ConnectionKind::Messages, is_send));
        let mut transfer = Transfer {
            task,
            device,
            peer,
            connection: connection.as_mut(),
            ring: None,
            slots: Buffer::Host(staging),
            chunk_bytes: staging.len() / 2,
            chunks: 0,
        };
        let mut route = self.transports.to(peer).name();
        if let Some(groups) = self.groups().filter(|_| self.has_ring_with(peer)) {
            let new =
                || Box::new(Ring { credits: open(ConnectionKind::Credits, !is_send), chunks: 0 });
            let ring = ring.get_or_insert_with(new);
            let [own, other] = [rank, peer].map(|rank| groups.partition.index(rank));
            transfer.slots =
                if is_send { device.ring(own, other) } else { device.ring(other, own) };
            (transfer.chunk_bytes, transfer.chunks) =
                (transfer.slots.len() / RING_SLOTS, ring.chunks);
            (transfer.ring, route) = (Some(&mut **ring), "GPU memory");
        }
        log::route(call, rank, Protocol::Simple, route);
        let result = if is_send { transfer.send().await } else { transfer.receive().await };
        let chunks = transfer.chunks;
        transfer.ring.into_iter().for_each(|ring| ring.chunks = chunks);
        result
            .inspect_err(|_| connection.cancel())
            .inspect_err(|error| queue.error = Some(error.clone()))
    }
}

impl<'a> Transfer<'a> {
    fn next_slot(&mut self, chunk: &Range<usize>) -> Buffer<'a> {
        let index = self.chunks % (self.slots.len() / self.chunk_bytes);
        self.chunks += 1;
        self.slots.block(index, self.chunk_bytes).slice(0..chunk.len())
    }

    fn user_buffer(&self, address: *const u8, chunk: Range<usize>) -> Buffer<'a> {
        Buffer::Gpu { address: address.addr() as u64, len: self.task.call.bytes() }.slice(chunk)
    }

    async fn pass_credit(&mut self, data: Data<'_>) -> Result<()> {
        let Some(ring) = &mut self.ring else { return Ok(()) };
        self.task.transfer(ring.credits.as_mut(), self.peer, Signature::INIT, data).await
    }

    async fn send(&mut self) -> Result<()> {
        let (call, mut copying) = (self.task.call, None);
        for chunk in call.pieces(self.chunk_bytes) {
            if self.chunks >= RING_SLOTS {
                self.pass_credit(Data::Receive(Output::EMPTY)).await?;
            }
            let slot = self.next_slot(&chunk);
            let ticket =
                self.device.start(&[Job::copy(self.user_buffer(call.send, chunk), slot)])?;
            self.send_when_copied(copying.replace((ticket, slot))).await?;
        }
        self.send_when_copied(copying).await
    }

    async fn send_when_copied(&mut self, copying: Option<(Ticket, Buffer<'a>)>) -> Result<()> {
        let Some((ticket, slot)) = copying else { return Ok(()) };
        self.task.until_done(self.device, &ticket).await?;
        let data = if slot.is_on_host() { slot.input() } else { Input::EMPTY };
        self.task.send(self.connection, self.peer, data).await
    }

    async fn receive(&mut self) -> Result<()> {
        let (call, mut copying) = (self.task.call, None);
        for chunk in call.pieces(self.chunk_bytes) {
            let slot = self.next_slot(&chunk);
            let data = if slot.is_on_host() { slot.output() } else { Output::EMPTY };
            self.task.receive(self.connection, self.peer, data).await?;
            let ticket =
                self.device.start(&[Job::copy(slot, self.user_buffer(call.recv, chunk))])?;
            self.free_when_copied(copying.replace(ticket)).await?;
        }
        self.free_when_copied(copying).await
    }

    async fn free_when_copied(&mut self, copying: Option<Ticket>) -> Result<()> {
        let Some(ticket) = copying else { return Ok(()) };
        self.task.until_done(self.device, &ticket).await?;
        self.pass_credit(Data::Send(Input::EMPTY)).await
    }
}
