//! Sets up and lists each variant, and settles which of its tests this run takes.

use foldhash::HashMap;

use super::adapters::{self, Listed, Listing};
use super::provenance::EDITED_SINCE;
use super::selection::Selected;
use super::session::Session;
use super::setup::{Reservation, Setup};
use super::source::Snapshot;
use super::timings::Timings;
use super::{Context, partition};
use crate::config::Variant;
use crate::config::request::RetryPolicy;
use crate::git::edits::Edits;
use crate::store::record::Event;
use crate::sync::map_on_threads;
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::model::{
    BASELINE_FILE, GapKind, LIBRARY_FILE, Outcome, Run, SOURCE_DIR, SuiteRun, TestId,
    defining_facts,
};
use harness_triage::shard::{split_fingerprint, with_edits};
use harness_triage::text::digest;

/// A variant whose tests are listed.
pub struct SuitePlan<'a> {
    pub session: Session<'a>,
    pub listing: Listing,
    /// For each test, whether the run must account for it.
    pub chosen: Vec<bool>,
    /// For each test, whether it is still to run.
    pub pending: Vec<bool>,
    pub fingerprint: String,
}

pub struct RunPlan<'a> {
    pub parts: Vec<SuitePlan<'a>>,
    /// Absent if a variant could not be listed.
    digest: Option<String>,
    /// Those that the tests start with, after set-up.
    pub edits: Edits,
    pub source_dirs: Vec<Snapshot>,
    pub reservations: Vec<Reservation>,
}

impl<'a> RunPlan<'a> {
    pub fn make(context: &'a Context<'a>, selected: &'a Selected<'a>, timings: &Timings) -> Self {
        let logs = context.dir.join("setup");
        let mut setup =
            Setup::new(context.config, context.pack.as_ref(), logs, &context.sink.progress);
        setup.origin = context.request.selection.source.as_ref();
        if let Some(key) = context.provenance.build_key() {
            setup.build_key = key;
        }
        let mut parts = list_all(context, &mut setup, &selected.variants);
        let (source_dirs, reservations) =
            (setup.snapshots(), setup.reserved.into_values().collect());
        let edits = context.provenance.edits().unwrap_or_else(|error| {
            context.sink.transient_problem(None, error);
            parts.drain(..).for_each(|part| part.listing.adapter.release(&part.session, None));
            context.provenance.first_edits.clone()
        });
        let is_whole = parts.len() == selected.variants.len();
        for part in &mut parts {
            part.fingerprint = with_edits(&part.fingerprint, edits.hash());
            part.choose(selected);
        }
        let listings: Vec<_> =
            parts.iter().map(|part| (part.session.variant, &part.listing)).collect();
        if is_whole {
            for text in selected.not_found(&listings) {
                context.sink.transient_problem(None, GapKind::Config.gap(text));
            }
        }
        let dealt = context
            .request
            .selection
            .shard
            .map(|shard| partition::partition(&mut parts, shard, timings));
        for part in &mut parts {
            adapters::add_fixtures(&part.listing.tests, &mut part.chosen);
            part.pending = part.chosen.clone();
        }
        let facts = context.facts();
        let node = defining_facts().map(|fact| facts.get(fact).cloned().unwrap_or_default());
        let fingerprints = parts.iter().map(|part| part.fingerprint.clone());
        let RetryPolicy { repeat, retries, .. } = context.request.tries;
        let demands = format!(
            "{} {repeat:?} {retries:?} {}",
            selected.scope,
            context.request.selection.is_narrowed()
        );
        let digest =
            is_whole.then(|| digest(node.chain(fingerprints).chain(dealt).chain([demands])));
        Self { parts, digest, edits, source_dirs, reservations }
    }

    /// Leaves pending what `earlier` has no result for. It must be of the same tests.
    pub fn resume_from(&mut self, earlier: &Run) -> Result<()> {
        for part in &mut self.parts {
            let label = &part.session.variant.label;
            let Some(suite) =
                earlier.suites.iter().find(|suite| suite.label().as_ref() == Some(label))
            else {
                continue;
            };
            let refuse = |why: &str| Err(not_resumable(earlier, why));
            if let Some((tests, edits)) = suite.fingerprint.as_deref().map(split_fingerprint) {
                let (tests_now, edits_now) = split_fingerprint(&part.fingerprint);
                // Without edits of its own, it stands for those before set-up.
                let first = part.session.context.request.edits.as_deref();
                if edits.or(first) != edits_now && edits != edits_now {
                    return refuse(EDITED_SINCE);
                } else if tests != tests_now {
                    return refuse(&format!(
                        "the config, or the facts or tests of {label}, have changed"
                    ));
                }
            }
            part.skip_finished(suite);
        }
        Ok(())
    }

