//! libfabric between nodes, for InfiniBand, RoCE, EFA and Slingshot. A communicator and those split
//! from it share one reliable endpoint.
//!
//! A message begins with a `Start` packet, which has its signature, and its data if that is small.
//! Every endpoint keeps receives posted for packets, and sorts them by connection. For a larger
//! message, the receiver checks the signature, posts a receive for each fragment, and gives the
//! sender its tag in a `Ready` packet. `Credit` packets keep a sender from running far ahead.
//!
//! So no send waits in the provider for a receive. Providers differ most in how they hold such
//! sends: shm does not complete them, and tcp stops reading from the peer after a few.

mod abi;
mod addresses;
mod endpoint;
mod library;
mod packet;
mod pool;
mod progress;
mod provider;
mod queues;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::{Connection, Link, MemoryRegistration, Transport};
use crate::Result;
use crate::health::CommState;
use crate::log::{Subsystem, info};
use crate::os::memory::Mapping;
use crate::types::Context;
use addresses::Addresses;
use endpoint::Endpoint;
use progress::DrivenQueues;
use provider::Provider;
use queues::Queues;

pub(super) struct Libfabric {
    name: String,
    port: Arc<Port>,
}

/// This rank's place on the fabric. It closes after its last connection and registration.
struct Port {
    queues: DrivenQueues,
    addresses: Addresses,
}

impl Libfabric {
    pub fn open(comm: &CommState) -> Result<Self> {
        let settings = match std::env::var("FI_PROVIDER") {
            Ok(provider) => format!("NCCL_NET=Libfabric with FI_PROVIDER={provider}"),
            Err(_) => "NCCL_NET=Libfabric with FI_PROVIDER unset".to_owned(),
        };
        let (rank, ip) = (comm.rank, comm.address(comm.rank).ip());
        let local_rank = comm.local_rank(rank).unwrap_or(0);
        let provider = Provider::find(packet::FRAGMENT_BYTES, ip, local_rank).context(&settings)?;
        let nic = provider.nic.clone();
        let place = format!("provider {}, domain {}", nic.provider, nic.domain);
        let opening = format!("{settings}: opening {place}");
        let mut endpoint = Endpoint::open(provider, comm.size).context(&opening)?;
        let name = format!("Libfabric ({})", nic.provider);
        let addresses = Addresses::new(nic, &endpoint.name().context(&opening)?);
        let tag = u64::from_le_bytes(packet::digest(&[b"libfabric tag", &comm.rank_table.secret]));
        let queues = DrivenQueues::start(Queues::new(endpoint, tag)?)?;
        comm.publish_address(addresses.to_publish());
        info!(Subsystem::Net, "rank {rank} uses libfabric's {place}");
        Ok(Self { name, port: Arc::new(Port { queues, addresses }) })
    }
}

impl Transport for Libfabric {
    fn name(&self) -> &str {
        &self.name
    }

    fn listen(&self, link: Link) -> Box<dyn Connection> {
        Box::new(receiver::Receiver::new(self.port.clone(), link))
    }

    fn connect(&self, link: Link) -> Box<dyn Connection> {
        Box::new(sender::Sender::new(self.port.clone(), link))
    }

    fn register(&self, memory: &Arc<Mapping>) -> Result<MemoryRegistration> {
        let registered = self.port.queues.lock().endpoint.register(memory);
        registered.context("registering memory with libfabric")?;
        Ok(Box::new(Registration { port: self.port.clone(), memory: memory.clone() }))
    }
}

struct Registration {
    port: Arc<Port>,
    memory: Arc<Mapping>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(mut queues) = self.port.queues.lock_unless_inherited() {
            queues.endpoint.deregister(&self.memory);
        }
    }
}
