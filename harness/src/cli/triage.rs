//! The options and steps that all commands with a verdict share.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Exit;
use super::options::{AsOfArgs, ConfigArgs, HistoryArgs, ListArgs, Output};
use super::reports::ReportArgs;
use crate::commands::base::BaseSource;
use crate::config::request::{Request, TriageOptions};
use crate::output::console::warn;
use crate::store::history::History;
use crate::store::history::coverage::Coverage;
use harness_triage::error::Result;
use harness_triage::evaluate::{
    Base, Baseline, DenyKind, Gate, HistoryInput, Origin, Policy, RenameCandidates, evaluate,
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
    /// Tell new failures from those of this run, or of the history's runs of this git revision
    #[arg(long, value_name = "RUN_OR_REVISION")]
    base: Option<String>,
    /// Do not fail on failures that the base has too: always (base), or at times (flaky)
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origins(), requires = "base")]
    allow: Vec<Origin>,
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

/// What runs are judged by. It is read before any test runs, so that a mistake costs no time.
pub struct References {
    pub list: List,
    list_name: String,
    /// The lists that `--against` names.
    earlier: Option<List>,
    pub base: Option<BaseSource>,
}

impl TriageArgs {
    pub fn references(&self) -> Result<References> {
        let lists = self.config.lists(&self.list)?;
        let find_base = |name: &String| {
            let root = self.config.load_if_any().unwrap_or_default().map(|config| &*config.root);
            let history = self.history.open(&self.config).unwrap_or_default();
            BaseSource::find(name, root.unwrap_or(Path::new(".")), history.as_ref())
        };
        Ok(References {
            base: self.base.as_ref().map(find_base).transpose()?,
            list: lists.load()?,
            list_name: crate::files::display_path(&lists.main),
            earlier: self.against.as_ref().map(|old| lists.load_earlier(old)).transpose()?,
        })
    }

    /// The options that the record keeps for `--resume`.
    pub fn options(&self, references: &References) -> TriageOptions {
        let absolute =
            |path: &Option<PathBuf>| path.as_ref().and_then(|path| std::path::absolute(path).ok());
        TriageOptions {
            known: absolute(&self.list.known),
            deny: self.deny.clone(),
            base: references.base.as_ref().map(|base| base.resolved.clone()),
            allow: self.allow.clone(),
            as_of: self.as_of.as_of,
            history: absolute(&self.history.location.history),
            no_history: self.history.no_history,
        }
    }

    pub fn default_to(&mut self, request: &Request) {
        let TriageOptions { known, deny, base, allow, as_of, history, no_history } =
            &request.triage_options;
        self.config.default_to(&request.config);
        self.list.known = self.list.known.take().or(known.clone());
        self.deny.extend(deny);
        if self.base.is_none() {
            (self.base, self.allow) = (base.clone(), allow.clone());
        }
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

    /// What the base has to say of the failures in `runs`.
    pub fn base_of(&self, runs: &[Run], references: &References) -> Option<Base> {
        let source = references.base.as_ref()?;
        let read = |history| source.read(runs, Some(&history)).map(Some);
        let with_history = self.with_history("the base lacks the history's runs", read);
        with_history.or_else(|| source.read(runs, None).ok())
    }

    /// The policy without a baseline and a gate.
    pub fn policy<'a>(&'a self, base: Option<&'a Base>) -> Policy<'a> {
        let (today, deny, allow) = (self.as_of.day(), &self.deny, &self.allow);
        Policy { today, deny, base, allow, ..Policy::default() }
    }

    /// Adds a gap to each suite whose tests have mostly turned to skips, and returns those gaps.
    pub fn mark_skips(&self, runs: &mut [Run]) -> Vec<(String, Gap)> {
        self.with_coverage(&[], |coverage| coverage.mark_skips(runs))
    }

    /// Adds the run to the history, and judges it. A shard is added only as part of its merged run.
    pub fn store_and_judge(&self, run: Run, references: &References) -> Result<Exit> {
        let keep = || {
            let history = History::open_or_create(&self.history.location.path(&self.config)?)?;
            let mut import = history.import()?;
            import.add(&run)?;
            import.commit()
        };
        if !self.history.no_history && run.shard.is_none() && !run.has_injected_faults() {
            keep().unwrap_or_else(|error| warn("the run is not in the history", &error));
        }
        self.judge(vec![run], references, None, Vec::new())
    }

    /// Evaluates the runs and writes the reports. `gaps` come from the comparison with the history.
    pub fn judge(
        &self,
        mut runs: Vec<Run>,
        references: &References,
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
        let earlier = references.earlier.as_ref().zip(self.against.as_ref());
        let baseline = earlier.map(|(list, name)| Baseline {
            list,
            name,
            current_name: &references.list_name,
        });
        let base = self.base_of(runs, references);
        let policy = Policy { baseline, gate, ..self.policy(base.as_ref()) };
        let lookup = |candidates: &RenameCandidates| {
            self.with_history("renames are proposed without the history", |history| {
                history.past(&history.suite_records()?, |id| candidates.includes(id))
            })
        };
        let history = HistoryInput { gaps, lookup: Some(&lookup) };
        let report = evaluate(runs, &references.list, policy, history);
        self.output.show(&report)?;
        let history =
            || self.with_history("the page omits the history", |history| Ok(Some(history)));
        self.reports.write(&report, runs, history)?;
        Ok(report.verdict().into())
    }
}

fn origins() -> impl TypedValueParser<Value = Origin> {
    PossibleValuesParser::new(["base", "flaky"]).try_map(|name| serde_json::from_value(name.into()))
}

/// `DenyKind` belongs to another crate, so it cannot implement `ValueEnum` here.
fn deny_kinds() -> impl TypedValueParser<Value = DenyKind> {
    let names = PossibleValuesParser::new(["now-passing", "stale", "flaky", "orphan"]);
    names.try_map(|name| serde_json::from_value(name.into()))
}
