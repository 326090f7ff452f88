//! Collective communication between threads, processes and machines, in host or GPU memory.
//!
//! Ranks share a [`UniqueId`] and each joins a [`Communicator`]. [`Collectives`] has the
//! operations on slices, [`Group`] runs several at once, and [`Communicator::on`] queues work on
//! a CUDA stream.
//!
//! ```
//! use comm_lib::{Backend, Collectives, Communicator, Config, ReduceOp, UniqueId};
//!
//! let mut config = Config::new(Backend::Host);
//! config.interfaces = Some("lo".into());
//! let id = UniqueId::for_config(&config)?;
//! std::thread::scope(|scope| {
//!     for rank in 0..3 {
//!         let config = &config;
//!         scope.spawn(move || {
//!             let comm = Communicator::join(&id, rank, 3, config).unwrap();
//!             let mut values = [rank as f32, 1.0];
//!             comm.all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
//!             assert_eq!(values, [3.0, 3.0]);
//!         });
//!     }
//! });
//! # Ok::<(), comm_lib::Error>(())
//! ```

#![warn(missing_docs)]

mod allocation;
mod call;
mod communicator;
mod config;
mod datatype;
mod error;
mod estimate;
mod fork;
mod gpu;
mod group;
mod host;
mod id;
mod interrupt;
mod launcher;
mod log;
mod net;
mod offspring;
mod reduction;
mod signature;
mod slices;
mod streams;
mod team;
mod thread;

pub use allocation::Allocation;
pub use call::{Call, Operation};
pub use communicator::Communicator;
pub use config::choices::{Algorithms, Protocols, Thresholds};
pub use config::{Backend, Config, PeerLevel};
pub use datatype::{DataType, Element};
pub use error::{Error, ErrorKind, Result};
pub use group::{Group, GroupedComm};
pub use id::UniqueId;
pub use interrupt::AbortHandle;
pub use log::warn;
pub use offspring::SplitConfig;
pub use reduction::{Factor, PreMulSum, ReduceOp, Reduction};
pub use slices::Collectives;
pub use streams::OnStream;
pub use {cudarc, float8, half, num_complex};

/// For the C interface and the packaging of this workspace. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::config::variables::{switch, variable};
    pub use crate::fork::PerProcess;
    pub use crate::gpu::package_kernels;
    pub use crate::log::{log_setting, start as reload_log};
    pub use crate::thread::spawn;
}

/// The release of NCCL whose interface and settings this library follows.
const NCCL_VERSION: &str = "2.32.3";
