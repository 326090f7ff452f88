//! The control packets, and the sizes that both ends agree on.

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use super::endpoint::NAME_BYTES;
use crate::collective::Signature;
use crate::transport::Link;

/// A message up to this size travels in its [`Kind::Start`].
pub const EAGER_BYTES: usize = 8 << 10;
pub const FRAGMENT_BYTES: usize = 256 << 10;
/// A sender may be twice this many messages ahead of its receiver.
pub const MESSAGES_PER_CREDIT: u64 = 32;
/// An endpoint's address follows a digest of its provider's name and address format.
pub const FORMAT_BYTES: usize = 8;
pub const ADDRESS_BYTES: usize = FORMAT_BYTES + NAME_BYTES;
pub const PACKET_BYTES: usize =
    (size_of::<Head>() + ADDRESS_BYTES + EAGER_BYTES).next_multiple_of(64);

#[derive(Clone, Copy)]
pub enum Kind {
    /// Begins the message with this number. The value is its length.
    Start,
    /// A receive is posted for the fragment with this number. The value is its tag.
    Ready,
    /// The receiver has taken this number of messages.
    Credit,
}

/// Names a connection in its packets. Only the job's ranks can compute it.
pub type ConnectionKey = [u8; 16];

pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let hash = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    std::array::from_fn(|index| hash[index])
}

pub fn connection_key(link: &Link, from: usize, to: usize) -> ConnectionKey {
    let (comm, to) = (&link.comm, (to as u64).to_le_bytes());
    let id = comm.connection_id(from, link.domain, link.kind);
    digest(&[b"libfabric connection", &comm.rank_table.secret, bytemuck::bytes_of(&id), &to])
}

/// The sender's address follows it in a connection's first packet, and then any data.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Head {
    pub connection: ConnectionKey,
    pub kind: u32,
    pub address_bytes: u32,
    pub number: u64,
    pub value: u64,
    pub signature: Signature,
}

impl Head {
    pub fn new(connection: ConnectionKey, kind: Kind, number: u64, value: u64) -> Self {
        Self { connection, kind: kind as u32, number, value, ..Self::zeroed() }
    }
}

pub struct Packet {
    pub head: Head,
    pub address: Vec<u8>,
    pub data: Vec<u8>,
}

impl Packet {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (head, rest) = bytes.split_at_checked(size_of::<Head>())?;
        let head: Head = bytemuck::pod_read_unaligned(head);
        let (address, data) = rest.split_at_checked(head.address_bytes as usize)?;
        Some(Self { head, address: address.to_vec(), data: data.to_vec() })
    }
}
