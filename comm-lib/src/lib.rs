//! Collective communication between threads, processes and nodes, in host or GPU memory.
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

// docs/architecture.md has the order of these layers.
mod api;
mod bootstrap;
mod collective;
mod config;
mod env;
mod gpu;
mod health;
mod host;
mod log;
mod net;
mod os;
mod transport;
mod tuning;
mod types;

pub use api::{
    Allocation, Collectives, Communicator, Group, GroupedComm, OnStream, Registration, SplitConfig,
};
pub use bootstrap::UniqueId;
pub use collective::{Call, Operation};
pub use config::{AbortHandle, Algorithms, Config, Network, PeerLevel, Protocols, Thresholds};
pub use log::warn;
pub use types::{
    Backend, DataType, Element, Error, ErrorKind, Factor, PreMulSum, ReduceOp, Reduction, Result,
};
pub use {cudarc, float8, half, num_complex};

/// For the C interface and the packaging of this workspace. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::env::{switch, variable};
    pub use crate::gpu::package_kernels;
    pub use crate::log::{log_setting, start as reload_log};
    pub use crate::os::fork::PerProcess;
    pub use crate::os::thread::spawn;
}

/// The release of NCCL whose interface and settings this library follows.
const NCCL_VERSION: &str = "2.32.3";
