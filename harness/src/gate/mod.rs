//! The merge gate: which stages an event asks for, and whether their runs let a change in.

mod audit;
mod bot;
mod change;
mod content;
mod event;
mod plan;

pub use audit::{Gate, Required, short};
pub use change::FewerTests;
pub use content::Checkout;
pub use event::{Occasion, Payloads, Permission, Trigger, full_hash};
pub use plan::{Action, Plan};
