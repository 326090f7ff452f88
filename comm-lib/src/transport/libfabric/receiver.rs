//! The receiving end of a connection. It does not detect the sender's end: whatever a rank has sent
//! is at this endpoint before that rank can leave.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Port;
use super::endpoint::{OperationId, Peer, Transfer};
use super::packet::{
    ConnectionKey, EAGER_BYTES, FRAGMENT_BYTES, Head, Kind, MESSAGES_PER_CREDIT, Packet,
    connection_key,
};
use super::queues::{Direction, Outcome, Queues};
use crate::os::memory::{Input, Output};
use crate::transport::{Connection, Data, Link, Polled, Progress, Request, TransportError};
use crate::{Error, ErrorKind};

/// The fragments of one message that may be in flight.
const WINDOW: usize = 4;

struct Fragment {
    receive: OperationId,
    /// Its `Ready`, until the provider accepts that.
    unsent: Option<Head>,
    ready: Option<OperationId>,
}

pub(super) struct Receiver {
    port: Arc<Port>,
    link: Link,
    key: ConnectionKey,
    /// The sender's address, which is inserted only if this end has to answer.
    address: Vec<u8>,
    peer: Option<Peer>,
    /// How many have been started on this connection.
    messages: u64,
    fragments: u64,
    /// The number of the last credit that was sent.
    credited: u64,
    /// Whether the current message's `Start` has come. `Request::done` counts its received bytes.
    has_started: bool,
    in_flight: VecDeque<Fragment>,
}

fn fragment_at(data: Output, offset: usize) -> Output {
    data.slice(offset..data.len().min(offset + FRAGMENT_BYTES))
}

impl Receiver {
    pub fn new(port: Arc<Port>, link: Link) -> Self {
        Self {
            key: connection_key(&link, link.peer, link.comm.rank),
            port,
            link,
            address: Vec::new(),
            peer: None,
            messages: 0,
            fragments: 0,
            credited: 0,
            has_started: false,
            in_flight: VecDeque::new(),
        }
    }

    fn check_length(&self, sent: usize, expected: usize) -> Outcome<()> {
        if sent == expected {
            return Ok(());
        }
        let message = format!("rank {} sent {sent} bytes instead of {expected}", self.link.peer);
        Err(TransportError::Failed(Error::new(ErrorKind::Internal, message)))
    }

    /// Call it without the lock on the queues.
    fn peer(&mut self) -> Outcome<Peer> {
        if let Some(peer) = self.peer {
            return Ok(peer);
        }
        let inserted = self.port.addresses.insert(&self.port.queues, &self.link, &self.address);
        Ok(*self.peer.insert(inserted?))
    }

    fn start(&mut self, packet: Packet, request: &mut Request, data: Output) -> Outcome<()> {
        request.check(packet.head.signature)?;
        self.check_length(packet.head.value as usize, data.len())?;
        if data.len() <= EAGER_BYTES {
            self.check_length(packet.data.len(), data.len())?;
            data.copy_from(Input::new(&packet.data));
            request.done = data.len();
        }
        if self.messages == 0 {
            self.address = packet.address;
        }
        (self.messages, self.has_started) = (self.messages + 1, true);
        Ok(())
    }

    /// A credit that the provider cannot take now is tried again in the next call.
    fn send_credit(&mut self) -> Outcome<()> {
        let next = self.credited + MESSAGES_PER_CREDIT;
        if self.messages < next || self.link.comm.is_gone(self.link.peer) {
            return Ok(());
        }
        let head = Head::new(self.key, Kind::Credit, next, 0);
        let sent = self.peer().and_then(|to| {
            let mut queues = self.port.queues.lock();
            Ok(queues.send_packet(to, head, &[], Input::EMPTY)?.map(|id| queues.abandon(id)))
        });
        match sent {
            Ok(Some(())) => {
                self.credited = next;
                Ok(())
            }
            // The messages of a sender that has left are still good.
            Ok(None) | Err(TransportError::Closed(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Posts receives for the next fragments, and tells the sender of each.
    fn fill_window(&mut self, queues: &mut Queues, to: Peer, rest: Output) -> Outcome<()> {
        loop {
            if let Some(Fragment { unsent, ready, .. }) = self.in_flight.back_mut()
                && let Some(head) = *unsent
            {
                *ready = queues.send_packet(to, head, &[], Input::EMPTY)?;
                if ready.is_none() {
                    return Ok(());
                }
                *unsent = None;
            }
            let offset = self.in_flight.len() * FRAGMENT_BYTES;
            if self.in_flight.len() == WINDOW
                || offset >= rest.len()
                || !queues.has_room(Direction::Receive)
            {
                return Ok(());
            }
            let (bytes, tag) = (fragment_at(rest, offset), queues.new_tag());
            let slot = queues.slot_for(bytes.input())?;
            let posted = queues.post_fragment(Transfer::Receive(bytes), slot, tag)?;
            let Some(receive) = posted else { return Ok(()) };
            let unsent = Some(Head::new(self.key, Kind::Ready, self.fragments, tag));
            self.in_flight.push_back(Fragment { receive, unsent, ready: None });
            self.fragments += 1;
        }
    }

    /// Returns the length of the oldest fragment, once it is at the start of `rest`.
    fn receive_fragment(&mut self, rest: Output) -> Outcome<usize> {
        let (to, port) = (self.peer()?, self.port.clone());
        let mut queues = port.queues.lock();
        self.fill_window(&mut queues, to, rest)?;
        let Some(oldest) = self.in_flight.front_mut() else { return Ok(0) };
        let Some((len, slot)) = queues.finish(oldest.receive)? else {
            // A `Ready` that has failed matters only while its fragment is missing.
            if let Some(ready) = oldest.ready
                && queues.finish_send(ready)?
            {
                oldest.ready = None;
            }
            return Ok(0);
        };
        oldest.ready.into_iter().for_each(|ready| queues.abandon(ready));
        self.in_flight.pop_front();
        drop(queues);
        let bytes = fragment_at(rest, 0);
        if let Some(slot) = slot {
            bytes.copy_from(slot.view(bytes.len()).input());
            port.queues.lock().give_back(Some(slot));
        }
        self.check_length(len, bytes.len()).map(|()| len)
    }
}

impl Connection for Receiver {
    fn test(&mut self, request: &mut Request) -> Polled {
        let Data::Receive(data) = request.data else { unreachable!("a receiver's request") };
        let mut queues = self.port.queues.progress().map_err(TransportError::Failed)?;
        let take_start = || queues.take_packet(&self.key, Kind::Start, self.messages);
        let packet = (!self.has_started).then(take_start).flatten();
        drop(queues);
        let mut has_moved = packet.is_some();
        if let Some(packet) = packet {
            self.start(packet, request, data)?;
        }
        self.send_credit()?;
        if self.has_started && request.done < data.len() {
            let received = self.receive_fragment(data.slice(request.done..data.len()))?;
            request.done += received;
            has_moved |= received > 0;
        }
        if self.has_started && request.done == data.len() {
            self.has_started = false;
            return Ok(Progress::Done);
        }
        Ok(if has_moved { Progress::Moved } else { Progress::Blocked })
    }

    fn cancel(&mut self) {
        let Some(mut queues) = self.port.queues.lock_unless_inherited() else { return };
        for Fragment { receive, ready, .. } in self.in_flight.drain(..) {
            queues.endpoint.cancel(receive);
            ready.into_iter().chain([receive]).for_each(|id| queues.abandon(id));
        }
        queues.forget_packets(&self.key);
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.cancel();
    }
}
