//! What the connections of one endpoint share: its operations, and the packets that have arrived.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use super::endpoint::{Completion, Endpoint, OperationId, Peer, Transfer};
use super::packet::{ConnectionKey, FRAGMENT_BYTES, Head, Kind, PACKET_BYTES, Packet, digest};
use super::pool::{Pool, Slot};
use crate::os::memory::Input;
use crate::transport::TransportError;
use crate::types::Context;
use crate::{Error, Result};

/// Fragments have odd tags.
const PACKET_TAG: u64 = 0;
const PACKET_RECEIVES: usize = 32;
/// The fragments in flight in each direction. Sends never wait for the receives' share, and a
/// posted send needs nothing more from either rank, so the limit cannot deadlock.
const MOST_FRAGMENTS: usize = 64;
/// An older fragment does not count, or stopped peers and aborted calls could hold up all others.
const FRAGMENT_PATIENCE: Duration = Duration::from_secs(1);

pub type Outcome<T> = std::result::Result<T, TransportError>;
pub type Attempt<T> = Outcome<Option<T>>;

#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

enum State {
    AwaitsPacket,
    Running,
    Ended(io::Result<usize>),
    /// Nobody will ask for the result.
    Abandoned,
}

struct Operation {
    state: State,
    slot: Option<Slot>,
}

pub struct Queues {
    pub endpoint: Endpoint,
    operations: HashMap<OperationId, Operation>,
    completions: Vec<Completion>,
    inbox: HashMap<ConnectionKey, Vec<Packet>>,
    packet_slots: Pool,
    fragment_slots: Pool,
    packet_receives: usize,
    /// By [`Direction`].
    fragments: [Vec<(OperationId, Instant)>; 2],
    fragment_tag: u64,
    error: Option<Error>,
}

/// Providers report a dead peer with many codes, so only these count as this rank's own fault.
pub fn transfer_error(error: io::Error) -> TransportError {
    use io::ErrorKind::{OutOfMemory, Unsupported};
    if matches!(error.kind(), OutOfMemory | Unsupported) || crate::net::is_out_of_files(&error) {
        let failed = Err::<(), _>(error).context("transferring data with libfabric");
        return TransportError::Failed(failed.unwrap_err());
    }
    TransportError::Closed(error)
}

