//! The test that `blame` is asked about, and an earlier run in which it failed.

use std::path::PathBuf;

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Input;
use crate::config::request::Selection;
use crate::config::{DEFAULT_SCOPE, Suite};
use crate::input;
use crate::store::recent::Recent;
use harness_triage::error::Result;
use harness_triage::history::TestRecord;
use harness_triage::known::key;
use harness_triage::model::{
    self, Failure, GapKind, LIBRARY_FILE, Run, SuiteRun, TestId, TestResult,
};
use harness_triage::signature::Signature;
use harness_triage::text::first_names;

const NAMES_SHOWN: usize = 5;
/// How many of the history's failures are tried for a run directory that still exists.
const RUNS_SEARCHED: usize = 10;

/// One test in one variant of a suite.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Target {
    pub suite: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    #[serde(flatten)]
    pub id: TestId,
}

impl Target {
    /// A trial has one library, so the axis that several `--library` options add is left out.
    pub fn new(suite: &SuiteRun, id: &TestId) -> Self {
        let axes = suite.variant().into_iter().flat_map(|variant| variant.split(','));
        let axes: Vec<_> =
            axes.filter(|axis| !axis.starts_with(&format!("{LIBRARY_FILE}="))).collect();
        let variant = (!axes.is_empty()).then(|| axes.join(","));
        Self { suite: suite.name.clone().unwrap_or_default(), variant, id: id.clone() }
    }

    pub fn label(&self) -> String {
        model::label(&self.suite, self.variant.as_deref())
    }

    pub fn suite_in<'a>(&self, run: &'a Run) -> Option<&'a SuiteRun> {
        run.suites.iter().find(|suite| suite.label() == Some(self.label()))
    }

    pub fn result_in<'a>(&self, run: &'a Run) -> Option<&'a TestResult> {
        let mut results = self.suite_in(run)?.results.iter();
        results.find(|(id, _)| *id == self.id).map(|(_, result)| result)
    }

    /// The other tests of its suite that have its name.
    pub fn namesakes_in(&self, run: &Run) -> Vec<TestId> {
        let all =
            self.suite_in(run).into_iter().flat_map(|suite| suite.tests().chain(&suite.unselected));
        all.filter(|id| id.name == self.id.name && **id != self.id).cloned().collect()
    }

    /// The test that a run of the user's key was about. `place` is like `on 1a2b3c`.
    pub fn only_in(run: &Run, input: &Input, place: &str) -> Result<Self> {
        let key = &input.options.test;
        if let Some((_, target)) = Self::named(key, run, |_| true, false)? {
            return Ok(target);
        }
        let suites = || run.suites.iter();
        let gaps = || suites().flat_map(|suite| &suite.problems).chain(&run.problems);
        let broken = gaps().find(|gap| gap.kind != GapKind::Config).map(|gap| gap.message.clone());
        let uncollected = suites().flat_map(|suite| &suite.results).find_map(why_uncollected);
        if let Some(why) = uncollected.or(broken) {
            bail!(
                Setup,
                "{key} is not found {place}, perhaps because {why}\nThe run is in {}",
                run.source
            );
        }
        let hint =
            key::hint(key, suites().flat_map(|suite| suite.tests().chain(&suite.unselected)));
        bail!(Usage, "there is no test {key} {place}{hint}")
    }

    /// The one test in `run` that `key` names, with the index of its suite. Of several that it
    /// names, a failed one is meant, and any of one test's failed cases will do.
    fn named(
        key: &str,
        run: &Run,
        is_wanted: impl Fn(&SuiteRun) -> bool,
        only_failed: bool,
    ) -> Result<Option<(usize, Self)>> {
        let mut named = Vec::new();
        for (index, suite) in run.suites.iter().enumerate().filter(|(_, suite)| is_wanted(suite)) {
            let results = suite.results.iter().filter(|(id, _)| key::selects(key, id));
            named.extend(results.map(|(id, result)| {
                (result.outcome.failure().is_some(), (index, Self::new(suite, id)))
            }));
        }
        let has_failed = named.iter().any(|(has_failed, _)| *has_failed);
        named.retain(|(is_failure, _)| *is_failure || !has_failed && !only_failed);
        let function = |(_, (_, test)): &(_, (_, Self))| {
            (
                test.suite.clone(),
                test.id.classname.clone(),
                key::bare_name(&test.id.name).to_owned(),
            )
        };
        if named.len() > 1
            && (!has_failed || IndexSet::<_>::from_iter(named.iter().map(function)).len() > 1)
        {
            let names = named.iter().map(|(_, (_, test))| format!("{}: {}", test.label(), test.id));
            let advice = "give its whole name, --suite or --variant";
            bail!(
                Usage,
                "{key} names several tests ({}); {advice}",
                first_names(names, NAMES_SHOWN)
            );
        }
        Ok(named.into_iter().next().map(|(_, found)| found))
    }
}

