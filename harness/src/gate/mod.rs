//! The merge gate: which stages an event asks for, and whether their runs let a change in.

mod audit;
mod bot;
mod content;
mod event;
mod plan;

pub use audit::{Gate, Required, short};
pub use content::Checkout;
pub use event::{Occasion, Payloads, Permission};
pub use plan::{Action, Plan};
