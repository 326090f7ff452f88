//! A connection through a ring of slots. The sender's and receiver's copies overlap, and a message
//! that fits in the ring does not wait for its receiver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::slot::Slot;
use crate::health::CommState;
use crate::os::memory::{Input, Mapping, Output};
use crate::transport::{Connection, Data, Header, Polled, Progress, Request, TransportError};

pub(crate) const SLOTS: u64 = 8;

type ChannelSlot = Slot<{ 32 << 10 }, 512, 64>;

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct Channel {
    slots: [ChannelSlot; SLOTS as usize],
    /// The slots' alignment gives it a cache line of its own.
    consumed: AtomicU64,
}

pub(super) struct ChannelEnd {
    comm: Arc<CommState>,
    /// Where the channel is in the transport's part of the segment.
    offset: usize,
    mapping: Option<Mapping>,
    /// The slots that this end has written or read.
    position: u64,
}

impl ChannelEnd {
    pub fn new(comm: Arc<CommState>, offset: usize) -> Self {
        Self { comm, offset, mapping: None, position: 0 }
    }
}

impl Connection for ChannelEnd {
    fn test(&mut self, request: &mut Request) -> Polled {
        let mapping = match &mut self.mapping {
            Some(mapping) => mapping,
            none => {
                let mapped = self.comm.map_transport(self.offset, size_of::<Channel>());
                none.insert(mapped.map_err(TransportError::Failed)?)
            }
        };
        let channel: &Channel = mapping.at(0);
        match request.data {
            Data::Send(data) => channel.write(&mut self.position, request, data),
            Data::Receive(data) => channel.read(&mut self.position, request, data),
        }
    }
}

impl Channel {
    fn write(&self, position: &mut u64, request: &mut Request, data: Input) -> Polled {
        let Header { signature, protocol } = request.header;
        if *position - self.consumed.load(Ordering::Acquire) >= SLOTS {
            return Ok(Progress::Blocked);
        }
        *position += 1;
        let end = data.len().min(request.done + ChannelSlot::capacity(protocol));
        let (slot, piece) =
            (&self.slots[(*position % SLOTS) as usize], data.slice(request.done..end));
        let plain = slot.plain(protocol, piece.len()).inspect(|plain| plain.copy_from(piece));
        slot.publish(*position, signature);
        if plain.is_none() {
            slot.encode(*position, protocol, piece);
        }
        request.advance_to(end, data.len())
    }

    fn read(&self, position: &mut u64, request: &mut Request, data: Output) -> Polled {
        let protocol = request.header.protocol;
        let (sequence, capacity) = (*position + 1, ChannelSlot::capacity(protocol));
        let slot = &self.slots[(sequence % SLOTS) as usize];
        let Some(theirs) = slot.peek(sequence) else { return Ok(Progress::Blocked) };
        request.check(theirs)?;
        // An earlier poll may have decoded a part of this slot.
        let mut decoded = request.done % capacity;
        let start = request.done - decoded;
        let piece = data.slice(start..data.len().min(start + capacity));
        match slot.plain(protocol, piece.len()) {
            Some(plain) => piece.copy_from(plain.input()),
            None if slot.decode(sequence, protocol, piece, &mut decoded) => {}
            None => {
                request.done = start + decoded;
                return Ok(Progress::Blocked);
            }
        }
        *position = sequence;
        self.consumed.store(sequence, Ordering::Release);
        request.advance_to(start + piece.len(), data.len())
    }
}
