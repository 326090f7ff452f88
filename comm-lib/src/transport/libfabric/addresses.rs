//! Finds a peer's endpoint on first use. A sender asks the peer's listener, and a receiver is told
//! by the sender's first packet.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;

use super::endpoint::Peer;
use super::packet::{ADDRESS_BYTES, FORMAT_BYTES, digest};
use super::progress::DrivenQueues;
use super::provider::Nic;
use super::queues::{Attempt, Outcome, transfer_error};
use crate::Error;
use crate::net::{ConnectionKind, Connector, read_some};
use crate::os::{fork::CloseOnFork, lock};
use crate::transport::{Link, TransportError, tcp};

pub struct Addresses {
    pub own: Vec<u8>,
    nic: Nic,
    /// By the address of the peer's listener, which is the same in all communicators of a family.
    peers: Mutex<HashMap<SocketAddr, Peer>>,
}

/// A question to a peer's listener. The answer is a length of two bytes, and then the address.
pub struct Lookup {
    connector: Connector,
    socket: Option<CloseOnFork>,
    answer: [u8; 2 + ADDRESS_BYTES],
    filled: usize,
}

impl Addresses {
    pub fn new(nic: Nic, name: &[u8]) -> Self {
        let format: [u8; FORMAT_BYTES] =
            digest(&[nic.provider.as_bytes(), &nic.address_format.to_le_bytes()]);
        Self { own: [&format, name].concat(), nic, peers: Mutex::default() }
    }

    pub fn to_publish(&self) -> Vec<u8> {
        [&(self.own.len() as u16).to_le_bytes(), &self.own[..]].concat()
    }

    pub fn insert(&self, queues: &DrivenQueues, link: &Link, address: &[u8]) -> Outcome<Peer> {
        let Link { comm, peer, .. } = link;
        let Some(name) = address.strip_prefix(&self.own[..FORMAT_BYTES]) else {
            return Err(TransportError::Failed(Error::usage(format!(
                "rank {} uses the libfabric provider {}, and rank {peer} another provider or \
                 address format; set the same FI_PROVIDER on all ranks",
                comm.rank, self.nic.provider
            ))));
        };
        let mut peers = lock(&self.peers);
        if let Some(known) = peers.get(&comm.address(*peer)) {
            return Ok(*known);
        }
        // A provider may refuse the address of a peer that has just died.
        let inserted = queues.lock().endpoint.insert(name).map_err(transfer_error)?;
        peers.insert(comm.address(*peer), inserted);
        Ok(inserted)
    }

    /// Advances without blocking.
    pub fn find(
        &self,
        queues: &DrivenQueues,
        link: &Link,
        lookup: &mut Option<Box<Lookup>>,
    ) -> Attempt<Peer> {
        let Link { ref comm, peer, domain, .. } = *link;
        if let Some(known) = lock(&self.peers).get(&comm.address(peer)) {
            return Ok(Some(*known));
        }
        let Lookup { connector, socket, answer, filled } = &mut **lookup.get_or_insert_with(|| {
            let connector = comm.connector(peer, domain, ConnectionKind::Address);
            Box::new(Lookup { connector, socket: None, answer: [0; _], filled: 0 })
        });
        if socket.is_none() {
            *socket = tcp::advance_connector(link, connector)?;
        }
        let Some(socket) = socket else { return Ok(None) };
        *filled += read_some(socket, &mut answer[*filled..]).map_err(TransportError::Closed)?;
        let len = usize::from(u16::from_le_bytes([answer[0], answer[1]]));
        let address = answer[..*filled].get(2..2 + len);
        address.map(|it| self.insert(queues, link, it)).transpose()
    }
}
