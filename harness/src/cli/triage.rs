//! The options and steps that all commands with a verdict share.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Exit;
use super::options::{AsOfArgs, ConfigArgs, HistoryArgs, ListArgs, Output};
use super::reports::ReportArgs;
use crate::config::request::{Request, TriageOptions};
use crate::output::console::warn;
use crate::store::history::History;
use crate::store::history::coverage::Coverage;
use harness_triage::error::Result;
use harness_triage::evaluate::{
    Baseline, DenyKind, Gate, HistoryInput, Policy, RenameCandidates, evaluate,
};
use harness_triage::known::List;
use harness_triage::model::{Gap, Run, SuiteRun};

#[derive(Args)]
pub struct TriageArgs {
    #[command(flatten)]
    list: ListArgs,
    /// Also fail on these findings
    #[arg(long, value_name = "WHAT", value_delimiter = ',', value_parser = deny_kinds())]
    deny: Vec<DenyKind>,
    /// Compare with an earlier list: a file, or a git revision of this one
    #[arg(long, value_name = "FILE_OR_REVISION")]
    pub against: Option<String>,
    #[command(flatten)]
    pub as_of: AsOfArgs,
    #[command(flatten)]
    pub config: ConfigArgs,
    #[command(flatten)]
    pub history: HistoryArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub reports: ReportArgs,
}

pub struct LoadedLists {
    pub current: List,
    name: String,
    /// The lists that `--against` names.
    earlier: Option<List>,
}

impl TriageArgs {
    pub fn lists(&self) -> Result<LoadedLists> {
        let lists = self.config.lists(&self.list)?;
        Ok(LoadedLists {
            current: lists.load()?,
            name: crate::files::display_path(&lists.main),
            earlier: self.against.as_ref().map(|old| lists.load_earlier(old)).transpose()?,
        })
    }

    /// The options that the record keeps for `--resume`.
    pub fn options(&self) -> TriageOptions {
        let absolute =
            |path: &Option<PathBuf>| path.as_ref().and_then(|path| std::path::absolute(path).ok());
        TriageOptions {
            known: absolute(&self.list.known),
            deny: self.deny.clone(),
            as_of: self.as_of.as_of,
            history: absolute(&self.history.location.history),
            no_history: self.history.no_history,
        }
    }

    pub fn default_to(&mut self, request: &Request) {
        let TriageOptions { known, deny, as_of, history, no_history } = &request.triage_options;
        self.config.default_to(&request.config);
        self.list.known = self.list.known.take().or(known.clone());
        self.deny.extend(deny);
        self.as_of.as_of = self.as_of.as_of.or(*as_of);
        if !self.history.is_named() && !self.history.no_history {
            (self.history.location.history, self.history.no_history) =
                (history.clone(), *no_history);
        }
    }

    /// Reads from the history, if there is one. A verdict needs no history, so an error only
    /// draws a warning with this `effect`.
    fn with_history<T: Default>(&self, effect: &str, read: impl FnOnce(History) -> Result<T>) -> T {
        let history = self.history.open(&self.config);
        let result = history.and_then(|history| history.map_or(Ok(T::default()), read));
        result.inspect_err(|error| warn(effect, error)).unwrap_or_default()
    }

    pub fn with_coverage<T: Default>(
        &self,
        allow_missing: &[String],
        compare: impl FnOnce(&Coverage) -> Result<T>,
    ) -> T {
        self.with_history("the run is not compared with earlier ones", |history| {
            let config = self.config.load_if_any().unwrap_or_default();
            compare(&Coverage::new(&history, config, allow_missing)?)
        })
    }

    /// The policy without a baseline and a gate.
    pub fn policy(&self) -> Policy<'_> {
        Policy { today: self.as_of.day(), deny: &self.deny, ..Policy::default() }
    }

    /// Adds a gap to each suite whose tests have mostly turned to skips, and returns those gaps.
    pub fn mark_skips(&self, runs: &mut [Run]) -> Vec<(String, Gap)> {
        self.with_coverage(&[], |coverage| coverage.mark_skips(runs))
    }

    /// Adds the run to the history, and judges it. A shard is added only as part of its merged run.
    pub fn store_and_judge(&self, run: Run, lists: &LoadedLists) -> Result<Exit> {
        let keep = || {
            let history = History::open_or_create(&self.history.location.path(&self.config)?)?;
            let mut import = history.import()?;
            import.add(&run)?;
            import.commit()
        };
        if !self.history.no_history && run.shard.is_none() {
            keep().unwrap_or_else(|error| warn("the run is not in the history", &error));
        }
        self.judge(vec![run], lists, None, Vec::new())
    }

    /// Evaluates the runs and writes the reports. `gaps` come from the comparison with the history.
    pub fn judge(
        &self,
        mut runs: Vec<Run>,
        lists: &LoadedLists,
        gate: Option<Gate>,
        gaps: Vec<Gap>,
    ) -> Result<Exit> {
        self.as_of.apply_to(&mut runs);
        if runs.iter().flat_map(|run| &run.suites).any(SuiteRun::has_import_error) {
            self.with_history("hidden tests are not counted", |history| {
                history.add_hidden_tests(&mut runs)
            });
        }
        // Freeing a million tests takes time, and the process is about to end.
        let runs = runs.leak();
        let earlier = lists.earlier.as_ref().zip(self.against.as_ref());
        let baseline =
            earlier.map(|(list, name)| Baseline { list, name, current_name: &lists.name });
        let policy = Policy { baseline, gate, ..self.policy() };
        let lookup = |candidates: &RenameCandidates| {
            self.with_history("renames are proposed without the history", |history| {
                history.past(&history.suite_records()?, |id| candidates.includes(id))
            })
        };
        let history = HistoryInput { gaps, lookup: Some(&lookup) };
        let report = evaluate(runs, &lists.current, policy, history);
        self.output.show(&report)?;
        let history =
            || self.with_history("the page omits the history", |history| Ok(Some(history)));
        self.reports.write(&report, runs, history)?;
        Ok(report.verdict().into())
    }
}

/// `DenyKind` belongs to another crate, so it cannot implement `ValueEnum` here.
fn deny_kinds() -> impl TypedValueParser<Value = DenyKind> {
    let names = PossibleValuesParser::new(["now-passing", "stale", "flaky", "orphan"]);
    names.try_map(|name| serde_json::from_value(name.into()))
}
