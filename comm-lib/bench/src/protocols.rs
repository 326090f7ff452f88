//! Measures a library under each protocol, to show where one overtakes another.

use std::process::ExitCode;

use anyhow::Result;

use crate::record::{Log, PROTOCOLS, Side, protocol_setting};
use crate::setup::Setup;
use crate::sweep::Sweep;
use crate::trial::{self, Trial};

#[derive(clap::Args)]
#[command(
    mut_arg("modes", |modes| modes.default_value("graph")),
    mut_arg("min_bytes", |bytes| bytes.default_value("256")),
    mut_arg("max_bytes", |bytes| bytes.default_value("8388608")),
    mut_arg("step_factor", |factor| factor.default_value("2"))
)]
pub struct Options {
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    trial: trial::Options,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.sweep.validate()?;
    let mut log = Log::new(options.trial.save.as_deref())?;
    for ranks in options.sweep.ranks.iter().map(|ranks| *ranks as usize) {
        for setting in PROTOCOLS.map(protocol_setting) {
            let trial = Trial { options: &options.trial, side: Side::Protocol, setting, ranks };
            trial.sweep(&options.sweep, options.setup, &mut log)?;
        }
    }
    crate::report::print(&log.records, false)
}
