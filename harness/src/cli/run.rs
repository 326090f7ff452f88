//! `run` and `list`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::Args;

use super::inputs::{ConfigPlace, GivenFacts};
use super::judge::Judging;
use super::output::{Exit, Output, complain};
use crate::config::{Config, Time};
use crate::error::{At, Error, Result};
use crate::record;
use crate::run::{self, Prepared, Request, Selection, Stop, Tries};
use crate::triage::Expectations;

#[derive(Args)]
pub struct RunCommand {
    /// The run folder, which must be new or empty [default: a new one in the config's cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Finish the run in this folder, with the options that it was started with
    #[arg(long, value_name = "DIR", conflicts_with_all = ["Selection", "Tries", "out", "facts"])]
    resume: Option<PathBuf>,
    #[command(flatten)]
    given: GivenFacts,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    tries: Tries,
    /// The CPU slots that tests share [default: the config's, then the number of cores]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroU16>,
    /// Stop the whole run after this long, such as 50m [default: the config's]
    #[arg(long, value_name = "TIME")]
    deadline: Option<Time>,
    #[command(flatten, next_help_heading = "Judging")]
    judging: Judging,
}

fn stopped(stop: Stop) -> Result<Exit> {
    match stop {
        Stop::Refused(error) => Err(error),
        Stop::Broken(error) => Ok(complain(&error, Exit::Incomplete)),
    }
}

impl RunCommand {
    pub fn of(
        selection: Selection,
        out: Option<PathBuf>,
        given: GivenFacts,
        judging: Judging,
    ) -> Self {
        let tries = Tries::default();
        Self { out, resume: None, given, selection, tries, jobs: None, deadline: None, judging }
    }

    pub fn execute(mut self) -> Result<Exit> {
        self.judging.reports.prepare()?;
        let resumed = self.resume.as_deref().map(open_to_resume).transpose()?;
        let stored = resumed.as_ref().map(|(.., run)| Request::of(run)).transpose()?;
        stored.iter().for_each(|request| self.judging.default_to(request));
        let (config, lists) = (self.judging.config.load()?, self.judging.lists()?);
        let mut request = match stored {
            Some(request) => request,
            None => Request {
                tries: self.tries,
                terms: self.judging.terms(),
                ..Request::new(config, self.selection, &self.given.facts)?
            },
        };
        request.jobs = self.jobs.or(request.jobs);
        let expectations = Expectations::new(&lists.current, self.judging.as_of.day());
        let prepared = Prepared::new(config, &request, &expectations)?;
        let deadline = self.deadline.or(config.deadline).map(|Time(deadline)| deadline);
        let history = self.judging.history.open(&self.judging.config).unwrap_or_default();
        let (ran, folder) = match resumed {
            Some((folder, record, earlier)) => {
                (prepared.resume((&folder, record, &earlier), deadline, history.as_ref()), folder)
            }
            None => {
                let folder = run::new_folder(self.out.as_deref(), &config.cache.join("runs"))?;
                (prepared.start(&folder, deadline, history.as_ref()), folder)
            }
        };
        match ran {
            Ok(mut run) => {
                let unrecorded = self.judging.record_skips(&mut run, &folder).err();
                run.problems.extend(unrecorded.map(|error| error.0));
                self.judging.keep_and_judge(run, &lists)
            }
            Err(stop) => stopped(stop),
        }
    }
}

/// The record is locked before it is read.
fn open_to_resume(
    folder: &std::path::Path,
) -> Result<(PathBuf, record::Writer, crate::model::Run)> {
    let folder = folder.canonicalize().at(folder)?;
    if !folder.join(record::FILE).exists() {
        return Err(Error(format!("{} holds no run to resume", crate::text::shown(&folder))));
    }
    let (record, earlier) = (record::Writer::reopen(&folder)?, record::read_folder(&folder)?);
    Ok((folder, record, earlier))
}

#[derive(Args)]
pub struct ListCommand {
    #[command(flatten)]
    config: ConfigPlace,
    #[command(flatten)]
    list: super::lists::ListPlace,
    #[command(flatten)]
    given: GivenFacts,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl ListCommand {
    pub fn execute(self) -> Result<Exit> {
        let config: &Config = self.config.load()?;
        let list = self.config.lists(&self.list)?.load()?;
        let request = Request::new(config, self.selection, &self.given.facts)?;
        let expectations = Expectations::new(&list, chrono::Utc::now().date_naive());
        match Prepared::new(config, &request, &expectations)?.list() {
            Ok(tests) => self
                .output
                .show(&tests)
                .map(|()| if tests.gaps.is_empty() { Exit::Passed } else { Exit::Incomplete }),
            Err(stop) => stopped(stop),
        }
    }
}
