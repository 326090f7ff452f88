//! The merge gate: which stages an event asks for, and whether their runs let a change in.

mod audit;
pub mod bot;
mod change;
mod event;
mod plan;

pub use audit::{Audit, group_by_stage};
pub use change::compare_tests;
pub use event::{EventContext, Permission, Trigger, full_hash};
pub use plan::{Plan, short_hash};
