//! The harness as its users meet it: the real binary, on real runners and reports.

mod diff;
mod explain;
mod history;
mod inputs;
mod lint;
mod list_entries;
mod replay;
mod run_folder;
mod runners;
mod setup;
mod support;
mod update;
mod update_file;
