use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use crate::config::{refusal, variable};
use crate::net::{Address, Secret, interface};
use crate::{Backend, Config, Error, Result, log, team};

const MAGIC: [u8; 8] = *b"commlib3";
const SHORTEST_SECRET: usize = 16;

/// The meeting point of one communicator. One process makes it and hands it to the ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Invitation {
    magic: [u8; 8],
    /// Tells the id from all others. It is no secret.
    pub name: [u8; 16],
    /// The name of the Unix socket, which serves all ids of the maker.
    pub socket: [u8; 16],
    pub secret: Secret,
    pub address: Address,
    /// Rank 0 opens the meeting point when it joins. Otherwise the id's maker has.
    pub rank_0_hosts: u8,
}

impl Invitation {
    pub fn new(
        name: [u8; 16],
        secret: Secret,
        (socket, address): ([u8; 16], Option<SocketAddr>),
        rank_0_hosts: bool,
    ) -> Self {
        Self {
            magic: MAGIC,
            name,
            socket,
            secret,
            address: address.into(),
            rank_0_hosts: rank_0_hosts.into(),
        }
    }
}

impl From<Invitation> for UniqueId {
    fn from(invitation: Invitation) -> Self {
        let mut bytes = [0; Self::BYTES];
        bytes[..size_of::<Invitation>()].copy_from_slice(bytemuck::bytes_of(&invitation));
        Self(bytes)
    }
}

impl UniqueId {
    /// The size of an id, the same as NCCL's.
    pub const BYTES: usize = 128;

    /// Makes a random id. This process listens on `NCCL_SOCKET_IFNAME`'s interface until all ranks
    /// have joined, and must live that long.
    ///
    /// With `NCCL_COMM_ID` set, every process makes the same id from it and `COMM_SECRET`, and
    /// rank 0 listens.
    pub fn new() -> Result<Self> {
        log::start();
        Self::from_address_variable()?
            .map_or_else(|| Self::for_config(&Config::network_from_env()?), Ok)
    }

    /// Makes a random id that listens on `config`'s interface, whatever the environment says.
    pub fn for_config(config: &Config) -> Result<Self> {
        team::open_meeting(interface::choose(config)?).map(Self::from)
    }

    /// For ranks that are all on this machine.
    pub(crate) fn local() -> Result<Self> {
        team::open_meeting(None).map(Self::from)
    }

    /// The same id in each process that knows `place` and `secret`.
    pub(crate) fn derived(place: &str, secret: &str, address: Option<SocketAddr>) -> Self {
        let name = digest(&[b"name", place.as_bytes()]);
        Invitation::new(name, digest(&[b"secret", secret.as_bytes()]), (name, address), true).into()
    }

    pub(crate) fn from_address_variable() -> Result<Option<Self>> {
        let Some(place) = variable("NCCL_COMM_ID") else { return Ok(None) };
        let refused = |why: &dyn std::fmt::Display| refusal("NCCL_COMM_ID", &place, why);
        let secret = variable("COMM_SECRET").unwrap_or_default();
        if (1..SHORTEST_SECRET).contains(&secret.len()) {
            return Err(Error::argument(format!(
                "COMM_SECRET needs {SHORTEST_SECRET} or more characters"
            )));
        }
        let addresses = place.to_socket_addrs().map_err(|why| refused(&why))?;
        let address =
            addresses.filter(|address| address.port() != 0).min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| refused(&"expected rank 0's host:port"))?;
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if secret.is_empty() && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::alert(format_args!(
                "COMM_SECRET is not set, so whoever can reach {place} can join, as in NCCL"
            ));
        }
        Ok(Some(Self::derived(&place, &secret, Some(address))))
    }

    /// Ends the meeting point of an id that no communicator is to use.
    pub fn discard(self) -> Result<()> {
        let invitation = self.invitation();
        match invitation.rank_0_hosts {
            0 => team::join(&invitation, 0, 1, &Config::new(Backend::Host), &|| Ok(())).map(drop),
            _ => Ok(()),
        }
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.try_into() {
            Ok(id) if bytes.starts_with(&MAGIC) => Ok(Self(id)),
            _ => Err(Error::argument(
                "the unique id was not made by this library, or was damaged on its way here",
            )),
        }
    }

    /// The id as bytes, to send to the ranks. Whoever has them can join.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    pub(crate) fn invitation(&self) -> Invitation {
        bytemuck::pod_read_unaligned(&self.0[..size_of::<Invitation>()])
    }
}

impl std::fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UniqueId({:032x})", u128::from_be_bytes(self.invitation().name))
    }
}

pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    bytemuck::pod_read_unaligned(&parts.iter().fold(Sha256::new(), add).finalize()[..16])
}
