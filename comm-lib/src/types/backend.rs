use super::{Error, Result};

/// Where a communicator's buffers can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A GPU if the node has one, otherwise [`Host`](Self::Host).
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

    pub(crate) fn check_is_built(self) -> Result<()> {
        match self == Self::Hip && !cfg!(feature = "hip") {
            true => {
                Err(Error::argument("this build has no HIP back end; build with `--features hip`"))
            }
            false => Ok(()),
        }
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
        backend.check_is_built().map(|()| backend)
    }
}
