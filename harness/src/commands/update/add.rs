//! Entries for the failures that the list does not excuse.

use chrono::NaiveDate;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::categories::Categories;
use super::edit::{Action, Edit};
use super::evidence::Evidence;
use super::news::{Before, NewFailure};
use harness_triage::error::Result;
use harness_triage::evaluate::{self, Status, TriagedTest};
use harness_triage::known::{Excuse, Index, List, Rule, UNSTATED_CAUSE, key, version};
use harness_triage::model::{
    Failure, Kind, LIBRARY_FILE, Run, SuiteRun, TestId, VARIANT, VIRTUAL_GPUS,
};
use harness_triage::signature::{self, Errors, Signature};
use harness_triage::text::counted;

/// The most errors of one test that get an entry each.
const MAX_ERRORS: usize = 50;

pub struct Additions<'a> {
    /// The list after the other edits.
    pub list: &'a List,
    pub today: NaiveDate,
    /// The category of all new entries. Without it, each signature gets its own.
    pub category: Option<&'a str>,
    /// The keys whose categories may be for an earlier failure, and so are not to be shared.
    pub doubtful_keys: HashSet<&'a str>,
    pub evidence: &'a Evidence<'a>,
}

/// A new entry that has no category yet.
struct Added {
    entry: Value,
    signature: Signature,
    message: String,
    /// The end of the edit's reason.
    origin: &'static str,
    blocks: usize,
}

impl Additions<'_> {
    /// Returns the new entries, and notes on the failures that cannot be added.
    pub fn for_runs(&self, runs: &[Run]) -> (Vec<Edit>, Vec<String>) {
        let (index, mut keys) = (Index::new(&self.list.rules), Keys::new(runs));
        let (mut entries, mut notes) = (IndexMap::new(), Vec::new());
        let mut tests_by_cause: HashMap<_, Vec<_>> = HashMap::default();
        // Classify each run alone, since a test can fail differently in each.
        for run in runs {
            let report = evaluate::classify(std::slice::from_ref(run), self.list, self.today);
            let mut blocked: HashMap<_, usize> = HashMap::default();
            for test in report.with(Status::NotRun) {
                *blocked.entry((&test.suite.name, test.cause())).or_default() += 1;
            }
            for test @ TriagedTest { suite, id, .. } in report.with(Status::Unexpected) {
                let failure = test.result.outcome.failure().expect("unexpected");
                let rules: Vec<_> =
                    index.rules_for(id).into_iter().map(|rule| &self.list.rules[rule]).collect();
                let day = suite.date.unwrap_or(self.today);
                let wanted = match unexcused(&rules, (suite, id, failure), day) {
                    Ok(wanted) => wanted,
                    Err(why) => {
                        notes.push(format!("{id} is not added: {why}"));
                        continue;
                    }
                };
                let key = keys.of(id, &rules);
                let blocked_tests = blocked.get(&(&suite.name, Some(*id))).copied().unwrap_or(0);
                let origin = match NewFailure::of(test, self.evidence).map(|failure| failure.before)
                {
                    Some(Before::Passed) => " (a regression)",
                    Some(Before::Absent) => " (a new test)",
                    _ => "",
                };
                for (signature, message) in wanted {
                    if signature.text.is_empty() && signature.kind != Kind::Timeout {
                        notes.push(format!("{id} reports no cause, so its entry matches any failure that reports none; `run` records exit codes too"));
                    }
                    let sharing = tests_by_cause.entry((signature.kind, message.clone()));
                    sharing.or_default().push(*id);
                    let mut entry = entry(suite, signature.kind, &message, &rules);
                    if self.evidence.is_flaky_in(suite, id) {
                        entry["flaky"] = json!(true);
                    }
                    let slot = entries.entry((key.clone(), entry.to_string()));
                    let added =
                        slot.or_insert(Added { entry, signature, message, origin, blocks: 0 });
                    added.blocks = blocked_tests.max(added.blocks);
                }
            }
        }
        let mut categories = Categories::new(self.list, &self.doubtful_keys);
        let edit = |((key, _), Added { mut entry, signature, message, origin, blocks })| {
            let tests = &tests_by_cause[&(signature.kind, message.clone())];
            let category = self.category.map(str::to_owned);
            entry["category"] =
                json!(category.unwrap_or_else(|| categories.of(&signature, &message, tests)));
            let mut reason = format!("it fails with {signature}");
            if blocks > 0 {
                entry["blocks"] = json!(blocks);
                reason += &format!(", and leaves {} not run", counted(blocks, "test"));
            }
            reason += origin;
            let description = format!("{UNSTATED_CAUSE}. Added for {signature}");
            Edit { key, action: Action::Add { entry, description }, reason }
        };
        (entries.into_iter().map(edit).collect(), notes)
    }
}

