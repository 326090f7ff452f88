//! The harness as its users meet it: the real binary, on real runners and reports.

mod lint;
mod list_entries;
mod replay;
mod run_folder;
mod runners;
mod setup;
mod support;