    pub fn record(&self, context: &Context) {
        for part in &self.parts {
            let Session { variant, own_facts, .. } = &part.session;
            context
                .sink
                .write(Event::Facts { suite: variant.label.clone(), facts: own_facts.clone() });
            let ids = |wanted: bool| {
                let tests = part
                    .listing
                    .tests
                    .iter()
                    .zip(&part.chosen)
                    .filter(move |(_, is_chosen)| **is_chosen == wanted);
                tests.flat_map(|(test, _)| test.ids()).cloned()
            };
            context.sink.write(Event::Listing {
                suite: variant.label.clone(),
                selected: ids(true).collect(),
                unselected: ids(false).chain(part.listing.unselected.iter().cloned()).collect(),
                complete: part.listing.is_complete && context.has_all_variants(variant.suite),
                fingerprint: Some(part.fingerprint.clone()),
            });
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
    let or_note = |variant: &Variant, error: Error| {
        // A cancellation is told once, for the whole run.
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
        sessions.extend(prepare().map_err(|error| or_note(variant, error)));
    }
    // Listing starts a pytest worker, which may take what another needs: GPUs, ports or nodes.
    let is_demanding = |session: &&Session| {
        session.suite.may_use_gpus()
            || session.suite.most_jobs() < session.suite.variants().len()
            || !session.suite.launcher.is_empty()
    };
    let is_contested = sessions.iter().filter(is_demanding).count() > 1;
    let list = |mut session: Session<'a>| {
        let listing =
            adapters::list(&mut session).map_err(|error| or_note(session.variant, error)).ok()?;
        if is_contested && is_demanding(&&session) {
            listing.adapter.release(&session, None);
        }
        Some(SuitePlan::new(session, listing))
    };
    let threads = if is_contested { 1 } else { context.jobs };
    map_on_threads(sessions, threads, list).into_iter().flatten().collect()
}

impl<'a> SuitePlan<'a> {
    fn new(session: Session<'a>, listing: Listing) -> Self {
        // Plug-ins shuffle tests, so their order is no part of it.
        let mut ids: Vec<_> = listing.tests.iter().flat_map(Listed::ids).collect();
        ids.sort();
        // Machines keep the same files in different places.
        let facts = session.own_facts.iter().filter(|(name, _)| {
            ![LIBRARY_FILE, BASELINE_FILE, SOURCE_DIR].contains(&name.as_str())
        });
        let facts = facts.flat_map(|(name, value)| [&**name, &**value]);
        let names = ids.iter().flat_map(|id| [&*id.classname, &*id.name]);
        let Context { config, request, provenance, .. } = session.context;
        // `--fact commit=...` must not make two commits one.
        let commit = provenance.commit().filter(|_| request.facts.contains_key("commit"));
        let fingerprint =
            digest([&*config.text].into_iter().chain(facts).chain(names).chain(commit));
        Self { session, listing, chosen: Vec::new(), pending: Vec::new(), fingerprint }
    }

    fn choose(&mut self, selected: &Selected<'a>) {
        let (Session { context, variant, .. }, tests) = (&self.session, &self.listing.tests);
        self.chosen = tests.iter().map(|test| selected.takes(variant, test)).collect();
        for rule in &variant.suite.overrides {
            let facts = &self.session.identity.facts;
            for fact in rule.when.facts().filter(|fact| {
                !facts.contains_key(*fact) && !defining_facts().any(|own| own == *fact)
            }) {
                let hint = harness_triage::text::hint(fact, facts.keys().map(String::as_str));
                if !hint.is_empty() {
                    context.sink.warn(
                        &variant.label,
                        format!("an override wants the fact {fact:?}, which the run lacks{hint}"),
                    );
                }
            }
        }
        if self.listing.is_complete {
            for pattern in selected.idle_patterns(variant, &self.listing) {
                context.sink.warn(
                    &variant.label,
                    format!("the config's pattern {pattern:?} matches no test"),
                );
            }
        }
        if !context.is_optional(variant.suite) {
            return;
        }
        for (test, is_chosen) in
            tests.iter().zip(&mut self.chosen).filter(|(_, is_chosen)| **is_chosen)
        {
            if let Err(lack) = context.node.grant(self.session.settings(Some(test)).gpus)
                && !lack.is_unhealthy
            {
                *is_chosen = false;
                context
                    .sink
                    .warn(&variant.label, format!("{} is left out: {}", test.id, lack.reason));
            }
        }
    }

    fn skip_finished(&mut self, earlier: &SuiteRun) {
        let outcomes: HashMap<_, _> =
            earlier.results.iter().map(|(id, result)| (id, &result.outcome)).collect();
        // CTest allows two tests one name, and then a result does not say which of them ran.
        let mut namesakes: HashMap<&TestId, usize> = HashMap::default();
        self.listing.tests.iter().for_each(|test| *namesakes.entry(&test.id).or_default() += 1);
        let is_finished = |test: &Listed| match test.covers {
            Some(_) => {
                !outcomes.is_empty()
                    && !outcomes.values().any(|outcome| **outcome == Outcome::NotRun)
            }
            None => {
                namesakes[&test.id] == 1
                    && outcomes
                        .get(&*harness_triage::model::hide_id(&test.id))
                        .is_some_and(|outcome| **outcome != Outcome::NotRun)
            }
        };
        for (test, is_pending) in self.listing.tests.iter().zip(&mut self.pending) {
            *is_pending &= !is_finished(test);
            if test.covers.is_some() && !*is_pending {
                self.listing.is_complete = earlier.fully_listed;
            }
        }
        adapters::add_fixtures(&self.listing.tests, &mut self.pending);
    }
}
