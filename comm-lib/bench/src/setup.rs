//! The options that hold for all points of one measuring process.

use serde::{Deserialize, Serialize};

/// A value's spelling on the command line and in JSON.
pub fn name(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().into()
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum BufferKind {
    /// From cuMemAlloc, like PyTorch's tensors
    #[default]
    Plain,
    /// From ncclMemAlloc, and registered as symmetric windows
    Windows,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Datatype {
    #[default]
    Float32,
    Bfloat16,
}

impl Datatype {
    pub fn size(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Bfloat16 => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::Args)]
pub struct Setup {
    /// Make each rank a process instead of a thread
    #[arg(long)]
    pub processes: bool,
    /// Where the send and receive buffers come from
    #[arg(long, default_value = "plain")]
    pub buffers: BufferKind,
    /// The type of the buffers' elements
    #[arg(long, default_value = "float32")]
    pub datatype: Datatype,
}

impl Setup {
    pub fn describe(self, ranks: usize) -> String {
        let noun = if self.processes { "processes" } else { "ranks" };
        format!("{ranks} {noun}, {}, {}", name(&self.buffers), name(&self.datatype))
    }

    /// The arguments that give a child process this setup.
    pub fn arguments(self) -> impl Iterator<Item = String> {
        let buffers = format!("--buffers={}", name(&self.buffers));
        let datatype = format!("--datatype={}", name(&self.datatype));
        [buffers, datatype].into_iter().chain(self.processes.then(|| "--processes".into()))
    }
}
