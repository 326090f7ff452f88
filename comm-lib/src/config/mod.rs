//! A rank's settings, and the environment variables that give them.

mod abort_handle;
mod choices;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use crate::env::{invalid_setting, switch, variable};
use crate::log::{self, Subsystem, info};
use crate::os::leading_integer;
use crate::types::Protocol;
use crate::{Backend, Error, Result};
pub use abort_handle::AbortHandle;
pub(crate) use choices::Limits;
pub use choices::{Algorithms, Protocols, Thresholds};

impl Backend {
    /// What `COMM_BACKEND` says.
    pub fn from_env() -> Result<Self> {
        const NAME: &str = "COMM_BACKEND";
        let parse = |value: String| value.parse().map_err(|why| invalid_setting(NAME, &value, why));
        variable(NAME).map_or(Ok(Self::Auto), parse)
    }
}

/// How far apart two GPUs are, from near to far. These are the values of `NCCL_P2P_LEVEL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerLevel {
    /// `LOC`: as a limit, it allows no peer access at all.
    Local,
    /// `NVL`: joined by NVLink or Infinity Fabric.
    DirectLink,
    /// `PIX`: on one PCI switch.
    PciSwitch,
    /// `PXB`: joined through several PCI switches.
    PciSwitches,
    /// `PHB`: joined through one CPU.
    HostBridge,
    /// `SYS`: on different NUMA nodes.
    System,
}

impl PeerLevel {
    /// A name, or one of NCCL's older numbers.
    fn parse(text: &str) -> Option<Self> {
        match (text.to_ascii_uppercase().as_str(), leading_integer(text)) {
            ("LOC", _) | (_, Some(0)) => Some(Self::Local),
            ("NVL" | "NVB" | "C2C", _) => Some(Self::DirectLink),
            ("PIX", _) | (_, Some(1)) => Some(Self::PciSwitch),
            ("PXB" | "P2C" | "PXN", _) | (_, Some(2)) => Some(Self::PciSwitches),
            ("PHB", _) | (_, Some(3)) => Some(Self::HostBridge),
            ("SYS", _) | (_, Some(4..)) => Some(Self::System),
            _ => None,
        }
    }
}

impl std::fmt::Display for PeerLevel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"][*self as usize])
    }
}

/// The transport between nodes, as `NCCL_NET` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// TCP.
    Socket,
    /// libfabric, which is loaded when a communicator has several nodes.
    Libfabric,
}

impl Network {
    /// NCCL's other networks need code that this library lacks, so TCP stands in for them.
    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "socket" => Some(Self::Socket),
            "libfabric" | "aws libfabric" | "ofi" => Some(Self::Libfabric),
            _ => None,
        }
    }
}

/// The settings of one rank. All ranks need the same network, protocols, algorithms and thresholds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The back end. All ranks must end up with the same one.
    pub backend: Backend,
    /// The GPU's ordinal. Without it, the calling thread's current GPU, or else the first.
    pub device: Option<usize>,
    /// The longest wait for a live peer. The default, [`Duration::MAX`], is no limit.
    pub timeout: Duration,
    /// How long a wait lasts before its first warning. Each further warning comes after twice as
    /// long.
    pub warn_interval: Duration,
    /// How long another node may acknowledge nothing before its ranks count as unreachable.
    pub link_timeout: Duration,
    /// The protocols to choose from.
    pub protocols: Protocols,
    /// The algorithms to choose from.
    pub algorithms: Algorithms,
    /// The sizes at which collectives change protocol.
    pub collective_thresholds: Thresholds,
    /// The sizes at which sends and receives change protocol.
    pub message_thresholds: Thresholds,
    /// Whether GPUs may address each other's memory. If not, data goes through the host.
    pub peer_access: bool,
    /// How far apart GPUs may be that address each other's memory.
    pub peer_level: PeerLevel,
    /// Whether graphs are ordered against each other and against eager calls.
    pub graph_mixing: bool,
    /// Whether the buffers of a captured call are registered for as long as its graph lives.
    pub graph_registration: bool,
    /// Whether ranks of one process use each other's buffers without a registration. If not, they
    /// behave as processes on separate GPUs do.
    pub direct: bool,
    /// Whether processes that share a GPU wait on their streams. If not, their kernels spin.
    pub stream_waits: bool,
    /// The most thread blocks of a kernel that waits for peers. The lowest limit of any rank holds for all.
    pub max_blocks: Option<NonZeroUsize>,
    /// How long the first call on a stream waits for the work before it, in order to report a fault
    /// in that work as its own error. At most a quarter of `timeout` is used.
    pub first_call_wait: Duration,
    /// The transport between nodes.
    pub network: Network,
    /// The most threads that move a large GPU call's data between nodes. Without it, the number
    /// follows from the cores that each rank of the node has.
    pub network_threads: Option<NonZeroUsize>,
    /// The network interfaces to choose from, as `NCCL_SOCKET_IFNAME` lists them.
    pub interfaces: Option<String>,
    /// Whether an interface's IPv6 address is chosen before its IPv4 address.
    pub prefers_ipv6: bool,
    /// The node's name, as in `NCCL_HOSTID`. Ranks with different names use the network between them.
    pub machine: Option<String>,
    /// A directory in which the rank keeps a file that says what it waits for.
    pub status_folder: Option<PathBuf>,
    /// Lets another thread abort the init.
    pub abort_handle: Option<AbortHandle>,
    /// A value of `NCCL_NET` for which TCP stands in.
    pub(crate) unknown_network: Option<String>,
    pub(crate) secondary_root: Option<SecondaryRoot>,
}

