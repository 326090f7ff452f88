//! Which suites, variants and tests a selection takes.

use std::io::Read;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::adapters::{Listed, Listing};
use crate::config::request::Selection;
use crate::config::{Config, Runner, TestPattern, USUAL_SCOPE, Variant, names_in};
use crate::files::display_path;
use crate::input;
use crate::store::record;
use harness_triage::error::{At, Result};
use harness_triage::evaluate::Expectations;
use harness_triage::known::key;
use harness_triage::model::{self, Outcome, Run, SuiteRun, TestId};
use harness_triage::shard;
use harness_triage::text::suggest;

pub struct Selected<'a> {
    pub scope: String,
    pub variants: Vec<Variant<'a>>,
    selection: &'a Selection,
    filters: Vec<TestPattern>,
    to_rerun: Option<Vec<Unsettled>>,
}

/// What an earlier run left open in one suite.
struct Unsettled {
    /// Both are absent for a raw report, which may be of any suite.
    suite: Option<String>,
    label: Option<String>,
    /// The tests that it names.
    tests: HashSet<TestId>,
    /// Whether others may be affected too.
    is_whole: bool,
}

impl Unsettled {
    fn of(run: &Run, suite: &SuiteRun, expectations: &Expectations) -> Option<Self> {
        let hides_tests =
            |outcome: &Outcome| outcome.failure().is_some_and(|failure| !failure.excusable);
        let is_unknown = suite.outcomes().any(hides_tests)
            || suite.tests().any(|id| *id == TestId::outside_tests())
            || suite.results.is_empty() && !(run.problems.is_empty() && suite.problems.is_empty());
        let open = suite.results.iter().filter(|(id, result)| {
            matches!(result.outcome, Outcome::NotRun | Outcome::Blocked)
                || expectations.is_unexpected(suite, id, result)
        });
        // An error that stands for a module or a runner is gone when it is mended.
        let open = open
            .filter(|(id, result)| !hides_tests(&result.outcome) && *id != TestId::outside_tests());
        let tests: HashSet<_> = open.map(|(id, _)| id.clone()).collect();
        (!tests.is_empty() || is_unknown || !suite.problems.is_empty()).then(|| Self {
            is_whole: is_unknown || tests.is_empty(),
            suite: suite.name.clone(),
            label: suite.label(),
            tests,
        })
    }

    fn is_about(&self, variant: &Variant) -> bool {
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
        let scope = selection.scope.clone().or_else(earlier_scope).unwrap_or(USUAL_SCOPE.into());

        let mut suites = config.suites_named(&scope, &selection.suites)?;
        // So that --library goes to the same suites as it did then.
        let earlier_names = || {
            earlier.iter().flatten().flat_map(|run| &run.suites).map(|suite| suite.name.as_deref())
        };
        suites.retain(|suite| {
            earlier.is_none()
                || earlier_names().any(|name| name.is_none_or(|name| name == suite.name()))
        });
        let mut variants: Vec<_> = suites.iter().flat_map(|suite| suite.variants()).collect();
        if selection.baseline.is_some() && suites.iter().all(|suite| suite.kind != Runner::Perf) {
            bail!(Usage, "--baseline: none of these suites is of the kind `perf`");
        }
        selection.baseline.iter().try_for_each(|file| check_is_library(file))?;
        give_libraries(&mut variants, &selection.libraries)?;
        selection.source.iter().try_for_each(|origin| origin.check_fits(&suites))?;
        choose_variants(&mut variants, &selection.variants)?;

        let to_rerun = earlier.as_ref().map(|runs| {
            let suites =
                runs.iter().flat_map(|run| run.suites.iter().map(move |suite| (run, suite)));
            suites
                .filter_map(|(run, suite)| Unsettled::of(run, suite, expectations))
                .collect::<Vec<_>>()
        });
        if let (Some(open), Some(runs)) = (&to_rerun, &earlier) {
            let is_lost = |open: &&Unsettled| {
                selection.variants.is_empty()
                    && suites.iter().any(|suite| open.suite.as_deref() == Some(suite.name()))
                    && !variants.iter().any(|variant| open.is_about(variant))
            };
            if let Some(label) = open.iter().find(is_lost).and_then(|open| open.label.as_deref()) {
                bail!(
                    Usage,
                    "--rerun-failed: {label} is to be rerun, and this run has no such variant"
                );
            }
            variants.retain(|variant| open.iter().any(|open| open.is_about(variant)));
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
            // Its report may have tests that its listing lacks.
            Some(all) => {
                all.is_empty()
                    || self.to_rerun.is_some()
                    || all.iter().any(|id| self.takes_one(variant, id, &[]))
            }
        }
    }

