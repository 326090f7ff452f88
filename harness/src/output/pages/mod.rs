//! The page of each command's result.

mod diff;
mod doctor;
mod gate;
mod history;
mod listing;
mod perf;
mod timeouts;
mod update;
pub mod verdict;
