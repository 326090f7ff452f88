//! Which suites, variants and tests a request selects.

use std::io::Read;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use indexmap::IndexSet;

use super::Context;
use super::adapters::{Listed, Listing, pytest::module_may_match};
use super::plan::SuitePlan;
use crate::config::request::Selection;
use crate::config::{Config, DEFAULT_SCOPE, Runner, TestPattern, Variant, names_in};
use crate::files::display_path;
use crate::input;
use crate::store::record;
use harness_triage::error::{At, Result};
use harness_triage::evaluate::{Expectations, Status};
use harness_triage::known::key;
use harness_triage::model::{self, GapKind, Outcome, Run, SuiteRun, TestId};
use harness_triage::shard;
use harness_triage::text::{hint, suggest};

pub struct Selected<'a> {
    pub scope: String,
    pub variants: Vec<Variant<'a>>,
    selection: &'a Selection,
    filters: Vec<TestPattern>,
    to_rerun: Option<Vec<Rerun>>,
}

/// The tests to rerun from one suite of an earlier run.
struct Rerun {
    /// `suite` and `label` are absent for a raw report, which may be of any suite.
    suite: Option<String>,
    label: Option<String>,
    tests: HashSet<TestId>,
    /// Whether the whole suite must run, since other tests may be affected too.
    is_whole: bool,
}

impl Rerun {
    fn all(runs: &[Run], expectations: &Expectations) -> Vec<Self> {
        let suites = runs.iter().flat_map(|run| run.suites.iter().map(move |suite| (run, suite)));
        suites.filter_map(|(run, suite)| Self::of(run, suite, expectations)).collect()
    }

    fn of(run: &Run, suite: &SuiteRun, expectations: &Expectations) -> Option<Self> {
        let hides_tests =
            |outcome: &Outcome| outcome.failure().is_some_and(|failure| !failure.excusable);
        let is_unknown = (suite.results.iter()).any(|(id, result)| {
            hides_tests(&result.outcome) && expectations.is_unexpected(suite, id, result)
        }) || suite.tests().any(|id| *id == TestId::outside_tests())
            || suite.results.is_empty() && !(run.problems.is_empty() && suite.problems.is_empty());
        let failed = suite.results.iter().filter(|(id, result)| {
            matches!(expectations.status(suite, id, result), Status::NotRun | Status::Unexpected)
        });
        // The pseudo-test for a module's or runner's error disappears once the error is fixed.
        let failed = failed
            .filter(|(id, result)| !hides_tests(&result.outcome) && *id != TestId::outside_tests());
        let tests: HashSet<_> = failed.map(|(id, _)| id.clone()).collect();
        (!tests.is_empty() || is_unknown || !suite.problems.is_empty()).then(|| Self {
            is_whole: is_unknown || tests.is_empty(),
            suite: suite.name.clone(),
            label: suite.label(),
            tests,
        })
    }

    fn applies_to(&self, variant: &Variant) -> bool {
        self.label.as_ref().is_none_or(|label| *label == variant.label)
    }
}

impl<'a> Selected<'a> {
    pub fn new(
        config: &'a Config,
        selection: &'a Selection,
        expectations: &Expectations,
    ) -> Result<Self> {
        let earlier = selection.rerun_failed.iter().flatten().next();
        let earlier = earlier.map(|path| load_to_rerun(path)).transpose()?;
        let earlier_scope = || earlier.iter().flatten().find_map(|run| run.scope.clone());
        let scope = selection.scope.clone().or_else(earlier_scope).unwrap_or(DEFAULT_SCOPE.into());

        let mut suites = config.suites_named(&scope, &selection.suites)?;
        if let Some(runs) = &earlier {
            // So that --library goes to the same suites as it did then.
            let names = || runs.iter().flat_map(|run| &run.suites).map(|ran| ran.name.as_deref());
            suites.retain(|suite| names().any(|name| name.is_none_or(|name| name == suite.name())));
        }
        let mut variants: Vec<_> = suites.iter().flat_map(|suite| suite.variants()).collect();
        if selection.baseline.is_some() && suites.iter().all(|suite| suite.kind != Runner::Perf) {
            bail!(Usage, "--baseline: none of these suites is of the kind `perf`");
        }
        selection.baseline.iter().try_for_each(|file| check_is_library(file))?;
        assign_libraries(&mut variants, &selection.libraries)?;
        selection.source.iter().try_for_each(|source| source.check_fits(&suites))?;
        choose_variants(&mut variants, &selection.variants)?;

        let to_rerun = earlier.as_ref().map(|runs| Rerun::all(runs, expectations));
        if let (Some(reruns), Some(runs)) = (&to_rerun, &earlier) {
            let is_lost = |rerun: &&Rerun| {
                selection.variants.is_empty()
                    && suites.iter().any(|suite| rerun.suite.as_deref() == Some(suite.name()))
                    && !variants.iter().any(|variant| rerun.applies_to(variant))
            };
            if let Some(Rerun { label: Some(label), .. }) = reruns.iter().find(is_lost) {
                let why = "this run has no such variant";
                bail!(Usage, "--rerun-failed: {label} is to be rerun, and {why}");
            }
            variants.retain(|variant| reruns.iter().any(|rerun| rerun.applies_to(variant)));
            if variants.is_empty() {
                let source = runs.first().map_or("", |run| &run.source);
                bail!(Usage, "--rerun-failed: {source} leaves nothing to rerun in these suites");
            }
        }
        let filters = selection.filters.iter().cloned().map(TestPattern::from).collect();
        Ok(Self { scope, variants, selection, filters, to_rerun })
    }