/// Describes a result that hides tests, such as an import error.
pub fn why_uncollected((id, result): &(TestId, TestResult)) -> Option<String> {
    let failure = result.outcome.failure().filter(|failure| !failure.excusable)?;
    Some(format!("{id} cannot be collected: {}", Signature::of(id, failure)))
}

/// An earlier run in which the test failed.
pub struct Recorded {
    pub run: Run,
    suite: usize,
    pub target: Target,
}

impl Recorded {
    /// The run that `--from` names, or else the latest one with a failure of the test.
    pub fn find(input: &Input, records: &[TestRecord]) -> Result<Option<Self>> {
        let Some(path) = &input.options.from else {
            let recent =
                [Recent::Latest, Recent::Previous].map(|which| which.find(Some(input.config)));
            let failures = records.iter().rev().filter(|record| record.saw_failure());
            let stored =
                failures.take(RUNS_SEARCHED).map(|record| PathBuf::from(&record.suite.source));
            let paths: IndexSet<_> = recent.into_iter().flatten().chain(stored).collect();
            let runs = paths.iter().filter(|path| path.is_dir()).flat_map(|path| input::load(path));
            return Self::among(runs.flatten(), input);
        };
        let missing =
            || error!(Usage, "--from: {} did not fail in {}", input.options.test, path.display());
        Self::among(input::load(path)?.into_iter(), input)?.ok_or_else(missing).map(Some)
    }

    fn among(runs: impl Iterator<Item = Run>, input: &Input) -> Result<Option<Self>> {
        let Selection { suites, variants, .. } = &input.selection;
        let is_wanted = |suite: &SuiteRun| {
            let has =
                |pair: &str| suite.variant().unwrap_or_default().split(',').any(|own| own == pair);
            let name = suite.name.as_deref().unwrap_or_default();
            input.config.suites.iter().any(|suite| suite.name() == name)
                && (suites.is_empty() || suites.iter().any(|wanted| wanted == name))
                && variants.iter().all(|wanted| wanted.split(',').all(has))
        };
        for run in runs {
            if let Some((suite, target)) =
                Target::named(&input.options.test, &run, is_wanted, true)?
            {
                return Ok(Some(Self { run, suite, target }));
            }
        }
        Ok(None)
    }

    pub fn suite(&self) -> &SuiteRun {
        &self.run.suites[self.suite]
    }

    pub fn failure(&self) -> &Failure {
        let result = self.suite().results.iter().find(|(id, _)| *id == self.target.id);
        result.and_then(|(_, result)| result.outcome.failure()).expect("it was found as a failure")
    }
}

impl Input<'_> {
    /// The history's records of the tests that the user's key names, oldest first.
    pub fn records(&self) -> Result<Vec<TestRecord>> {
        let Some(history) = self.history else { return Ok(Vec::new()) };
        let mut suites = history.suite_records()?;
        let wanted = &self.selection.suites;
        suites.retain(|suite| {
            wanted.is_empty() || wanted.iter().any(|name| suite.may_be_of(Some(name)))
        });
        let mut records =
            history.records(&suites, &history.tests_spelled(&self.options.test)?)?.concat();
        records.sort_by_key(|record| record.suite.order);
        Ok(records)
    }

    /// The user's options, completed with those of the run in which the test failed.
    pub fn selection_for(&self, recorded: Option<&Recorded>) -> Result<Selection> {
        let mut selection = self.selection.clone();
        if let Some(recorded) = recorded {
            let had_libraries = !selection.libraries.is_empty();
            selection.suites = vec![recorded.target.suite.clone()];
            selection.inherit_options(std::slice::from_ref(&recorded.run))?;
            if !had_libraries && selection.libraries.len() > 1 {
                selection.libraries =
                    Vec::from_iter(recorded.suite().facts.get(LIBRARY_FILE).map(PathBuf::from));
            }
        }
        let is_wanted = |suite: &&Suite| selection.suites.iter().all(|name| name == suite.name());
        let wanted: Vec<_> = self.config.suites.iter().filter(is_wanted).collect();
        let usual = recorded.and_then(|recorded| recorded.run.scope.as_deref());
        let usual = usual.into_iter().chain(["all", DEFAULT_SCOPE]);
        let mut scopes = usual.chain(wanted.iter().flat_map(|suite| suite.scope_names()));
        let scope = scopes.find(|scope| wanted.iter().any(|suite| suite.is_in(scope)));
        selection.scope = selection.scope.clone().or(scope.map(Into::into));
        Ok(selection)
    }
}
