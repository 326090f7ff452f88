//! What each command works out. `cli` parses its options, and `output` prints its result.

pub mod diff;
pub mod doctor;
pub mod gate;
pub mod history;
pub mod init;
pub mod timeouts;
pub mod update;