    pub fn takes(&self, variant: &Variant, test: &Listed) -> bool {
        match &test.covers {
            None => self.takes_one(variant, &test.id, &test.labels),
            // The report of a suite that runs whole may have tests that its listing lacks.
            Some(all) if all.is_empty() || self.to_rerun.is_some() => true,
            Some(all) => all.iter().any(|id| self.takes_one(variant, id, &[])),
        }
    }

    pub fn is_in_scope(&self, variant: &Variant, test: &Listed) -> bool {
        self.scope_has(variant, &test.id, &test.labels)
    }

    fn scope_has(&self, variant: &Variant, id: &TestId, labels: &[String]) -> bool {
        variant.suite.scope.get(&self.scope).is_none_or(|scope| scope.has(id, labels))
    }

    fn takes_one(&self, variant: &Variant, id: &TestId, labels: &[String]) -> bool {
        let (keys, filters) = (&self.selection.tests, &self.filters);
        // Earlier runs, and the commands that they print, name a test without its secrets.
        let recorded = model::mask_id(id);
        let is_named = |key: &String| key::selects(key, id) || key::selects(key, &recorded);
        let needs_rerun = |rerun: &Rerun| {
            rerun.applies_to(variant) && (rerun.is_whole || rerun.tests.contains(&*recorded))
        };
        self.scope_has(variant, id, labels)
            && (keys.is_empty() || keys.iter().any(is_named))
            && (filters.is_empty() || filters.iter().any(|filter| filter.is_found_in(id, labels)))
            && self.to_rerun.as_ref().is_none_or(|reruns| reruns.iter().any(needs_rerun))
    }

    /// A message for each test that was requested by name and is in none of `plans`.
    pub fn not_found(&self, plans: &[SuitePlan]) -> Vec<String> {
        let may_exist = |key: &str| {
            let mut tests = plans.iter().flat_map(|plan| &plan.listing.tests);
            let is_named = |id| key::selects(key, id) || key::selects(key, &model::mask_id(id));
            tests.any(|test| test.covers.is_some() || is_named(&test.id))
        };
        let unmet = self.selection.tests.iter().filter(|key| !may_exist(key));
        let ids = || plans.iter().flat_map(|plan| &plan.listing.tests).flat_map(Listed::ids);
        let describe = |key: &String| match key.ends_with(".py") {
            true => format!("--test {key} names no test; for all tests of a file, use --filter"),
            false => format!("--test {key} names no test{}", key::hint(key, ids())),
        };
        let mut gaps: Vec<_> = unmet.map(describe).collect();
        if gaps.is_empty() {
            gaps = self.why_none_is_selected(plans);
        }
        for rerun in self.to_rerun.iter().flatten() {
            let relevant = || plans.iter().filter(|plan| rerun.applies_to(plan.session.variant));
            let tests: Vec<_> = relevant().flat_map(|plan| &plan.listing.tests).collect();
            if relevant().next().is_none() || tests.iter().any(|test| test.covers.is_some()) {
                continue;
            }
            let listed: HashSet<_> = tests.iter().map(|test| model::mask_id(&test.id)).collect();
            let mut gone: Vec<_> = rerun.tests.iter().filter(|id| !listed.contains(*id)).collect();
            gone.sort();
            for id in gone {
                gaps.push(format!("{id} is to be rerun, and is no longer listed"));
            }
        }
        gaps
    }

