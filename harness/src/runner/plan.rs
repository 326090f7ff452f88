//! Sets up and lists each variant, and chooses the tests to run.

use foldhash::HashMap;

use super::Context;
use super::adapters::{self, Listed, Listing};
use super::partition::partition;
use super::provenance::EDITED_SINCE;
use super::selection::Selected;
use super::session::Session;
use super::setup::{Reservation, Setup};
use super::source::Snapshot;
use super::timings::Timings;
use crate::config::Variant;
use crate::config::request::RetryPolicy;
use crate::git::edits::Edits;
use crate::store::record::Event;
use crate::sync::map_on_threads;
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::known::{Rule, key};
use harness_triage::model::{
    BASELINE_FILE, GapKind, LIBRARY_FILE, Outcome, Run, SKIPPED_BY_LIST, SOURCE_DIR, SuiteRun,
    TestId, TestResult, defining_facts, mask_id,
};
use harness_triage::shard::{split_fingerprint, with_edits};
use harness_triage::text::{digest, hint};

/// A variant whose tests are listed.
pub struct SuitePlan<'a> {
    pub session: Session<'a>,
    pub listing: Listing,
    /// For each test, whether the run must account for it.
    pub chosen: Vec<bool>,
    /// For each test, the entry that keeps it from starting.
    pub skips: Vec<Option<&'a Rule>>,
    /// For each test, whether it is still to run.
    pub pending: Vec<bool>,
    pub fingerprint: String,
}

pub struct RunPlan<'a> {
    pub suites: Vec<SuitePlan<'a>>,
    /// Absent if a variant could not be listed.
    digest: Option<String>,
    /// The edits after set-up, which the tests start with.
    pub edits: Edits,
    pub source_dirs: Vec<Snapshot>,
    pub reservations: Vec<Reservation>,
}

impl<'a> RunPlan<'a> {
    pub fn make(context: &'a Context<'a>, selected: &'a Selected<'a>, timings: &Timings) -> Self {
        let (selection, logs) = (&context.request.selection, context.dir.join("setup"));
        let mut setup =
            Setup::new(context.config, context.pack.as_ref(), logs, &context.sink.progress);
        setup.source_override = selection.source.as_ref();
        setup.trial = context.request.trial.as_ref();
        if let Some(key) = context.provenance.build_key() {
            setup.build_key = key;
        }
        let mut suites = list_all(context, &mut setup, &selected.variants);
        let (source_dirs, reservations) =
            (setup.snapshots(), setup.reserved.into_values().collect());
        let edits = context.provenance.edits().unwrap_or_else(|error| {
            context.sink.transient_problem(None, error);
            suites.drain(..).for_each(|plan| plan.release());
            context.provenance.first_edits.clone()
        });
        let is_all_listed = suites.len() == selected.variants.len();
        for plan in &mut suites {
            plan.fingerprint = with_edits(&plan.fingerprint, edits.hash());
            plan.choose(selected);
        }
        if is_all_listed {
            for text in selected.not_found(&suites) {
                context.sink.transient_problem(None, GapKind::Config.gap(text));
            }
        }
        let assignment = selection.shard.map(|shard| partition(&mut suites, shard, timings));
        suites.iter_mut().for_each(SuitePlan::find_pending);
        let facts = context.facts();
        let node = defining_facts().map(|fact| facts.get(fact).cloned().unwrap_or_default());
        let fingerprints = suites.iter().map(|plan| plan.fingerprint.clone());
        let RetryPolicy { repeat, retries, .. } = context.request.retry_policy;
        let options =
            format!("{} {repeat:?} {retries:?} {}", selected.scope, selection.is_narrowed());
        let skips = selection.include_skipped.then(|| "include skipped".to_owned());
        let inputs = node.chain(fingerprints).chain(assignment).chain([options]).chain(skips);
        let digest = is_all_listed.then(|| digest(inputs));
        Self { suites, digest, edits, source_dirs, reservations }
    }

    /// Leaves pending only the tests without a result in `earlier`. Fails if the tests differ.
    pub fn resume_from(&mut self, earlier: &Run) -> Result<()> {
        for plan in &mut self.suites {
            let label = &plan.session.variant.label;
            let is_same = |suite: &&SuiteRun| suite.label().as_ref() == Some(label);
            let Some(suite) = earlier.suites.iter().find(is_same) else { continue };
            let refuse = |why: &str| Err(not_resumable(earlier, why));
            if let Some((tests, edits)) = suite.fingerprint.as_deref().map(split_fingerprint) {
                let (tests_now, edits_now) = split_fingerprint(&plan.fingerprint);
                // A fingerprint without edits means the edits from before set-up.
                let first = plan.session.context.request.edits.as_deref();
                if edits.or(first) != edits_now && edits != edits_now {
                    return refuse(EDITED_SINCE);
                } else if tests != tests_now {
                    let why = format!("the config, or the facts or tests of {label}, have changed");
                    return refuse(&why);
                }
            }
            plan.skip_finished(suite);
        }
        Ok(())
    }

