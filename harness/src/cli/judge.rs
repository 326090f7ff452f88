//! `run` and `replay`, which end in a verdict.

use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOf, ConfigPlace, GivenFacts, HistoryUse, Labels, ListPlace};
use super::output::{Exit, Output, complain, warn};
use crate::error::Result;
use crate::history::History;
use crate::known::{self, List};
use crate::model::Run;
use crate::past::Past;
use crate::run;
use crate::triage::{self, Against, Rot, Suspects};

#[derive(Args)]
struct Judging {
    #[command(flatten)]
    list: ListPlace,
    /// Let these fail the gate too
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    deny: Vec<Rot>,
    /// Compare with an earlier list: a file, or a git revision of this one
    #[arg(long, value_name = "FILE_OR_REVISION")]
    against: Option<String>,
    #[command(flatten)]
    as_of: AsOf,
    #[command(flatten)]
    config: ConfigPlace,
    #[command(flatten)]
    history: HistoryUse,
    #[command(flatten)]
    output: Output,
}

/// The list, and the one that `--against` names.
struct Lists(List, Option<List>);

impl Judging {
    fn lists(&self) -> Result<Lists> {
        let earlier = |old: &String| known::earlier_list(old, &self.list.path(&self.config)?);
        Ok(Lists(self.list.load(&self.config)?, self.against.as_ref().map(earlier).transpose()?))
    }

    /// The history has no say in a verdict, so trouble with it is only a warning.
    fn past_of(&self, suspects: &Suspects) -> Past {
        let read = || match self.history.open(&self.config)? {
            Some(history) => history.past(&history.visits()?, |id| suspects.concern(id)),
            None => Ok(Past::new()),
        };
        read()
            .inspect_err(|error| warn("renames are proposed without the history", error))
            .unwrap_or_default()
    }

    fn judge(&self, mut runs: Vec<Run>, Lists(list, earlier): &Lists) -> Result<Exit> {
        self.as_of.put_on(&mut runs);
        // Freeing a million tests takes time, and the process is about to end.
        let runs = runs.leak();
        let judge = |list| {
            let mut judgement = triage::judge(runs, list, self.as_of.day());
            judgement.deny(&self.deny);
            judgement
        };
        let mut judgement = judge(list);
        if let (Some(name), Some(earlier)) = (&self.against, earlier) {
            let own_name = crate::text::shown(&self.list.path(&self.config)?);
            judgement.against =
                Some(Against::new((name, &judge(earlier)), (&own_name, &judgement)));
        }
        if let Some(suspects) = Suspects::find(&judgement, list) {
            let past = self.past_of(&suspects);
            judgement.renames = suspects.decide(&past);
        }
        judgement.group_failures();
        self.output.show(&judgement).map(|()| judgement.verdict.into())
    }
}

#[derive(Args)]
pub struct RunCommand {
    /// Take the suites of this scope
    #[arg(long, value_name = "NAME", default_value = "smoke")]
    scope: String,
    #[command(flatten)]
    options: run::Options,
    #[command(flatten)]
    given: GivenFacts,
    #[command(flatten)]
    judging: Judging,
}

impl RunCommand {
    pub fn execute(&self) -> Result<Exit> {
        let (config, lists) = (self.judging.config.load()?, self.judging.lists()?);
        let run =
            match run::prepare(&config, &self.scope, &self.options)?.execute(&self.given.facts) {
                Ok(run) => run,
                Err(error) => return Ok(complain(&error, Exit::Incomplete)),
            };
        if !self.judging.history.no_history {
            self.record(&run).unwrap_or_else(|error| warn("the run is not in the history", &error));
        }
        self.judging.judge(vec![run], &lists)
    }

    fn record(&self, run: &Run) -> Result<()> {
        let mut history =
            History::open_or_create(&self.judging.history.place.path(&self.judging.config)?)?;
        let mut import = history.import()?;
        import.add(run)?;
        import.commit()
    }
}

#[derive(Args)]
pub struct Replay {
    /// XML files, run folders, folders, .gz and .zip files, or - for standard input
    #[arg(required = true, value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    judging: Judging,
}

impl Replay {
    pub fn execute(self) -> Result<Exit> {
        // Nobody waits for it if the list is broken.
        let runs = std::thread::spawn(move || self.labels.load(&self.paths));
        let lists = self.judging.lists()?;
        if self.judging.history.is_named() {
            self.judging.history.open(&self.judging.config)?;
        }
        let runs = runs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        self.judging.judge(runs.into_iter().flatten().collect(), &lists)
    }
}