    fn takes_one(&self, variant: &Variant, id: &TestId, labels: &[String]) -> bool {
        let (keys, filters) = (&self.selection.tests, &self.filters);
        // Earlier runs, and the commands that they print, name a test without its secrets.
        let recorded = model::hide_id(id);
        let is_named = |key: &String| key::spells(key, id) || key::spells(key, &recorded);
        let is_open = |open: &Unsettled| {
            open.is_about(variant) && (open.is_whole || open.tests.contains(&*recorded))
        };
        variant.suite.scope.get(&self.scope).is_none_or(|scope| scope.has(id, labels))
            && (keys.is_empty() || keys.iter().any(is_named))
            && (filters.is_empty() || filters.iter().any(|filter| filter.is_found_in(id, labels)))
            && self.to_rerun.as_ref().is_none_or(|open| open.iter().any(is_open))
    }

    /// Says which tests were asked for by name and are in none of `listings`.
    pub fn not_found(&self, listings: &[(&Variant, &Listing)]) -> Vec<String> {
        let may_exist = |key: &str| {
            let mut tests = listings.iter().flat_map(|(_, listing)| &listing.tests);
            tests.any(|test| {
                test.covers.is_some()
                    || key::spells(key, &test.id)
                    || key::spells(key, &model::hide_id(&test.id))
            })
        };
        let unmet = self.selection.tests.iter().filter(|key| !may_exist(key));
        let mut gaps: Vec<_> = unmet.map(|key| format!("--test {key} names no test")).collect();
        for open in self.to_rerun.iter().flatten() {
            let about = || listings.iter().filter(|(variant, _)| open.is_about(variant));
            let own: Vec<_> = about().flat_map(|(_, listing)| &listing.tests).collect();
            if about().next().is_none() || own.iter().any(|test| test.covers.is_some()) {
                continue;
            }
            let listed: HashSet<_> = own.iter().map(|test| model::hide_id(&test.id)).collect();
            let mut gone: Vec<_> = open.tests.iter().filter(|id| !listed.contains(*id)).collect();
            gone.sort();
            gaps.extend(
                gone.iter().map(|id| format!("{id} is to be rerun, and is no longer listed")),
            );
        }
        gaps
    }

    /// The tests that were to be rerun and of which `run` knows nothing, each with the label of one
    /// of `whole`, the variants that ran whole.
    pub fn not_rerun<'v>(&self, whole: &[&'v Variant], run: &Run) -> Vec<(&'v str, &TestId)> {
        let mut gone = Vec::new();
        for open in self.to_rerun.iter().flatten() {
            let Some(variant) = whole.iter().find(|variant| open.is_about(variant)) else {
                continue;
            };
            let own = run
                .suites
                .iter()
                .filter(|suite| open.label.is_none() || suite.label() == open.label);
            let there: HashSet<_> =
                own.flat_map(|suite| suite.tests().chain(&suite.unselected)).collect();
            let absent = open.tests.iter().filter(|id| !there.contains(id));
            gone.extend(absent.map(|id| (&*variant.label, id)));
        }
        gone.sort();
        gone
    }

    pub fn minimum(&self, variant: &Variant) -> usize {
        let of_scope = variant.suite.scope.get(&self.scope).and_then(|scope| scope.minimum);
        if self.selection.is_narrowed() {
            0
        } else {
            of_scope.unwrap_or(variant.suite.minimum).max(1)
        }
    }

    /// The patterns of the scope and of overrides that match no test: a rename's trace.
    pub fn idle_patterns(&self, variant: &Variant<'a>, listing: &Listing) -> Vec<&'a str> {
        let scope = variant.suite.scope.get(&self.scope);
        let of_scope = scope
            .into_iter()
            .flat_map(|scope| scope.include.iter().flatten().chain(&scope.exclude));
        let of_overrides =
            variant.suite.overrides.iter().flat_map(|rule| rule.tests.iter().flatten());
        let is_idle = |pattern: &&TestPattern| {
            !listing.tests.iter().any(|test| pattern.matches(&test.id, &test.labels))
                && !listing.unselected.iter().any(|id| pattern.matches(id, &[]))
        };
        of_scope.chain(of_overrides).filter(is_idle).map(|pattern| pattern.text.as_str()).collect()
    }
}

