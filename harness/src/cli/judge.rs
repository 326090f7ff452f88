//! Judging runs, and `replay`, which does nothing else.

use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOf, ConfigPlace, HistoryUse, Labels};
use super::lists::ListPlace;
use super::output::{Exit, Output, say, warn};
use super::reports::Reports;
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::history::History;
use crate::known::List;
use crate::model::Run;
use crate::past::Past;
use crate::run::{Request, Terms};
use crate::shard::{self, Shard};
use crate::triage::{self, Against, Rot, Suspects};

#[derive(Args)]
pub struct Judging {
    #[command(flatten)]
    list: ListPlace,
    /// Let these fail the gate too
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    deny: Vec<Rot>,
    /// Compare with an earlier list: a file, or a git revision of this one
    #[arg(long, value_name = "FILE_OR_REVISION")]
    pub against: Option<String>,
    #[command(flatten)]
    pub as_of: AsOf,
    #[command(flatten)]
    pub config: ConfigPlace,
    #[command(flatten)]
    pub history: HistoryUse,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub reports: Reports,
}

pub struct LoadedLists {
    pub current: List,
    name: String,
    /// Those that `--against` names.
    earlier: Option<List>,
}

impl Judging {
    pub fn lists(&self) -> Result<LoadedLists> {
        let lists = self.config.lists(&self.list)?;
        Ok(LoadedLists {
            current: lists.load()?,
            name: crate::text::shown(&lists.main),
            earlier: self.against.as_ref().map(|old| lists.load_earlier(old)).transpose()?,
        })
    }

    /// What a resumed run is to remember.
    pub fn terms(&self) -> Terms {
        let absolute =
            |path: &Option<PathBuf>| path.as_ref().and_then(|path| std::path::absolute(path).ok());
        Terms {
            known: absolute(&self.list.known),
            deny: self.deny.clone(),
            as_of: self.as_of.as_of,
            history: absolute(&self.history.place.history),
            no_history: self.history.no_history,
        }
    }

    pub fn default_to(&mut self, request: &Request) {
        let Terms { known, deny, as_of, history, no_history } = &request.terms;
        self.config.default_to(&request.config);
        self.list.known = self.list.known.take().or(known.clone());
        self.deny.extend(deny);
        self.as_of.as_of = self.as_of.as_of.or(*as_of);
        if !self.history.is_named() && !self.history.no_history {
            (self.history.place.history, self.history.no_history) = (history.clone(), *no_history);
        }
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

    /// A shard comes into the history only as a part of its merged run.
    pub fn keep_and_judge(&self, run: Run, lists: &LoadedLists) -> Result<Exit> {
        let keep = || {
            let mut history = History::open_or_create(&self.history.place.path(&self.config)?)?;
            let mut import = history.import()?;
            import.add(&run)?;
            import.commit()
        };
        if !self.history.no_history && run.shard.is_none() {
            keep().unwrap_or_else(|error| warn("the run is not in the history", &error));
        }
        self.judge(vec![run], lists)
    }

    pub fn judge(&self, runs: Vec<Run>, lists: &LoadedLists) -> Result<Exit> {
        self.judge_for(None, runs, lists)
    }

    pub fn judge_for(
        &self,
        gate: Option<Gate>,
        mut runs: Vec<Run>,
        lists: &LoadedLists,
    ) -> Result<Exit> {
        let LoadedLists { current: list, name: own_name, earlier } = lists;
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
            judgement.against = Some(Against::new((name, &judge(earlier)), (own_name, &judgement)));
        }
        if let Some(suspects) = Suspects::find(&judgement, list) {
            let past = self.past_of(&suspects);
            judgement.renames = suspects.decide(&past);
        }
        judgement.group_failures();
        if let Some(gate) = gate {
            gate.join(&mut judgement, (list, earlier.as_ref()));
        }
        self.output.show(&judgement)?;
        let history = || {
            let opened = self.history.open(&self.config);
            opened.inspect_err(|error| warn("the page lacks the history", error)).ok()?
        };
        self.reports.write(&judgement, runs, history)?;
        Ok(judgement.verdict.into())
    }
}

#[derive(Args)]
pub struct Replay {
    /// XML files, run folders, folders, .gz and .zip files, or - for standard input
    #[arg(required = true, value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    /// Judge this shard alone, as its run did. Otherwise all its set must be there
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    judging: Judging,
}

impl Replay {
    pub fn execute(self) -> Result<Exit> {
        self.judging.reports.prepare()?;
        // Nobody waits for it if the list is broken.
        let runs = std::thread::spawn(move || self.labels.load(&self.paths));
        let lists = self.judging.lists()?;
        if self.judging.history.is_named() {
            self.judging.history.open(&self.judging.config)?;
        }
        let runs = runs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let mut runs: Vec<_> = runs.into_iter().flatten().collect();
        match self.shard {
            None => shard::require_whole_sets(&mut runs),
            Some(shard) if runs.iter().all(|run| run.shard == Some(shard)) => {}
            Some(shard) => {
                return Err(Error(format!("--shard {shard}: not all of this is that shard")));
            }
        }
        self.judging.judge(runs, &lists)
    }
}

#[derive(Args)]
pub struct Report {
    /// The page
    #[arg(long, value_name = "FILE", default_value = "report.html", conflicts_with = "html")]
    out: PathBuf,
    #[command(flatten)]
    replay: Replay,
}

impl Report {
    pub fn execute(mut self) -> Result<Exit> {
        let page = self.replay.judging.reports.html.get_or_insert(self.out).clone();
        self.replay.execute().inspect(|_| say(&format!("Wrote {}", page.display())))
    }
}