/// The id whose bootstrap root a rank asks first, and how many ranks do so.
#[derive(Clone)]
pub(crate) struct SecondaryRoot {
    pub id: [u8; 128],
    pub ranks: usize,
}

/// An id holds a secret.
impl std::fmt::Debug for SecondaryRoot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SecondaryRoot").finish_non_exhaustive()
    }
}

/// Returns whether it applied the value. It ignores a value that NCCL would ignore.
type Setter = fn(&mut Config, &str) -> Result<bool>;

const VARIABLES: [(&str, Setter); 23] = [
    ("COMM_BACKEND", |config, text| set(&mut config.backend, Some(text.parse()?))),
    ("COMM_TIMEOUT", |config, text| set(&mut config.timeout, seconds(text)?)),
    ("COMM_WARN_INTERVAL", |config, text| set(&mut config.warn_interval, seconds(text)?)),
    ("COMM_LINK_TIMEOUT", |config, text| set(&mut config.link_timeout, seconds(text)?)),
    ("NCCL_PROTO", |config, text| set(&mut config.protocols, Some(text.parse()?))),
    ("NCCL_ALGO", |config, text| set(&mut config.algorithms, Some(text.parse()?))),
    ("COMM_LL_THRESHOLD", |config, text| {
        set(&mut config.collective_thresholds.ll, own_bytes(text)?)
    }),
    ("COMM_LL128_THRESHOLD", |config, text| {
        set(&mut config.collective_thresholds.ll128, own_bytes(text)?)
    }),
    ("NCCL_P2P_LL_THRESHOLD", |config, text| set(&mut config.message_thresholds.ll, bytes(text))),
    ("NCCL_P2P_LL128_THRESHOLD", |config, text| {
        set(&mut config.message_thresholds.ll128, bytes(text))
    }),
    ("NCCL_P2P_DISABLE", |config, text| set(&mut config.peer_access, switch(text).map(|off| !off))),
    ("NCCL_P2P_LEVEL", |config, text| set(&mut config.peer_level, PeerLevel::parse(text))),
    ("NCCL_GRAPH_MIXING_SUPPORT", |config, text| set(&mut config.graph_mixing, switch(text))),
    ("NCCL_GRAPH_REGISTER", |config, text| set(&mut config.graph_registration, switch(text))),
    ("COMM_DIRECT", |config, text| set(&mut config.direct, own_switch(text)?)),
    ("COMM_STREAM_WAITS", |config, text| set(&mut config.stream_waits, own_switch(text)?)),
    ("NCCL_MAX_CTAS", |config, text| {
        set(&mut config.max_blocks, bytes(text).flatten().and_then(NonZeroUsize::new).map(Some))
    }),
    ("NCCL_NET", |config, text| {
        config.unknown_network = Network::parse(text).is_none().then(|| text.into());
        set(&mut config.network, Network::parse(text).or(Some(Network::Socket)))
    }),
    ("NCCL_SOCKET_NTHREADS", |config, text| {
        let threads = bytes(text).flatten().and_then(NonZeroUsize::new);
        set(&mut config.network_threads, threads.map(Some))
    }),
    ("NCCL_SOCKET_IFNAME", |config, text| set(&mut config.interfaces, Some(Some(text.into())))),
    ("NCCL_SOCKET_FAMILY", |config, text| {
        set(
            &mut config.prefers_ipv6,
            (text == "AF_INET6" || text == "AF_INET").then(|| text == "AF_INET6"),
        )
    }),
    ("NCCL_HOSTID", |config, text| set(&mut config.machine, Some(Some(text.into())))),
    ("COMM_STATUS_DIR", |config, text| set(&mut config.status_folder, Some(Some(text.into())))),
];