    /// Explains why `--test` and `--filter` select nothing, if they do.
    fn why_none_is_selected(&self, plans: &[SuitePlan]) -> Vec<String> {
        let takes_any = |plan: &SuitePlan| {
            plan.listing.tests.iter().any(|test| self.takes(plan.session.variant, test))
        };
        let tests = || plans.iter().flat_map(|plan| &plan.listing.tests);
        let is_named = !self.filters.is_empty() || !self.selection.tests.is_empty();
        if !is_named || tests().next().is_none() || plans.iter().any(takes_any) {
            return Vec::new();
        }
        let is_idle = |filter: &&TestPattern| {
            !tests().any(|test| test.ids().iter().any(|id| filter.is_found_in(id, &test.labels)))
        };
        let describe = |TestPattern { text, .. }: &TestPattern| {
            let advice = match text.strip_prefix("label:") {
                Some(label) => {
                    hint(label, tests().flat_map(|test| &test.labels).map(String::as_str))
                }
                None if text.split([' ', '(']).any(|word| ["not", "and", "or"].contains(&word)) => {
                    "; it takes a part of a name or a pattern, not pytest's expressions: repeat \
                     it for `or`, and use a scope's `exclude` for `not`"
                        .into()
                }
                None => key::hint(text, tests().flat_map(Listed::ids)),
            };
            format!("--filter {text:?} matches no test{advice}")
        };
        let idle: Vec<_> = self.filters.iter().filter(is_idle).map(describe).collect();
        let elsewhere = || {
            format!(
                "the named tests exist, but the scope {} or another option leaves them out",
                self.scope
            )
        };
        if idle.is_empty() { vec![elsewhere()] } else { idle }
    }

    /// The tests to rerun that `run` lacks, each with its label in `whole`, the variants that ran
    /// whole.
    pub fn not_rerun<'v>(&self, whole: &[&'v Variant], run: &Run) -> Vec<(&'v str, &TestId)> {
        let mut gone = Vec::new();
        for rerun in self.to_rerun.iter().flatten() {
            let Some(variant) = whole.iter().find(|variant| rerun.applies_to(variant)) else {
                continue;
            };
            let is_same = |suite: &&SuiteRun| rerun.label.is_none() || suite.label() == rerun.label;
            let suites = run.suites.iter().filter(is_same);
            let reported: HashSet<_> =
                suites.flat_map(|suite| suite.tests().chain(&suite.unselected)).collect();
            let absent = rerun.tests.iter().filter(|id| !reported.contains(id));
            gone.extend(absent.map(|id| (&*variant.label, id)));
        }
        gone.sort();
        gone
    }

    pub fn minimum(&self, variant: &Variant) -> usize {
        let of_scope = variant.suite.scope.get(&self.scope).and_then(|scope| scope.minimum);
        let minimum = of_scope.unwrap_or(variant.suite.minimum).max(1);
        if self.selection.is_narrowed() { 0 } else { minimum }
    }

    /// The scope's and overrides' patterns that match no test, which suggests a rename.
    pub fn idle_patterns(&self, variant: &Variant<'a>, listing: &Listing) -> Vec<&'a str> {
        let (suite, scope) = (variant.suite, variant.suite.scope.get(&self.scope).into_iter());
        let of_scope = scope.flat_map(|scope| scope.include.iter().flatten().chain(&scope.exclude));
        let of_overrides = suite.overrides.iter().flat_map(|rule| rule.tests.iter().flatten());
        let patterns = of_scope.chain(of_overrides);
        let unmatched = patterns.filter(|pattern| !matches_any_test(pattern, listing));
        unmatched.map(|pattern| pattern.text.as_str()).collect()
    }

    /// Records a gap for each `include` pattern that matches no test in any variant of its suite,
    /// since a renamed test silently leaves its scope. `unlisted_modules` returns the pytest modules
    /// that listed no tests, each with its suite's label.
    pub fn check_includes(
        &self,
        context: &Context,
        plans: &[SuitePlan],
        unlisted_modules: impl FnOnce() -> Vec<(String, TestId)>,
    ) {
        if self.selection.is_narrowed() {
            return;
        }
        let unlisted_modules = std::cell::LazyCell::new(unlisted_modules);
        let may_match = |pattern: &TestPattern, SuitePlan { session, listing, .. }: &SuitePlan| {
            let skipped =
                || unlisted_modules.iter().filter(|(label, _)| *label == session.variant.label);
            matches_any_test(pattern, listing)
                || skipped().any(|(_, module)| module_may_match(pattern, module, session))
        };
        for suite in context.config.suites.iter().filter(|suite| context.has_all_variants(suite)) {
            let is_of_suite = |variant: &Variant| variant.suite.name() == suite.name();
            let listed =
                Vec::from_iter(plans.iter().filter(|plan| is_of_suite(plan.session.variant)));
            let planned = self.variants.iter().filter(|variant| is_of_suite(variant));
            // A variant that could not be listed has a gap already.
            if listed.is_empty() || listed.len() < planned.count() {
                continue;
            }
            let scope = suite.scope.get(&self.scope);
            for pattern in scope.iter().flat_map(|scope| scope.include.iter().flatten()) {
                if !listed.iter().any(|plan| may_match(pattern, plan)) {
                    let text = format!(
                        "the scope {} includes {:?}, which matches no test; mend the pattern, or \
                         move it to `include_if_present` if only some machines have its tests",
                        self.scope, pattern.text
                    );
                    listed[0].session.transient_problem(GapKind::Config.gap(text));
                }
            }
        }
    }
}