/// The signature and `message` of each error that needs an entry, or why the test can get none.
pub fn unexcused(
    rules: &[&Rule],
    (suite, id, failure): (&SuiteRun, &TestId, &Failure),
    day: NaiveDate,
) -> Result<IndexSet<(Signature, String)>> {
    if !failure.excusable && (!failure.is_import_error() || id.name.is_empty()) {
        bail!(Usage, "internal and nameless errors cannot be excused");
    }
    let mut wanted = IndexSet::new();
    for part in failure.parts() {
        let [now, ever] = [day, NaiveDate::MIN].map(|day| Excuse::of(rules, suite, part, day));
        for (at, error) in Errors::of(part).all.iter().enumerate().filter(|(at, _)| now.lacks(*at))
        {
            let signature = Signature::of_errors(id, part.kind, [error]);
            let is_expired = |rule: &&&Rule| rule.has_expired(day);
            if let Some(rule) = ever.rules.iter().find(is_expired).filter(|_| !ever.lacks(at)) {
                bail!(Usage, "its entry {:?} has expired; renew or remove it", rule.key);
            } else if error.is_generic && !error.lines.is_empty() {
                bail!(
                    Usage,
                    "it has no specific cause, and an entry for {:?} would fit other failures too; \
                     make the test say more, or write an entry without a message",
                    signature.text
                );
            } else if wanted.len() == MAX_ERRORS || error.lines.contains(&signature::TOO_MUCH) {
                bail!(
                    Usage,
                    "it has too many errors to list one by one; write one entry for them all"
                );
            }
            wanted.insert((signature, signature::expression(id, error)));
        }
    }
    Ok(wanted)
}

/// The facts that say what was tested. A library's path is left out, as it differs between nodes.
fn identifying_facts(suite: &SuiteRun) -> Vec<&str> {
    let pairs = suite.variant().into_iter().flat_map(|variant| variant.split(','));
    let axes: Vec<_> = pairs.filter_map(|pair| Some(pair.split_once('=')?.0)).collect();
    let portable = |axis| if axis == LIBRARY_FILE { "library_version" } else { axis };
    let mut facts = match axes.contains(&LIBRARY_FILE) {
        true => axes.into_iter().map(portable).collect(),
        false => vec![VARIANT],
    };
    facts.extend(suite.facts.contains_key(LIBRARY_FILE).then_some("library"));
    facts.push(VIRTUAL_GPUS);
    facts
}

/// The category is left empty.
fn entry(suite: &SuiteRun, kind: Kind, message: &str, others: &[&Rule]) -> Value {
    // A test that is listed for certain platforms stays that way.
    let listed = others.iter().flat_map(|rule| rule.entry.when.keys()).map(String::as_str);
    let facts = listed.chain(identifying_facts(suite));
    let when = facts.filter_map(|fact| {
        let value =
            suite.facts.get(fact).filter(|value| value.starts_with(char::is_alphanumeric))?;
        let range = version(value).map(|version| format!(">={version},<{}", version.next()));
        Some((fact.to_owned(), json!(range.as_ref().unwrap_or(value))))
    });
    let when = Some(serde_json::Map::from_iter(when)).filter(|when| !when.is_empty());
    let mut entry = json!({"category": "", "suite": suite.name, "kind": kind, "message": message, "when": when});
    entry.as_object_mut().expect("an object").retain(|_, value| !value.is_null());
    entry
}

/// Finds the shortest key that names one test alone.
struct Keys<'a> {
    tests_by_name: HashMap<&'a str, HashSet<&'a TestId>>,
    /// How many tests each spelling matches, for the names that were asked for so far.
    uses: HashMap<String, usize>,
}

impl<'a> Keys<'a> {
    fn new(runs: &'a [Run]) -> Self {
        let mut tests_by_name: HashMap<_, HashSet<_>> = HashMap::default();
        for suite in runs.iter().flat_map(|run| &run.suites) {
            for id in suite.tests().chain(&suite.unselected) {
                tests_by_name.entry(&*id.name).or_default().insert(id);
            }
        }
        Self { tests_by_name, uses: HashMap::default() }
    }

    fn of(&mut self, id: &TestId, rules: &[&Rule]) -> String {
        for namesake in self.tests_by_name.remove(&*id.name).into_iter().flatten() {
            let spellings: HashSet<_> =
                key::JOINERS.iter().flat_map(|joiner| key::spellings(namesake, joiner)).collect();
            spellings.into_iter().for_each(|spelling| *self.uses.entry(spelling).or_default() += 1);
        }
        let listed = rules.iter().filter(|rule| rule.is_literal()).map(|rule| rule.key.clone());
        let spellings = key::spellings(id, if id.name.contains("::") { "::" } else { "." });
        let longest = spellings[spellings.len() - 1].clone();
        listed.chain(spellings).find(|key| self.uses.get(key) == Some(&1)).unwrap_or(longest)
    }
}