impl Config {
    /// The defaults on `backend`, whatever the environment says.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            device: None,
            timeout: Duration::MAX,
            warn_interval: Duration::from_secs(60),
            // Linux's own limit, which applies to NCCL's sockets.
            link_timeout: Duration::from_secs(15 * 60),
            protocols: Protocols::default(),
            algorithms: Algorithms::default(),
            collective_thresholds: Thresholds::default(),
            message_thresholds: Thresholds::default(),
            peer_access: true,
            peer_level: PeerLevel::System,
            graph_mixing: true,
            graph_registration: true,
            direct: true,
            stream_waits: true,
            max_blocks: None,
            first_call_wait: Duration::ZERO,
            network: Network::Socket,
            network_threads: None,
            interfaces: None,
            prefers_ipv6: false,
            machine: None,
            status_folder: None,
            abort_handle: None,
            unknown_network: None,
            secondary_root: None,
        }
    }

    /// The defaults, changed by the environment.
    pub fn from_env() -> Result<Self> {
        log::start();
        Self::from_variables(variable)
    }

    /// The same, but on `backend` whatever `COMM_BACKEND` says.
    pub fn from_env_on(backend: Backend) -> Result<Self> {
        log::start();
        let config =
            Self::from_variables(|name| variable(name).filter(|_| name != "COMM_BACKEND"))?;
        Ok(Self { backend, ..config })
    }

    /// Only the settings that choose a network interface.
    pub(crate) fn network_from_env() -> Result<Self> {
        Self::from_variables(|name| name.starts_with("NCCL_SOCKET_").then(|| variable(name))?)
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut config = Self::new(Backend::Auto);
        for (name, setter) in VARIABLES {
            if let Some(value) = get(name) {
                match setter(&mut config, &value)
                    .map_err(|why| invalid_setting(name, &value, why))?
                {
                    true => info!(Subsystem::Env, "{name} set by environment to {value}"),
                    false => info!(Subsystem::Env, "{name}={value} is ignored, as in NCCL"),
                }
            }
        }
        Ok(config)
    }

    /// The settings that decide the format of messages, and so must be the same on all ranks.
    pub(crate) fn wire_settings(&self) -> String {
        let protocols = self.protocols.among(&Protocol::ALL);
        format!(
            "{:?} {:?}",
            self.network,
            (protocols, self.algorithms, self.collective_thresholds, self.message_thresholds)
        )
    }
}

fn set<T>(field: &mut T, value: Option<T>) -> Result<bool> {
    Ok(value.map(|value| *field = value).is_some())
}

fn seconds(text: &str) -> Result<Option<Duration>> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0);
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .map(Some)
        .ok_or_else(|| Error::argument("expected a positive number of seconds, under 1e19"))
}

fn own_switch(text: &str) -> Result<Option<bool>> {
    switch(text).map(Some).ok_or_else(|| Error::argument("expected 0 or 1"))
}

fn own_bytes(text: &str) -> Result<Option<Option<usize>>> {
    let bytes = text.parse().map_err(|_| Error::argument("expected a number of bytes"))?;
    Ok(Some(Some(bytes)))
}

/// A negative number is 0.
fn bytes(text: &str) -> Option<Option<usize>> {
    leading_integer(text).map(|number| Some(number.try_into().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Config> {
        Config::from_variables(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn variables_change_the_defaults() {
        assert_eq!(with("COMM_BACKEND", "HOST").unwrap().backend, Backend::Host);
        assert_eq!(with("COMM_TIMEOUT", "1.5").unwrap().timeout.as_millis(), 1500);
        assert_eq!(with("COMM_LL128_THRESHOLD", "7").unwrap().collective_thresholds.ll128, Some(7));
        assert!(!with("NCCL_P2P_DISABLE", "1").unwrap().peer_access);
    }

    #[test]
    fn nccls_variables_are_read_as_nccl_reads_them() {
        let threshold = |text| with("NCCL_P2P_LL_THRESHOLD", text).unwrap().message_thresholds.ll;
        assert_eq!(["0x4000", "010", "-1", "4k"].map(threshold), [16384, 8, 0, 4].map(Some));
        let level = |text| with("NCCL_P2P_LEVEL", text).unwrap().peer_level.to_string();
        assert_eq!(
            ["LOC", "0", "nvl", "2", "PHB", "9"].map(level),
            ["LOC", "LOC", "NVL", "PXB", "PHB", "SYS"]
        );
        let defaults = format!("{:?}", Config::new(Backend::Auto));
        for (name, value) in [
            ("NCCL_MAX_CTAS", "0"),
            ("NCCL_MAX_CTAS", "-1"),
            ("NCCL_P2P_DISABLE", "true"),
            ("NCCL_P2P_DISABLE", "2"),
            ("NCCL_P2P_LEVEL", "near"),
            ("NCCL_P2P_LL_THRESHOLD", "large"),
            ("NCCL_GRAPH_MIXING_SUPPORT", "2"),
            ("NCCL_SOCKET_FAMILY", "any"),
        ] {
            assert_eq!(format!("{:?}", with(name, value).unwrap()), defaults, "{name}={value}");
        }
    }

    #[test]
    fn a_value_that_cannot_be_honoured_is_named() {
        for (name, value) in [
            ("COMM_BACKEND", "gpu"),
            #[cfg(not(feature = "hip"))]
            ("COMM_BACKEND", "hip"),
            ("COMM_DIRECT", "off"),
            ("COMM_TIMEOUT", "0"),
            ("COMM_TIMEOUT", "nan"),
            ("COMM_TIMEOUT", "5s"),
            ("NCCL_PROTO", "Simple,fast"),
            ("NCCL_PROTO", "LL;Simple"),
            ("NCCL_PROTO", "sum:LL"),
            ("NCCL_ALGO", "Star"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={value:?}: ")), "{message}");
        }
    }
}
