//! The logic of the commands. `cli` parses their options, and `output` prints their results.

pub mod base;
pub mod blame;
pub mod diff;
pub mod doctor;
pub mod gate;
pub mod history;
pub mod import;
pub mod init;
pub mod merge;
pub mod perf;
pub mod status;
pub mod timeouts;
pub mod update;
