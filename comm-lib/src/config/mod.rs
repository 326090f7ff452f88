//! A rank's settings, and the environment variables that give them.

pub(crate) mod choices;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use crate::log::{self, Subsystem, info};
use crate::{Error, Interrupt, Result};
use choices::{Algorithms, Protocols, Thresholds};

/// Where a communicator's buffers can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A GPU if the machine has one, otherwise [`Host`](Self::Host).
    Auto,
    /// Ordinary memory.
    Host,
    /// The memory of an NVIDIA GPU. Operations on slices work too.
    Cuda,
    /// The memory of an AMD GPU, in a build with the `hip` feature. Operations on slices work too.
    Hip,
}

impl Backend {
    pub(crate) const ALL: [Self; 4] = [Self::Auto, Self::Host, Self::Cuda, Self::Hip];

    /// What `COMM_BACKEND` says.
    pub fn from_env() -> Result<Self> {
        const NAME: &str = "COMM_BACKEND";
        variable(NAME)
            .map_or(Ok(Self::Auto), |value| value.parse().map_err(|why| refusal(NAME, &value, why)))
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl std::str::FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let backend =
            Self::ALL.into_iter().find(|backend| backend.to_string().eq_ignore_ascii_case(name));
        let backend =
            backend.ok_or_else(|| Error::argument("the back ends are auto, host, cuda and hip"))?;
        crate::gpu::check_is_built(backend).map(|()| backend)
    }
}

/// The settings of one rank. The protocols, algorithms and thresholds are the same on all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The back end. All ranks must end up with the same one.
    pub backend: Backend,
    /// The GPU's ordinal. Without it, the calling thread's current GPU, or else the first.
    pub device: Option<usize>,
    /// The longest wait for a live peer.
    pub timeout: Duration,
    /// How long another machine may acknowledge nothing before it counts as dead.
    pub link_timeout: Duration,
    /// The protocols to choose from.
    pub protocols: Protocols,
    /// The algorithms to choose from.
    pub algorithms: Algorithms,
    /// Where collectives change protocol.
    pub collective_thresholds: Thresholds,
    /// Where sends and receives change protocol.
    pub message_thresholds: Thresholds,
    /// Whether GPUs may address each other's memory. If not, data goes through the host.
    pub peer_access: bool,
    /// Whether processes that share a GPU wait on their streams. If not, their kernels spin.
    pub stream_waits: bool,
    /// The most thread blocks of a kernel that waits for peers. The lowest limit of any rank holds for all.
    pub max_blocks: Option<NonZeroUsize>,
    /// How long the first call on a stream waits for the work before it, in order to report a fault
    /// in that work as its own error. At most a quarter of `timeout` is used.
    pub first_call_wait: Duration,
    /// The network interfaces to choose from, as `NCCL_SOCKET_IFNAME` lists them.
    pub interfaces: Option<String>,
    /// Ranks with different names use TCP between them, even on one machine.
    pub machine: Option<String>,
    /// A folder in which the rank keeps a file that says what it waits for.
    pub status_folder: Option<PathBuf>,
    /// Lets another thread end the start.
    pub interrupt: Option<Interrupt>,
}

type Setter = fn(&mut Config, &str) -> Result<()>;

const VARIABLES: [(&str, Setter); 15] = [
    ("COMM_BACKEND", |config, text| set(&mut config.backend, text.parse())),
    ("COMM_TIMEOUT", |config, text| set(&mut config.timeout, seconds(text))),
    ("COMM_LINK_TIMEOUT", |config, text| set(&mut config.link_timeout, seconds(text))),
    ("NCCL_PROTO", |config, text| set(&mut config.protocols, text.parse())),
    ("NCCL_ALGO", |config, text| set(&mut config.algorithms, text.parse())),
    ("COMM_LL_THRESHOLD", |config, text| set(&mut config.collective_thresholds.ll, bytes(text))),
    ("COMM_LL128_THRESHOLD", |config, text| {
        set(&mut config.collective_thresholds.ll128, bytes(text))
    }),
    ("NCCL_P2P_LL_THRESHOLD", |config, text| set(&mut config.message_thresholds.ll, bytes(text))),
    ("NCCL_P2P_LL128_THRESHOLD", |config, text| {
        set(&mut config.message_thresholds.ll128, bytes(text))
    }),
    ("NCCL_P2P_DISABLE", |config, text| set(&mut config.peer_access, switch(text).map(|off| !off))),
    ("COMM_STREAM_WAITS", |config, text| set(&mut config.stream_waits, switch(text))),
    ("NCCL_MAX_CTAS", |config, text| set(&mut config.max_blocks, positive(text))),
    ("NCCL_SOCKET_IFNAME", |config, text| set(&mut config.interfaces, Ok(Some(text.into())))),
    ("NCCL_HOSTID", |config, text| set(&mut config.machine, Ok(Some(text.into())))),
    ("COMM_STATUS_DIR", |config, text| set(&mut config.status_folder, Ok(Some(text.into())))),
];

