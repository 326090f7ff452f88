//! libfabric between nodes, for InfiniBand, RoCE, EFA and Slingshot. A process's communicators on one
//! GPU share one reliable endpoint, which can take 100 MiB.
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

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use super::{Connection, Link, MemoryRegistration, Transport};
use crate::health::CommState;
use crate::log::{Subsystem, info};
use crate::os::fork::PerProcess;
use crate::os::memory::Mapping;
use crate::types::Context;
use crate::{Config, Result};
use addresses::Addresses;
use endpoint::Endpoint;
use progress::DrivenQueues;
use provider::{Nic, Provider};
use queues::Queues;

pub(super) struct Libfabric {
    name: String,
    port: Arc<Port>,
}

/// The place on the fabric of a rank, in a communicator and those split from it. The endpoint closes
/// after its last connection and registration.
struct Port {
    queues: Arc<DrivenQueues>,
    addresses: Addresses,
}

/// An endpoint of this process.
struct Opened {
    /// The address of the ranks' listeners, their node's name and their GPU.
    users: (IpAddr, Option<String>, Option<usize>),
    queues: Weak<DrivenQueues>,
    nic: Nic,
    name: Vec<u8>,
}

impl Libfabric {
    pub fn open(comm: &CommState, config: &Config) -> Result<Self> {
        static OPENED: PerProcess<Vec<Opened>> = PerProcess::new();
        let users = (comm.address(comm.rank).ip(), config.machine.clone(), config.device);
        let mut opened = OPENED.lock();
        opened.retain(|it| it.queues.strong_count() > 0);
        let mut known = opened.iter().filter(|it| it.users == users);
        let (queues, nic, name) = match known.find_map(|it| Some((it.queues.upgrade()?, it))) {
            Some((queues, it)) => (queues, it.nic.clone(), it.name.clone()),
            None => {
                let (queues, nic, name) = open_endpoint(comm)?;
                opened.push(Opened {
                    users,
                    queues: Arc::downgrade(&queues),
                    nic: nic.clone(),
                    name: name.clone(),
                });
                (queues, nic, name)
            }
        };
        info!(Subsystem::Net, "rank {} uses libfabric's {}", comm.rank, describe(&nic));
        let (name, addresses) =
            (format!("Libfabric ({})", nic.provider), Addresses::new(nic, &name));
        comm.publish_address(addresses.to_publish());
        Ok(Self { name, port: Arc::new(Port { queues, addresses }) })
    }
}

fn describe(nic: &Nic) -> String {
    format!("provider {}, domain {}", nic.provider, nic.domain)
}

/// Also returns the endpoint's NIC and address.
fn open_endpoint(comm: &CommState) -> Result<(Arc<DrivenQueues>, Nic, Vec<u8>)> {
    let settings = match std::env::var("FI_PROVIDER") {
        Ok(provider) => format!("NCCL_NET=Libfabric with FI_PROVIDER={provider}"),
        Err(_) => "NCCL_NET=Libfabric with FI_PROVIDER unset".to_owned(),
    };
    let (ip, local_rank) = (comm.address(comm.rank).ip(), comm.local_rank(comm.rank).unwrap_or(0));
    let provider = Provider::find(packet::FRAGMENT_BYTES, ip, local_rank).context(&settings)?;
    let nic = provider.nic.clone();
    let opening = format!("{settings}: opening {}", describe(&nic));
    let mut endpoint = Endpoint::open(provider).context(&opening)?;
    let name = endpoint.name().context(&opening)?;
    Ok((DrivenQueues::start(Queues::new(endpoint)?)?.into(), nic, name))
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
