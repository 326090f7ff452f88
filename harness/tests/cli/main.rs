//! The harness as its users meet it: the real binary, on real runners and reports.

mod ctest;
mod diff;
mod explain;
mod first_steps;
mod history;
mod inputs;
mod lint;
mod list_entries;
mod log_checks;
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
mod workers;