fn matches_any_test(pattern: &TestPattern, listing: &Listing) -> bool {
    listing.tests.iter().any(|test| pattern.matches(&test.id, &test.labels))
        || listing.unselected.iter().any(|id| pattern.matches(id, &[]))
}

/// A single shard may be named on purpose, but a directory of shards must be complete.
fn load_to_rerun(path: &Path) -> Result<Vec<Run>> {
    let runs = input::load(path)?;
    let is_one_run = path.is_file() || path.join(record::FILE).exists();
    let shard = runs.iter().find_map(|run| run.shard).filter(|_| !is_one_run);
    match shard.and_then(|shard| shard::missing(runs.iter(), shard.count)) {
        Some(missing) => Err(error!(Usage, "--rerun-failed: in {}, {missing}", display_path(path))),
        None => Ok(runs),
    }
}

fn check_is_library(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut start)).at(path)?;
    let refuse = || error!(InvalidData, "this is not a shared library");
    (start == b"\x7fELF").then_some(()).ok_or_else(refuse).at(path)
}

/// The libraries go to the suites that name a library, or to all suites if none does.
fn assign_libraries(variants: &mut Vec<Variant>, libraries: &[PathBuf]) -> Result<()> {
    if libraries.is_empty() {
        return Ok(());
    }
    for (index, library) in libraries.iter().enumerate() {
        check_is_library(library)?;
        if libraries[..index].contains(library) {
            bail!(InvalidData, "{}: --library names this twice", library.display());
        } else if libraries.len() > 1 && library.to_string_lossy().contains(',') {
            bail!(InvalidData, "{}: a path in a matrix cannot have a comma", library.display());
        }
    }
    for Variant { suite, .. } in variants.iter() {
        let mut mentioned = suite.library.iter().flat_map(|path| names_in(path));
        if let Some(name) = mentioned.find(|name| suite.matrix.contains_key(*name)) {
            let why = format!("{}'s matrix chooses its library by {name}", suite.name());
            let advice = "choose with --variant";
            bail!(Usage, "--library: {why}, so its variants would be misnamed; {advice}");
        }
    }
    let is_for_all = variants.iter().all(|variant| variant.suite.library.is_none());
    let takes = |variant: &Variant| is_for_all || variant.suite.library.is_some();
    let given = variants.drain(..).flat_map(|variant| {
        if takes(&variant) { variant.with_libraries(libraries) } else { vec![variant] }
    });
    *variants = given.collect();
    Ok(())
}

/// Applies `--variant`. An axis that a suite's matrix lacks does not filter that suite.
fn choose_variants(variants: &mut Vec<Variant>, wanted: &[String]) -> Result<()> {
    let fits = |variant: &Variant, wanted: &str, if_absent: bool| {
        wanted.split(',').all(|pair| {
            let (axis, value) = pair.split_once('=').unwrap_or((pair, ""));
            variant.values.get(axis).map_or(if_absent, |actual| actual == value)
        })
    };
    let exists = |wanted: &str| variants.iter().any(|variant| fits(variant, wanted, false));
    if let Some(unknown) = wanted.iter().find(|wanted| !exists(wanted)) {
        let names: IndexSet<_> =
            variants.iter().filter_map(|known| known.name.as_deref()).collect();
        bail!(Usage, "there is no variant {unknown:?}; {}", suggest(unknown, names));
    }
    variants.retain(|variant| {
        wanted.is_empty() || wanted.iter().any(|wanted| fits(variant, wanted, true))
    });
    Ok(())
}
