//! Gives entries without a `message` the kinds and messages of their tests' failures.

use chrono::NaiveDate;
use indexmap::{IndexMap, IndexSet};

use super::add::unexcused;
use super::edit::{Action, Edit, Edited, NamedError};
use super::evidence::{Evidence, GivenFailure};
use super::listed::tests_by_key;
use harness_triage::error::Result;
use harness_triage::history::flakiness::by_platform;
use harness_triage::history::{Cause, TestRecord};
use harness_triage::known::{Excuse, Index, Rule};
use harness_triage::model::TestId;
use harness_triage::signature::Signature;
use harness_triage::text::first_names;

/// The most entries that replace one.
const MAX_ERRORS: usize = 50;
const KEYS_NAMED: usize = 10;

/// Returns the edits to follow those that `settled` has, and notes on the entries that stay bare.
pub fn plan(settled: &Edited, evidence: &Evidence) -> (Vec<Edit>, Vec<String>) {
    let (index, mut edits, mut notes) = (Index::new(&settled.list.rules), Vec::new(), Vec::new());
    let (tests, mut unneeded) = (tests_by_key(evidence, &index), Vec::new());
    let is_retirement = |edit: &&Edit| matches!(edit.action, Action::Retire { position: Some(_) });
    let retirements: Vec<_> = settled.edits.iter().filter(is_retirement).collect();
    for rule in settled.list.rules.iter().filter(|rule| rule.message.is_none()) {
        let key = rule.key.clone();
        match errors_of(rule, tests.get(&*key).map_or(&[], Vec::as_slice), &index, evidence) {
            Err(why) => notes.push(format!("{key} is not tightened: {why}")),
            Ok(errors) if errors.is_empty() && rule.entry.skip => {}
            Ok(errors) if errors.is_empty() => unneeded.push(key),
            Ok(errors) => {
                // Edits count an entry's position in the list as it was.
                let is_retired = |at: usize| {
                    retirements.iter().any(|edit| edit.key == key && matches!(edit.action, Action::Retire { position } if position == Some(at)))
                };
                let position =
                    (0..).filter(|at| !is_retired(*at)).nth(rule.position).expect("endless");
                let signatures: IndexSet<_> = errors.values().map(Signature::to_string).collect();
                let reason =
                    format!("it fails with {}", Vec::from_iter(signatures).join(", and with "));
                let action = Action::Tighten { position, errors: errors.into_keys().collect() };
                edits.push(Edit { action, key, reason });
            }
        }
    }
    if !unneeded.is_empty() {
        let keys = first_names(unneeded.iter(), KEYS_NAMED);
        notes.push(format!(
            "Not tightened, because no given run has a failure that needs them: {keys}"
        ));
    }
    (edits, notes)
}

/// The errors that only `rule` excuses in the given runs, or why they cannot replace it.
fn errors_of(
    rule: &Rule,
    tests: &[(&TestId, &[TestRecord])],
    index: &Index,
    evidence: &Evidence,
) -> Result<IndexMap<NamedError, Signature>> {
    let mut errors = IndexMap::new();
    for (id, records) in tests.iter().filter(|(id, _)| rule.names(id)) {
        let mut others = index.rules_at(index.rules_for(id));
        others.retain(|other| other.message.is_some() && other.entry.expires.is_none());
        let given = evidence.given_failures(id);
        for given in given.iter().filter(|given| is_excused_by(rule, given)) {
            let wanted = unexcused(&others, (given.suite, id, given.failure), NaiveDate::MIN);
            for (signature, message) in wanted.map_err(|why| error!(Usage, "{id}: {why}"))? {
                if rule.entry.kind.is_none_or(|kind| kind == signature.kind) {
                    errors.entry(NamedError { kind: signature.kind, message }).or_insert(signature);
                }
            }
        }
        if let Some((TestRecord { suite, .. }, cause)) = unseen_cause(rule, records, given) {
            let (signature, source, place) = (&cause.signature, &suite.source, suite.on_platform());
            bail!(Usage, "{id} fails with {signature} in {source}{place}; give that run too");
        }
    }
    if errors.len() > MAX_ERRORS {
        bail!(
            Usage,
            "its tests have {} different errors; write one `message` for them all",
            errors.len()
        );
    }
    Ok(errors)
}

/// Expiry is ignored.
fn is_excused_by(rule: &Rule, given: &GivenFailure) -> bool {
    given
        .failure
        .parts()
        .any(|part| Excuse::of(&[rule], given.suite, part, NaiveDate::MIN).is_whole())
}

/// A failure in the history that the tightened entry would no longer excuse, and that is likely to
/// return: it is the last on its platform, or it alternates with a failure of the given runs.
fn unseen_cause<'a>(
    rule: &Rule,
    records: &'a [TestRecord],
    given: &[GivenFailure],
) -> Option<(&'a TestRecord, &'a Cause)> {
    let fits = |record: &&TestRecord| {
        rule.mismatch(record.suite.name.as_deref(), &record.suite.facts).is_none()
    };
    let is_seen =
        |cause: &Cause| given.iter().any(|given| given.cause.is_same_as(cause) != Some(false));
    by_platform(records.iter().filter(fits)).into_iter().find_map(|runs| {
        let first_seen = runs.iter().position(|run| run.cause.as_deref().is_some_and(is_seen));
        let current = &runs[first_seen.unwrap_or(runs.len() - 1)..];
        let failures = current.iter().rev().filter_map(|run| Some((*run, run.cause.as_deref()?)));
        let mut own = failures
            .filter(|(_, cause)| rule.entry.kind.is_none_or(|kind| kind == cause.signature.kind));
        own.find(|(_, cause)| !is_seen(cause))
    })
}
