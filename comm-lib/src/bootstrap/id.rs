use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use super::{join, root};
use crate::env::{invalid_setting, variable};
use crate::net::{Address, Secret, interface};
use crate::{Backend, Config, Error, Result, log};

const MAGIC: [u8; 8] = *b"commlib5";
const SHORTEST_SECRET: usize = 16;

/// Names a communicator and its bootstrap root. One process makes the id and hands it to the ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct BootstrapHandle {
    magic: [u8; 8],
    /// Unique to this id, and not secret.
    pub name: [u8; 16],
    /// The name of the root's Unix socket, which serves all ids of its process.
    pub socket: [u8; 16],
    pub secret: Secret,
    pub address: Address,
    /// Whether rank 0 starts the root when it joins. Otherwise the process that made the id has
    /// started it.
    pub root_is_on_rank_0: u8,
}

impl BootstrapHandle {
    pub fn new(
        name: [u8; 16],
        secret: Secret,
        (socket, address): ([u8; 16], Option<SocketAddr>),
        root_is_on_rank_0: bool,
    ) -> Self {
        Self {
            magic: MAGIC,
            name,
            socket,
            secret,
            address: address.into(),
            root_is_on_rank_0: root_is_on_rank_0.into(),
        }
    }
}

impl From<BootstrapHandle> for UniqueId {
    fn from(handle: BootstrapHandle) -> Self {
        let mut bytes = [0; Self::BYTES];
        bytes[..size_of::<BootstrapHandle>()].copy_from_slice(bytemuck::bytes_of(&handle));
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
        root::new_id_with_root(interface::choose(config)?).map(Self::from)
    }

    /// For ranks that are all on this node.
    pub(crate) fn local() -> Result<Self> {
        root::new_id_with_root(None).map(Self::from)
    }

    /// The same id in each process that knows `job` and `secret`.
    pub(crate) fn derived(job: &str, secret: &str, address: Option<SocketAddr>) -> Self {
        let name = digest(&[b"name", job.as_bytes()]);
        BootstrapHandle::new(name, digest(&[b"secret", secret.as_bytes()]), (name, address), true)
            .into()
    }

    pub(crate) fn from_address_variable() -> Result<Option<Self>> {
        let Some(root_address) = variable("NCCL_COMM_ID") else { return Ok(None) };
        let refused =
            |why: &dyn std::fmt::Display| invalid_setting("NCCL_COMM_ID", &root_address, why);
        let secret = variable("COMM_SECRET").unwrap_or_default();
        if (1..SHORTEST_SECRET).contains(&secret.len()) {
            return Err(Error::argument(format!(
                "COMM_SECRET needs {SHORTEST_SECRET} or more characters"
            )));
        }
        let addresses = root_address.to_socket_addrs().map_err(|why| refused(&why))?;
        let address =
            addresses.filter(|address| address.port() != 0).min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| refused(&"expected rank 0's host:port"))?;
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if secret.is_empty() && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::warn_always(format_args!(
                "COMM_SECRET is not set, so whoever can reach {root_address} can join, as in NCCL"
            ));
        }
        Ok(Some(Self::derived(&root_address, &secret, Some(address))))
    }

    /// Releases the bootstrap root of an id that no communicator will use.
    pub fn discard(self) -> Result<()> {
        let handle = self.handle();
        match handle.root_is_on_rank_0 {
            0 => join(&handle, 0, 1, &Config::new(Backend::Host), &|| Ok(())).map(drop),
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

    pub(crate) fn handle(&self) -> BootstrapHandle {
        bytemuck::pod_read_unaligned(&self.0[..size_of::<BootstrapHandle>()])
    }
}

impl std::fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UniqueId({:032x})", u128::from_be_bytes(self.handle().name))
    }
}

pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    bytemuck::pod_read_unaligned(&parts.iter().fold(Sha256::new(), add).finalize()[..16])
}