/// A lone shard that is named itself can be meant; a folder of them must be whole.
fn load_to_rerun(path: &Path) -> Result<Vec<Run>> {
    let runs = input::load(path)?;
    let is_one_run = path.is_file() || path.join(record::FILE).exists();
    let shard = runs.iter().find_map(|run| run.shard).filter(|_| !is_one_run);
    match shard.and_then(|own| shard::missing(runs.iter(), own.count)) {
        Some(missing) => Err(error!(Usage, "--rerun-failed: in {}, {missing}", display_path(path))),
        None => Ok(runs),
    }
}

fn check_is_library(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut start)).at(path)?;
    (start == b"\x7fELF").then_some(()).ok_or("this is not a shared library").at(path)
}

/// They go to the suites that name a library, or to all if none does.
fn give_libraries(variants: &mut Vec<Variant>, libraries: &[PathBuf]) -> Result<()> {
    if libraries.is_empty() {
        return Ok(());
    }
    for (place, library) in libraries.iter().enumerate() {
        check_is_library(library)?;
        let faults = [
            (libraries[..place].contains(library), "--library names this twice"),
            (
                libraries.len() > 1 && library.to_string_lossy().contains(','),
                "a path in a matrix cannot have a comma",
            ),
        ];
        faults
            .into_iter()
            .try_for_each(|(is_so, fault)| if is_so { Err(fault) } else { Ok(()) })
            .at(library)?;
    }
    for Variant { suite, .. } in variants.iter() {
        let mut mentioned = suite.library.iter().flat_map(|path| names_in(path));
        if let Some(name) = mentioned.find(|name| suite.matrix.contains_key(*name)) {
            let why = format!(
                "{}'s matrix chooses its library by {name}, so its variants would be misnamed",
                suite.name()
            );
            bail!(Usage, "--library: {why}; choose with --variant");
        }
    }
    let is_for_all = variants.iter().all(|variant| variant.suite.library.is_none());
    let takes = |variant: &Variant| is_for_all || variant.suite.library.is_some();
    let given = variants.drain(..).flat_map(|variant| {
        if takes(&variant) { variant.on_each(libraries) } else { vec![variant] }
    });
    *variants = given.collect();
    Ok(())
}

/// A suite whose matrix lacks a name is not narrowed by it.
fn choose_variants(variants: &mut Vec<Variant>, wanted: &[String]) -> Result<()> {
    let fits = |variant: &Variant, wanted: &str, if_absent: bool| {
        wanted.split(',').all(|pair| {
            let (axis, value) = pair.split_once('=').unwrap_or((pair, ""));
            variant.values.get(axis).map_or(if_absent, |own| own == value)
        })
    };
    if let Some(unknown) =
        wanted.iter().find(|wanted| !variants.iter().any(|variant| fits(variant, wanted, false)))
    {
        let advice = suggest(
            unknown,
            variants
                .iter()
                .filter_map(|variant| variant.name.as_deref())
                .collect::<indexmap::IndexSet<_>>(),
        );
        bail!(Usage, "there is no variant {unknown:?}; {advice}");
    }
    variants.retain(|variant| {
        wanted.is_empty() || wanted.iter().any(|wanted| fits(variant, wanted, true))
    });
    Ok(())
}
