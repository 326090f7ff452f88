//! Hands the faults of `--inject` to the preload library, and checks that they fired.

use std::path::PathBuf;
use std::process::Command;

use super::Context;
use crate::config::fault::Fault;
use crate::preload::{self, variables};
use harness_triage::error::{At, Result};
use harness_triage::model::GapKind;

/// It is in the run directory, to survive a resume.
fn fired_dir(context: &Context) -> PathBuf {
    context.dir.join("faults")
}

pub fn apply_to(context: &Context, command: &mut Command) -> Result<()> {
    let (faults, dir) = (&context.request.selection.faults, fired_dir(context));
    // Set even if empty, since a harness may run inside a test of another.
    preload::set_variable(
        command,
        variables::FAULTS,
        Vec::from_iter(faults.iter().map(Fault::fields)).join(";"),
    );
    if !faults.is_empty() {
        std::fs::create_dir_all(&dir).at(&dir)?;
        preload::set_variable(command, variables::FIRED, dir);
    }
    Ok(())
}

/// A run in which a fault never fired has not tested what it was to.
pub fn verify(context: &Context) {
    for (index, fault) in context.request.selection.faults.iter().enumerate() {
        if !fired_dir(context).join(index.to_string()).exists() {
            context
                .sink
                .transient_problem(None, GapKind::FaultNotFired.gap(fault.why_never_fired()));
        }
    }
}