impl Config {
    /// The defaults on `backend`, whatever the environment says.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            device: None,
            timeout: Duration::from_secs(600),
            link_timeout: Duration::from_millis(1500),
            protocols: Protocols::default(),
            algorithms: Algorithms::default(),
            collective_thresholds: Thresholds::default(),
            message_thresholds: Thresholds::default(),
            peer_access: true,
            stream_waits: true,
            max_blocks: None,
            first_call_wait: Duration::ZERO,
            interfaces: None,
            machine: None,
            status_folder: None,
            interrupt: None,
        }
    }

    /// The defaults, changed by the environment.
    pub fn from_env() -> Result<Self> {
        log::start()?;
        Self::from_variables(variable)
    }

    /// The same, but on `backend` whatever `COMM_BACKEND` says.
    pub fn from_env_on(backend: Backend) -> Result<Self> {
        log::start()?;
        let config =
            Self::from_variables(|name| variable(name).filter(|_| name != "COMM_BACKEND"))?;
        Ok(Self { backend, ..config })
    }

    /// Fills in `device` from the calling thread, for a rank that another thread will join.
    pub fn on_current_device(mut self) -> Self {
        self.device = self.device.or_else(|| crate::gpu::current_ordinal(self.backend));
        self
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut config = Self::new(Backend::Auto);
        for (name, setter) in VARIABLES {
            if let Some(value) = get(name) {
                setter(&mut config, &value).map_err(|why| refusal(name, &value, why))?;
                info!(Subsystem::Env, "{name} set by environment to {value}");
            }
        }
        Ok(config)
    }

    /// The settings that decide what a rank puts on a link.
    pub(crate) fn shared_part(&self) -> String {
        let protocols = self.protocols.among(&choices::Protocol::ALL, "").ok();
        format!(
            "{:?}",
            (protocols, self.algorithms, self.collective_thresholds, self.message_thresholds)
        )
    }
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub(crate) fn refusal(name: &str, value: &str, why: impl std::fmt::Display) -> Error {
    Error::argument(format!("{name}={value:?}: {why}"))
}

fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    value.map(|value| *field = value)
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| Error::argument("expected a positive number of seconds, under 1e19"))
}

fn bytes(text: &str) -> Result<Option<usize>> {
    text.parse().map(Some).map_err(|_| Error::argument("expected a number of bytes"))
}

fn positive(text: &str) -> Result<Option<NonZeroUsize>> {
    text.parse().map(Some).map_err(|_| Error::argument("expected a positive whole number"))
}

fn switch(text: &str) -> Result<bool> {
    match text {
        "0" | "1" => Ok(text == "1"),
        _ => Err(Error::argument("expected 0 or 1")),
    }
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
    fn a_value_that_cannot_be_honoured_is_named() {
        for (name, value) in [
            ("COMM_BACKEND", "gpu"),
            #[cfg(not(feature = "hip"))]
            ("COMM_BACKEND", "hip"),
            ("COMM_TIMEOUT", "0"),
            ("COMM_TIMEOUT", "nan"),
            ("COMM_TIMEOUT", "5s"),
            ("NCCL_PROTO", "^LL,LL128,Simple"),
            ("NCCL_PROTO", "Simple,fast"),
            ("NCCL_PROTO", "LL;Simple"),
            ("NCCL_PROTO", "sum:LL"),
            ("NCCL_ALGO", "NVLS"),
            ("NCCL_ALGO", "Star"),
            ("NCCL_P2P_LL_THRESHOLD", "-1"),
            ("NCCL_P2P_DISABLE", "yes"),
            ("NCCL_MAX_CTAS", "0"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={value:?}: ")), "{message}");
        }
    }
}
