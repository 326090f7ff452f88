//! The harness as its users meet it: the real binary, on real runners and reports.

mod ctest;
mod diff;
mod explain;
mod first_steps;
mod fork_server;
mod history;
mod inputs;
mod library;
mod lint;
mod list_entries;
mod log_checks;
mod mocks;
mod replay;
mod run_folder;
mod runners;
mod scheduling;
mod selection;
mod setup;
mod shards;
mod stuck_ranks;
mod supervision;
mod support;
mod update;
mod update_file;
mod virtual_gpus;
mod workers;