impl Queues {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let mut queues = Self {
            // Random, so that only a peer that has been told a tag can write to its buffer.
            fragment_tag: u64::from_le_bytes(digest(&[&crate::net::random()?])) | 1,
            endpoint,
            operations: HashMap::new(),
            completions: Vec::new(),
            inbox: HashMap::new(),
            packet_slots: Pool::new(PACKET_BYTES, PACKET_RECEIVES / 2),
            fragment_slots: Pool::new(FRAGMENT_BYTES, 4),
            packet_receives: 0,
            fragments: Default::default(),
            error: None,
        };
        queues.progress()?;
        Ok(queues)
    }

    /// Returns whether any operation has ended. An error is permanent.
    pub fn progress(&mut self) -> Result<bool> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.try_progress().inspect_err(|error| self.error = Some(error.clone()))
    }

    fn try_progress(&mut self) -> Result<bool> {
        self.endpoint.poll(&mut self.completions).context("polling libfabric")?;
        let has_moved = !self.completions.is_empty();
        while let Some((id, result)) = self.completions.pop() {
            self.complete(id, result);
        }
        while self.packet_receives < PACKET_RECEIVES {
            let slot = self.packet_slots.take(&mut self.endpoint)?;
            let receive = Transfer::Receive(slot.view(PACKET_BYTES));
            let posted = self.endpoint.post(receive, PACKET_TAG);
            let posted = self.track(posted, State::AwaitsPacket, Some(slot));
            if posted.context("posting a receive to libfabric")?.is_none() {
                break;
            }
            self.packet_receives += 1;
        }
        Ok(has_moved)
    }

    fn complete(&mut self, id: OperationId, result: io::Result<usize>) {
        let Some(operation) = self.operations.get_mut(&id) else { return };
        match (&operation.state, &operation.slot) {
            (State::Running, _) => return operation.state = State::Ended(result),
            (State::AwaitsPacket, Some(slot)) => {
                self.packet_receives -= 1;
                // A packet whose sender died halfway is an error of no particular connection.
                let parse = |len| slot.view(len).input().with_slice(Packet::parse);
                if let Some(packet) = result.ok().filter(|len| *len <= slot.len).and_then(parse) {
                    self.inbox.entry(packet.head.connection).or_default().push(packet);
                }
            }
            _ => {}
        }
        self.remove(id);
    }

    fn remove(&mut self, id: OperationId) {
        let slot = self.operations.remove(&id).and_then(|operation| operation.slot);
        self.give_back(slot);
    }

    fn track(
        &mut self,
        posted: io::Result<Option<OperationId>>,
        state: State,
        slot: Option<Slot>,
    ) -> io::Result<Option<OperationId>> {
        match posted {
            Ok(Some(id)) => _ = self.operations.insert(id, Operation { state, slot }),
            _ => self.give_back(slot),
        }
        posted
    }

    pub fn give_back(&mut self, slot: Option<Slot>) {
        match slot {
            Some(slot) if slot.len == PACKET_BYTES => self.packet_slots.give_back(slot),
            Some(slot) => self.fragment_slots.give_back(slot),
            None => {}
        }
    }

    /// Packets may arrive in any order.
    pub fn take_packet(&mut self, key: &ConnectionKey, kind: Kind, number: u64) -> Option<Packet> {
        let packets = self.inbox.get_mut(key)?;
        let is_it = |it: &Packet| (it.head.kind, it.head.number) == (kind as u32, number);
        Some(packets.swap_remove(packets.iter().position(is_it)?))
    }

    pub fn forget_packets(&mut self, key: &ConnectionKey) {
        self.inbox.remove(key);
    }

    pub fn send_packet(
        &mut self,
        to: Peer,
        head: Head,
        address: &[u8],
        data: Input,
    ) -> Attempt<OperationId> {
        let slot = self.packet_slots.take(&mut self.endpoint).map_err(TransportError::Failed)?;
        let (head, mut len) = (Head { address_bytes: address.len() as u32, ..head }, 0);
        for part in [Input::new(bytemuck::bytes_of(&head)), Input::new(address), data] {
            slot.view(PACKET_BYTES).slice(len..len + part.len()).copy_from(part);
            len += part.len();
        }
        let posted = self.endpoint.post(Transfer::Send(slot.view(len).input(), to), PACKET_TAG);
        self.track(posted, State::Running, Some(slot)).map_err(transfer_error)
    }

    pub fn has_room(&mut self, direction: Direction) -> bool {
        let fragments = &mut self.fragments[direction as usize];
        if fragments.len() >= MOST_FRAGMENTS {
            let now = Instant::now();
            fragments.retain(|(_, posted)| now - *posted < FRAGMENT_PATIENCE);
        }
        fragments.len() < MOST_FRAGMENTS
    }

    /// A slot to stand in for `bytes`, unless they are registered.
    pub fn slot_for(&mut self, bytes: Input) -> Attempt<Slot> {
        let is_needed = !self.endpoint.is_registered(bytes);
        let slot = is_needed.then(|| self.fragment_slots.take(&mut self.endpoint));
        slot.transpose().map_err(TransportError::Failed)
    }

    pub fn new_tag(&mut self) -> u64 {
        self.fragment_tag = self.fragment_tag.wrapping_add(2) & self.endpoint.tag_mask;
        self.fragment_tag
    }

    /// With a `slot`, the provider sees it instead of the transfer's memory.
    pub fn post_fragment(
        &mut self,
        transfer: Transfer,
        slot: Option<Slot>,
        tag: u64,
    ) -> Attempt<OperationId> {
        let stand_in = slot.as_ref().map(|slot| slot.view(transfer.bytes().len()));
        let (transfer, direction) = match transfer {
            Transfer::Send(bytes, to) => {
                (Transfer::Send(stand_in.map_or(bytes, |it| it.input()), to), Direction::Send)
            }
            Transfer::Receive(bytes) => {
                (Transfer::Receive(stand_in.unwrap_or(bytes)), Direction::Receive)
            }
        };
        let posted = self.endpoint.post(transfer, tag);
        let id = self.track(posted, State::Running, slot).map_err(transfer_error)?;
        self.fragments[direction as usize].extend(id.map(|id| (id, Instant::now())));
        Ok(id)
    }

    /// Once the operation has ended, returns the length received and its slot, and forgets it.
    pub fn finish(&mut self, id: OperationId) -> Attempt<(usize, Option<Slot>)> {
        let Some(Operation { state: State::Ended(result), slot }) = self.operations.get_mut(&id)
        else {
            return Ok(None);
        };
        let finished = std::mem::replace(result, Ok(0)).map(|len| Some((len, slot.take())));
        self.abandon(id);
        finished.map_err(transfer_error)
    }

    /// The same for a send: whether it has ended.
    pub fn finish_send(&mut self, id: OperationId) -> Outcome<bool> {
        Ok(self.finish(id)?.map(|(_, slot)| self.give_back(slot)).is_some())
    }

    /// Lets an operation end by itself. Its memory stays until then.
    pub fn abandon(&mut self, id: OperationId) {
        self.fragments.iter_mut().for_each(|fragments| fragments.retain(|it| it.0 != id));
        match self.operations.get_mut(&id) {
            Some(Operation { state: State::Ended(_), .. }) => self.remove(id),
            Some(operation) => operation.state = State::Abandoned,
            None => {}
        }
    }
}
