//! `init`, `doctor` and `pack`, which get a project and a node ready.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::options::{ConfigArgs, Output};
use super::{Exit, report_error};
use crate::commands::doctor;
use crate::commands::init::{self, Project};
use crate::output::console::print;
use crate::runner;
use crate::store::lists::Lists;
use harness_triage::error::Result;

value_enum!(Project: Pytest "pytest", Ctest "ctest", Cargo "cargo");

#[derive(Args)]
pub struct Init {
    /// The kind of project [default: every kind detected in this directory]
    #[arg(long, value_name = "KIND")]
    kind: Vec<Project>,
}

impl Init {
    pub fn execute(self) -> Result<Exit> {
        let files = init::init(&self.kind)?.join(" and ");
        print(|out| writeln!(out, "Wrote {files}. Next: `harness doctor`, then `harness run`"))?;
        Ok(Exit::Passed)
    }
}

#[derive(Args)]
pub struct Doctor {
    /// Only the suites of this scope [default: all suites]
    #[arg(long, value_name = "NAME")]
    scope: Option<String>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub fn execute(self) -> Result<Exit> {
        let config = self.config.load()?;
        let all = || Ok(config.suites.iter().collect());
        let suites = self.scope.map_or_else(all, |scope| config.suites_in(&scope))?;
        let diagnosis = doctor::examine(config, &suites, &Lists::new(None, Some(config)).paths())?;
        self.output.show(&diagnosis)?;
        Ok(if diagnosis.missing.is_empty() { Exit::Passed } else { Exit::Incomplete })
    }
}

#[derive(Args)]
pub struct Pack {
    /// The output directory for the binaries
    #[arg(value_name = "DIR")]
    dir: PathBuf,
    /// Select the suites of this scope
    #[arg(long, value_name = "NAME", default_value = "smoke")]
    scope: String,
    #[command(flatten)]
    config: ConfigArgs,
}

impl Pack {
    pub fn execute(self) -> Result<Exit> {
        let config = self.config.load()?;
        let packed = runner::pack(config, &config.suites_in(&self.scope)?, &self.dir);
        Ok(packed.map_or_else(|error| report_error(&error, Exit::Incomplete), |()| Exit::Passed))
    }
}