    pub fn record(&self, context: &Context) {
        for plan in &self.suites {
            let Session { variant, own_facts, .. } = &plan.session;
            let (suite, facts) = (variant.label.clone(), own_facts.clone());
            context.sink.write(Event::Facts { suite, facts });
            let ids = |is_chosen| plan.tests_where(is_chosen).flat_map(Listed::ids).cloned();
            context.sink.write(Event::Listing {
                suite: variant.label.clone(),
                selected: ids(true).collect(),
                unselected: ids(false).chain(plan.listing.unselected.iter().cloned()).collect(),
                complete: plan.listing.is_complete && context.has_all_variants(variant.suite),
                fingerprint: Some(plan.fingerprint.clone()),
            });
            let skipped = TestResult::new(Outcome::Skipped(SKIPPED_BY_LIST.into()), 0.0);
            plan.skipped().for_each(|(test, _)| plan.session.record(&test.id, &skipped));
        }
        if let Some(digest) = self.digest.clone() {
            context.sink.write(Event::Plan { digest });
        }
    }
}

pub fn not_resumable(earlier: &Run, why: &str) -> Error {
    error!(ContentMismatch, "{} cannot be resumed: {why}", earlier.source)
}

fn list_all<'a>(
    context: &'a Context<'a>,
    setup: &mut Setup,
    variants: &'a [Variant<'a>],
) -> Vec<SuitePlan<'a>> {
    let report = |variant: &Variant, error: Error| {
        // A cancellation is reported once, for the whole run.
        if error.kind != ErrorKind::Cancelled {
            context.sink.transient_problem(Some(&variant.label), error);
        }
    };
    setup.reserve(variants.iter().filter(|variant| context.hardware_for(variant).is_ok()));
    let mut sessions = Vec::new();
    for variant in variants {
        let mut prepare = || {
            context.hardware_for(variant)?;
            let (environment, facts) = setup.prepare(variant)?;
            context.pack.iter().try_for_each(|pack| pack.check_source(&variant.label, &facts))?;
            let mut session = Session::new(context, variant, environment);
            session.learn_facts()?;
            session.add_facts(facts);
            Ok(session)
        };
        sessions.extend(prepare().map_err(|error| report(variant, error)));
    }
    // Listing starts a pytest worker, which may hold GPUs, ports or nodes that another needs.
    let needs_resources = |session: &&Session| {
        session.suite.may_use_gpus()
            || session.suite.max_jobs() < session.suite.variants().len()
            || !session.suite.launcher.is_empty()
    };
    let must_serialize = sessions.iter().filter(needs_resources).count() > 1;
    let list = |mut session: Session<'a>| {
        let listing =
            adapters::list(&mut session).map_err(|error| report(session.variant, error)).ok()?;
        let plan = SuitePlan::new(session, listing);
        if must_serialize && needs_resources(&&plan.session) {
            plan.release();
        }
        Some(plan)
    };
    let threads = if must_serialize { 1 } else { context.jobs };
    map_on_threads(sessions, threads, list).into_iter().flatten().collect()
}

impl<'a> SuitePlan<'a> {
    fn new(session: Session<'a>, listing: Listing) -> Self {
        // Plug-ins shuffle tests, so the fingerprint ignores their order.
        let mut ids: Vec<_> = listing.tests.iter().flat_map(Listed::ids).collect();
        ids.sort();
        // The same files have different paths on different nodes.
        let paths = [LIBRARY_FILE, BASELINE_FILE, SOURCE_DIR];
        let facts = session.own_facts.iter().filter(|(name, _)| !paths.contains(&name.as_str()));
        let facts = facts.flat_map(|(name, value)| [&**name, &**value]);
        let names = ids.iter().flat_map(|id| [&*id.classname, &*id.name]);
        let Context { config, request, provenance, .. } = session.context;
        // `--fact commit=...` must not give two commits the same fingerprint.
        let commit = provenance.commit().filter(|_| request.facts.contains_key("commit"));
        let fingerprint =
            digest([&*config.text].into_iter().chain(facts).chain(names).chain(commit));
        let (chosen, skips, pending) = Default::default();
        Self { session, listing, chosen, skips, pending, fingerprint }
    }

    /// The chosen tests that the list keeps from starting, each with its entry.
    pub fn skipped(&self) -> impl Iterator<Item = (&Listed, &'a Rule)> {
        let tests = self.listing.tests.iter().zip(&self.skips).zip(&self.chosen);
        tests.filter_map(|((test, skip), is_chosen)| Some((test, skip.filter(|_| *is_chosen)?)))
    }

    /// The chosen tests that the list does not skip.
    pub fn to_start(&self) -> impl Iterator<Item = &Listed> {
        let tests = self.listing.tests.iter().zip(&self.skips).zip(&self.chosen);
        tests
            .filter(|((_, skip), is_chosen)| **is_chosen && skip.is_none())
            .map(|((test, _), _)| test)
    }

