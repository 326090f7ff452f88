//! The public Rust API. It validates calls, and hands them to the host or the GPU back end.

mod allocation;
mod communicator;
mod group;
mod raw;
mod registration;
mod slices;
mod split;
mod streams;

pub use allocation::Allocation;
pub use communicator::Communicator;
pub use group::{Group, GroupedComm};
pub use registration::Registration;
pub use slices::Collectives;
pub use split::SplitConfig;
pub use streams::OnStream;
