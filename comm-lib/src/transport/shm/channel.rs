//! A connection through a ring of slots. The sender's and receiver's copies overlap, and a message
//! that fits in the ring does not wait for its receiver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Segment;
use super::slot::Slot;
use crate::net::ConnectionKind;
use crate::os::memory::{Input, Output};
use crate::transport::{Connection, Message, Polled, Progress};

const SLOTS: u64 = 8;

type ChannelSlot = Slot<{ 32 << 10 }, 512, 64>;

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct Channel {
    slots: [ChannelSlot; SLOTS as usize],
    /// The slots' alignment gives it a cache line of its own.
    consumed: AtomicU64,
}

pub(in crate::transport) struct ChannelEnd {
    segment: Arc<Segment>,
    kind: ConnectionKind,
    /// The sender's and the receiver's local ranks.
    pair: (usize, usize),
    /// The slots that this end has written or read.
    position: u64,
}

impl ChannelEnd {
    pub fn new(segment: Arc<Segment>, kind: ConnectionKind, pair: (usize, usize)) -> Self {
        Self { segment, kind, pair, position: 0 }
    }
}

impl Connection for ChannelEnd {
    fn send(&mut self, message: &mut Message, data: Input) -> Polled {
        let (channel, protocol) = (self.segment.channel(self.kind, self.pair), message.protocol);
        if self.position - channel.consumed.load(Ordering::Acquire) >= SLOTS {
            return Ok(Progress::Blocked);
        }
        self.position += 1;
        let end = data.len().min(message.done + ChannelSlot::capacity(protocol));
        let (slot, piece) =
            (&channel.slots[(self.position % SLOTS) as usize], data.slice(message.done..end));
        let plain = slot.plain(protocol, piece.len()).inspect(|plain| plain.copy_from(piece));
        slot.publish(self.position, message.signature);
        if plain.is_none() {
            slot.encode(self.position, protocol, piece);
        }
        message.advance_to(end, data.len())
    }

    fn receive(&mut self, message: &mut Message, data: Output) -> Polled {
        let (channel, protocol) = (self.segment.channel(self.kind, self.pair), message.protocol);
        let (sequence, capacity) = (self.position + 1, ChannelSlot::capacity(protocol));
        let slot = &channel.slots[(sequence % SLOTS) as usize];
        let Some(theirs) = slot.peek(sequence) else { return Ok(Progress::Blocked) };
        message.check(theirs)?;
        // An earlier poll may have decoded a part of this slot.
        let mut decoded = message.done % capacity;
        let start = message.done - decoded;
        let piece = data.slice(start..data.len().min(start + capacity));
        match slot.plain(protocol, piece.len()) {
            Some(plain) => piece.copy_from(plain.input()),
            None if slot.decode(sequence, protocol, piece, &mut decoded) => {}
            None => {
                message.done = start + decoded;
                return Ok(Progress::Blocked);
            }
        }
        self.position = sequence;
        channel.consumed.store(sequence, Ordering::Release);
        message.advance_to(start + piece.len(), data.len())
    }
}