    /// Makes the chosen tests pending, unless the list skips them, and chooses their fixtures.
    fn find_pending(&mut self) {
        let skip = |test: &Listed| self.session.skip(&test.id).filter(|_| test.covers.is_none());
        self.skips = self.listing.tests.iter().map(skip).collect();
        let started =
            self.to_start().filter(|test| key::bare_name(&test.id.name) != &*test.id.name);
        let bare = |test: &Listed| TestId::new(&test.id.classname, key::bare_name(&test.id.name));
        let near_misses =
            started.filter_map(|test| self.session.skip(&bare(test))).map(|rule| &rule.key);
        for key in near_misses.collect::<indexmap::IndexSet<_>>() {
            let advice = "name each case, or end the key in `[*]` and give it \"match\": \"glob\"";
            self.session.warn(format!(
                "the key {key:?} has no parameters, so it skips none of its test's cases; {advice}"
            ));
        }
        self.pending = self.chosen.clone();
        self.add_pending_fixtures();
    }

    /// A test whose set-up is skipped stays pending, and ends as not run.
    fn add_pending_fixtures(&mut self) {
        let drop_skipped = |pending: &mut [bool]| {
            pending.iter_mut().zip(&self.skips).for_each(|(own, skip)| *own &= skip.is_none())
        };
        drop_skipped(&mut self.pending);
        adapters::add_fixtures(&self.listing.tests, &mut self.pending);
        self.chosen.iter_mut().zip(&self.pending).for_each(|(own, is_pending)| *own |= is_pending);
        drop_skipped(&mut self.pending);
    }

    /// The chosen tests, or the others.
    pub fn tests_where(&self, is_chosen: bool) -> impl Iterator<Item = &Listed> {
        let tests = self.listing.tests.iter().zip(&self.chosen);
        tests.filter(move |(_, chosen)| **chosen == is_chosen).map(|(test, _)| test)
    }

    /// Ends all of the adapter's workers.
    pub fn release(&self) {
        self.listing.adapter.release(&self.session, None);
    }

    fn choose(&mut self, selected: &Selected<'a>) {
        let Self { session, listing, chosen, .. } = self;
        let (variant, facts) = (session.variant, &session.identity.facts);
        *chosen = listing.tests.iter().map(|test| selected.takes(variant, test)).collect();
        if let Some(trial) = session.context.request.exact_trial() {
            for (test, is_chosen) in listing.tests.iter().zip(&mut *chosen) {
                *is_chosen = test.covers.is_some()
                    || trial.place_of(&variant.label, &mask_id(&test.id)).is_some();
            }
        }
        for fact in variant.suite.overrides.iter().flat_map(|rule| rule.when.facts()) {
            let is_known = facts.contains_key(fact) || defining_facts().any(|name| name == fact);
            let hint = hint(fact, facts.keys().map(String::as_str));
            if !is_known && !hint.is_empty() {
                let text =
                    format!("an override wants the fact {fact:?}, which the run lacks{hint}");
                session.warn(text);
            }
        }
        if listing.is_complete {
            for pattern in selected.idle_patterns(variant, listing) {
                session.warn(format!("the config's pattern {pattern:?} matches no test"));
            }
        }
        if !session.context.is_optional(variant.suite) {
            return;
        }
        for (test, is_chosen) in listing.tests.iter().zip(chosen).filter(|(_, chosen)| **chosen) {
            if let Err(missing) = session.context.node.grant(session.settings(Some(test)).gpus)
                && !missing.is_unhealthy
            {
                *is_chosen = false;
                session.warn(format!("{} is left out: {}", test.id, missing.reason));
            }
        }
    }

    fn skip_finished(&mut self, earlier: &SuiteRun) {
        let results = earlier.results.iter();
        let is_final =
            |outcome: &Outcome| *outcome != Outcome::NotRun && !outcome.is_skipped_by_list();
        let has_run: HashMap<_, _> =
            results.map(|(id, result)| (id, is_final(&result.outcome))).collect();
        // CTest allows duplicate names, and then a result does not say which test ran.
        let mut name_counts: HashMap<&TestId, usize> = HashMap::default();
        self.listing.tests.iter().for_each(|test| *name_counts.entry(&test.id).or_default() += 1);
        let is_finished = |test: &Listed| match test.covers {
            Some(_) => !has_run.is_empty() && has_run.values().all(|has_run| *has_run),
            None => name_counts[&test.id] == 1 && has_run.get(&*mask_id(&test.id)) == Some(&true),
        };
        for (test, is_pending) in self.listing.tests.iter().zip(&mut self.pending) {
            *is_pending &= !is_finished(test);
            if test.covers.is_some() && !*is_pending {
                self.listing.is_complete = earlier.fully_listed;
            }
        }
        self.add_pending_fixtures();
    }
}
