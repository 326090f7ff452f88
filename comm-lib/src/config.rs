use std::time::Duration;

use crate::{Error, Result};

/// Where a communicator's buffers can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// [`Cuda`](Self::Cuda) if the machine has a GPU, otherwise [`Host`](Self::Host).
    Auto,
    /// Ordinary memory.
    Host,
    /// The memory of an NVIDIA GPU. Operations on slices work too.
    Cuda,
}

impl std::str::FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "host" => Ok(Self::Host),
            "cuda" => Ok(Self::Cuda),
            "hip" => Err(Error::argument("this build has no HIP back end")),
            _ => Err(Error::argument("the back ends are auto, host and cuda")),
        }
    }
}

/// The settings of one rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The back end. All ranks must end up with the same one.
    pub backend: Backend,
    /// The GPU's ordinal. Without it, the calling thread's current GPU, or else the first.
    pub device: Option<usize>,
    /// The longest wait for a live peer.
    pub timeout: Duration,
    /// Whether small GPU messages use the LL protocol.
    pub low_latency: bool,
}

impl Config {
    /// The defaults on `backend`, whatever the environment says.
    pub fn new(backend: Backend) -> Self {
        Self { backend, device: None, timeout: Duration::from_secs(600), low_latency: true }
    }

    /// The defaults, changed by `COMM_BACKEND`, `COMM_TIMEOUT` and `NCCL_PROTO`.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// Fills in `device` from the calling thread, for a rank that another thread will join.
    pub fn on_current_device(mut self) -> Self {
        if self.backend != Backend::Host {
            self.device = self.device.or_else(crate::gpu::current_ordinal);
        }
        self
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut config = Self::new(Backend::Auto);
        let mut read = |name: &str, apply: fn(&mut Self, &str) -> Result<()>| match get(name) {
            Some(value) if !value.trim().is_empty() => apply(&mut config, value.trim())
                .map_err(|why| Error::argument(format!("{name}={value:?}: {why}"))),
            _ => Ok(()),
        };
        read("COMM_BACKEND", |config, value| {
            value.parse().map(|backend| config.backend = backend)
        })?;
        read("COMM_TIMEOUT", |config, value| {
            parse_seconds(value).map(|timeout| config.timeout = timeout)
        })?;
        read("NCCL_PROTO", |config, value| {
            allows_low_latency(value).map(|allowed| config.low_latency = allowed)
        })?;
        read("NCCL_ALGO", |_, _| {
            Err(Error::argument("NCCL's algorithms cannot be chosen here; unset it"))
        })?;
        Ok(config)
    }
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| Error::argument("expected a positive number of seconds"))
}

/// Reads NCCL's list of protocols, which a leading `^` inverts.
fn allows_low_latency(list: &str) -> Result<bool> {
    let inverted = list.starts_with('^');
    let list = list.trim_start_matches('^').to_ascii_lowercase();
    let names: Vec<_> = list.split(',').map(str::trim).collect();
    if !names.iter().all(|name| ["ll", "ll128", "simple"].contains(name)) {
        return Err(Error::argument("the protocols are LL, LL128 and Simple"));
    }
    if names.contains(&"simple") == inverted {
        return Err(Error::argument("large messages need Simple, so it must stay allowed"));
    }
    Ok(names.contains(&"ll") != inverted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Config> {
        Config::from_variables(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn variables_change_the_defaults() {
        assert_eq!(with("COMM_BACKEND", "").unwrap().backend, Backend::Auto);
        assert_eq!(with("COMM_BACKEND", "HOST").unwrap().backend, Backend::Host);
        assert_eq!(with("COMM_TIMEOUT", "1.5").unwrap().timeout.as_millis(), 1500);
        for (list, allowed) in
            [("Simple", false), ("^LL", false), ("^LL128", true), ("ll,simple", true)]
        {
            assert_eq!(with("NCCL_PROTO", list).unwrap().low_latency, allowed, "{list}");
        }
    }

    #[test]
    fn a_value_that_cannot_be_honoured_is_named() {
        for (name, value) in [
            ("COMM_BACKEND", "gpu"),
            ("COMM_BACKEND", "hip"),
            ("COMM_TIMEOUT", "0"),
            ("COMM_TIMEOUT", "nan"),
            ("COMM_TIMEOUT", "5s"),
            ("NCCL_PROTO", "LL128"),
            ("NCCL_PROTO", "^Simple"),
            ("NCCL_PROTO", "Simple,fast"),
            ("NCCL_ALGO", "Ring"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={value:?}: ")), "{message}");
        }
    }
}
