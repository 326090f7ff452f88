//! The sending end of a connection.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Port;
use super::addresses::Lookup;
use super::endpoint::{OperationId, Peer, Transfer};
use super::packet::{
    ConnectionKey, EAGER_BYTES, FRAGMENT_BYTES, Head, Kind, MESSAGES_PER_CREDIT, connection_key,
};
use super::queues::{Direction, Outcome, Queues};
use crate::os::memory::Input;
use crate::transport::{Connection, Data, Link, Polled, Progress, Request, TransportError};

/// A peer may take its last message and leave before the acknowledgement has crossed the network.
/// The wait has a limit, because not every provider reports an endpoint that has closed.
const ACKNOWLEDGEMENT_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Sender {
    port: Arc<Port>,
    link: Link,
    key: ConnectionKey,
    peer: Option<Peer>,
    lookup: Option<Box<Lookup>>,
    /// How many have been posted on this connection.
    messages: u64,
    fragments: u64,
    /// The number of the first message that needs another credit.
    credit: u64,
    /// Whether the current message's `Start` is posted. `Request::done` counts its posted bytes.
    has_started: bool,
    /// The tag that the receiver has given for the next fragment.
    tag: Option<u64>,
    in_flight: VecDeque<OperationId>,
    peer_gone_at: Option<Instant>,
}

impl Sender {
    pub fn new(port: Arc<Port>, link: Link) -> Self {
        Self {
            key: connection_key(&link, link.comm.rank, link.peer),
            port,
            link,
            peer: None,
            lookup: None,
            messages: 0,
            fragments: 0,
            credit: 2 * MESSAGES_PER_CREDIT,
            has_started: false,
            tag: None,
            in_flight: VecDeque::new(),
            peer_gone_at: None,
        }
    }

    fn start(
        &mut self,
        queues: &mut Queues,
        to: Peer,
        request: &mut Request,
        data: Input,
    ) -> Outcome<bool> {
        if self.messages == self.credit {
            let taken = self.credit - MESSAGES_PER_CREDIT;
            if queues.take_packet(&self.key, Kind::Credit, taken).is_none() {
                return Ok(false);
            }
            self.credit += MESSAGES_PER_CREDIT;
        }
        let head = Head::new(self.key, Kind::Start, self.messages, data.len() as u64);
        let head = Head { signature: request.header.signature, ..head };
        let address = if self.messages == 0 { &self.port.addresses.own[..] } else { &[] };
        let eager = if data.len() <= EAGER_BYTES { data } else { Input::EMPTY };
        let Some(id) = queues.send_packet(to, head, address, eager)? else { return Ok(false) };
        self.in_flight.push_back(id);
        (self.messages, self.has_started, request.done) = (self.messages + 1, true, eager.len());
        Ok(true)
    }

    fn send_fragment(&mut self, to: Peer, request: &mut Request, data: Input) -> Outcome<bool> {
        let mut queues = self.port.queues.lock();
        if let Some(ready) = queues.take_packet(&self.key, Kind::Ready, self.fragments) {
            self.tag = Some(ready.head.value);
        }
        let Some(tag) = self.tag.filter(|_| queues.has_room(Direction::Send)) else {
            return Ok(false);
        };
        let bytes = data.slice(request.done..data.len().min(request.done + FRAGMENT_BYTES));
        let slot = queues.slot_for(bytes)?;
        if let Some(slot) = &slot {
            drop(queues);
            slot.view(bytes.len()).copy_from(bytes);
            queues = self.port.queues.lock();
        }
        let posted = queues.post_fragment(Transfer::Send(bytes, to), slot, tag)?;
        let Some(id) = posted else { return Ok(false) };
        self.in_flight.push_back(id);
        (self.fragments, self.tag) = (self.fragments + 1, None);
        request.done += bytes.len();
        Ok(true)
    }

    /// Whether to stop waiting for the operations in flight. Only a peer that has been sent the
    /// whole message can have finished with it.
    fn is_hopeless(&mut self, is_all_posted: bool) -> bool {
        let Link { ref comm, peer, .. } = self.link;
        comm.is_gone(peer)
            && (!is_all_posted
                || comm.has_died(peer)
                || self.peer_gone_at.get_or_insert_with(Instant::now).elapsed()
                    > ACKNOWLEDGEMENT_GRACE)
    }
}

impl Connection for Sender {
    fn test(&mut self, request: &mut Request) -> Polled {
        let Data::Send(data) = request.data else { unreachable!("a sender's request") };
        let port = self.port.clone();
        if self.peer.is_none() {
            self.peer = port.addresses.find(&port.queues, &self.link, &mut self.lookup)?;
        }
        let Some(to) = self.peer else { return Ok(Progress::Blocked) };
        self.lookup = None;

        let mut queues = port.queues.progress().map_err(TransportError::Failed)?;
        let mut has_moved = !self.has_started && self.start(&mut queues, to, request, data)?;
        while let Some(oldest) = self.in_flight.front()
            && queues.finish_send(*oldest)?
        {
            self.in_flight.pop_front();
            has_moved = true;
        }
        drop(queues);
        while self.has_started
            && request.done < data.len()
            && self.send_fragment(to, request, data)?
        {
            has_moved = true;
        }

        let is_all_posted = self.has_started && request.done == data.len();
        if is_all_posted && self.in_flight.is_empty() {
            self.has_started = false;
            Ok(Progress::Done)
        } else if has_moved {
            Ok(Progress::Moved)
        } else if self.detects_end() && self.is_hopeless(is_all_posted) {
            Err(TransportError::Closed(io::Error::other("a send was never acknowledged")))
        } else {
            Ok(Progress::Blocked)
        }
    }

    fn cancel(&mut self) {
        self.lookup = None;
        if let Some(mut queues) = self.port.queues.lock_unless_inherited() {
            self.in_flight.drain(..).for_each(|id| queues.abandon(id));
            queues.forget_packets(&self.key);
        }
    }

    fn detects_end(&self) -> bool {
        !self.in_flight.is_empty()
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.cancel();
    }
}
