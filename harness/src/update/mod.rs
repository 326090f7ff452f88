//! Works out the edits that make a list true again.

mod add;
mod edit;
mod evidence;
mod retire;

use chrono::NaiveDate;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

pub use edit::Edit;

use crate::error::{Error, Result};
use crate::history::History;
use crate::known::{Index, List, Rule, StoredList};
use crate::model::{Run, TestId};
use crate::past::{Mark, Sighting, Visit};
use crate::text::nearest;
use crate::triage::{self, Against, Rename, Suspects};
use add::Additions;
use edit::Action;
use evidence::{Evidence, Platforms};
use retire::{Streak, narrowing};

#[derive(clap::Args)]
pub struct Options {
    /// Remove this key's entries at once, for a failure that is known to be fixed
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    retire: Vec<String>,
    /// Remove stale keys, and categories that no entry uses
    #[arg(long)]
    prune: bool,
    /// Add the last run's unexpected failures, each with its kind and signature
    #[arg(long)]
    pub add: bool,
    /// The category of the added entries [default: one for each signature]
    #[arg(long, value_name = "NAME", requires = "add", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    category: Option<String>,
    /// Make the proposed changes to `when`
    #[arg(long)]
    narrow: bool,
}

/// Serialised, it is the output of `--format json`.
#[derive(Serialize, JsonSchema)]
pub struct Update {
    pub version: u32,
    pub list: String,
    pub written: bool,
    pub edits: Vec<Edit>,
    /// Edits that `--prune` or `--narrow` would make.
    pub proposals: Vec<Edit>,
    /// What was left as it is, and why.
    pub notes: Vec<String>,
    /// The last run, before and after the edits.
    pub effect: Against,
    /// A unified diff.
    pub diff: String,
    #[serde(skip)]
    pub text: String,
}

/// The runs of all arguments, and where those of each argument end.
pub struct Given {
    pub runs: Vec<Run>,
    pub ends: Vec<usize>,
}

pub fn plan(
    stored: &StoredList,
    given: &Given,
    history: Option<&History>,
    options: &Options,
    today: NaiveDate,
) -> Result<Update> {
    let name = stored.path.display().to_string();
    let list = List::parse(&stored.text, &name)?;
    let (by_key, index) = (list.by_key(), Index::new(&list.rules));
    if let Some(key) = options.retire.iter().find(|key| !by_key.contains_key(key.as_str())) {
        let advice =
            nearest(key, by_key.keys().copied()).map(|key| format!("; did you mean {key:?}?"));
        return Err(Error(format!("{name} has no key {key:?}{}", advice.unwrap_or_default())));
    }
    let starts = std::iter::once(&0).chain(&given.ends);
    let arguments: Vec<_> =
        starts.zip(&given.ends).map(|(start, end)| &given.runs[*start..*end]).collect();
    let (last, earlier) = arguments.split_last().expect("at least one argument");
    let before = triage::judge(last, &list, today);
    let mut stale: IndexSet<_> = before.stale.iter().copied().collect();
    // Each may be of another platform, and entries for several need them all.
    for runs in earlier.iter().chain((!earlier.is_empty()).then_some(&&given.runs[..])) {
        stale.extend(triage::judge(runs, &list, today).stale);
    }

    let suspects = Suspects::find(&before, &list);
    let is_listed = |id: &TestId| !index.rules_for(id).is_empty();
    let is_suspect = |id: &TestId| suspects.as_ref().is_some_and(|suspects| suspects.concern(id));
    let evidence = Evidence::gather(&arguments, history, &is_listed, is_suspect)?;
    let renames = suspects.map(|suspects| suspects.decide(&evidence.past)).unwrap_or_default();
    let renames: HashMap<_, _> =
        renames.iter().map(|rename| (rename.from.as_str(), rename)).collect();
    let mut tests: HashMap<&str, Vec<_>> = HashMap::default();
    for (id, sightings) in &evidence.past {
        let keys: HashSet<_> =
            index.rules_for(id).into_iter().map(|rule| list.rules[rule].key.as_str()).collect();
        keys.into_iter()
            .for_each(|key| tests.entry(key).or_default().push((id, sightings.as_slice())));
    }

    let mut plan = Plan {
        evidence: &evidence,
        options,
        edits: Vec::new(),
        proposals: Vec::new(),
        notes: Vec::new(),
    };
    for (key, rules) in &by_key {
        let listed = Listed { key, rules, tests: tests.get(key).map_or(&[], Vec::as_slice) };
        if options.retire.iter().any(|retired| retired == key) {
            plan.retire_on_request(&listed);
        } else if !(stale.contains(key) && plan.settle_stale(&listed, renames.get(key).copied())?) {
            plan.weigh_passes(&listed)?;
        }
    }
    let Plan { mut edits, proposals, mut notes, .. } = plan;
    if options.add {
        let renamed = edits.iter().filter_map(|edit| match &edit.action {
            Action::Rename { to } => Some(to.as_str()),
            _ => None,
        });
        let additions = Additions {
            list: &list,
            today,
            category: options.category.as_deref(),
            renamed: renamed.collect(),
        };
        let (added, not_added) = additions.for_runs(last);
        edits.extend(added);
        notes.extend(not_added);
    }
    let edited = edit::apply(&stored.text, &list, edits, options.prune)?;
    notes.extend(edited.notes);
    notes.extend(
        given
            .runs
            .iter()
            .flat_map(|run| &run.problems)
            .map(|problem| format!("Its passes do not count: {problem}")),
    );
    let after = triage::judge(last, &edited.list, today);
    let old_text = if stored.exists() || edited.edits.is_empty() { &stored.text } else { "" };
    let diff = similar::TextDiff::configure()
        .timeout(std::time::Duration::from_secs(2))
        .diff_lines(old_text, &edited.text);
    Ok(Update {
        version: 1,
        written: false,
        effect: Against::new(("before", &before), ("after", &after)),
        diff: diff.unified_diff().header(&name, &name).to_string(),
        list: name,
        edits: edited.edits,
        proposals,
        notes,
        text: edited.text.clone(),
    })
}

/// A key, with the past of each test that it names.
struct Listed<'a> {
    key: &'a str,
    rules: &'a [Rule],
    tests: &'a [(&'a TestId, &'a [Sighting])],
}

impl<'a> Listed<'a> {
    fn edit(&self, action: Action, reason: impl Into<String>) -> Edit {
        Edit { action, key: self.key.to_owned(), reason: reason.into() }
    }

    /// Of all its tests in the suites that its entries are for, in order.
    fn sightings(&self) -> Vec<&'a Sighting> {
        let all = self.tests.iter().flat_map(|(_, sightings)| *sightings);
        let in_suite = |sighting: &&Sighting| {
            self.rules.iter().any(|rule| sighting.visit.may_be_of(rule.entry.suite.as_deref()))
        };
        in_order(all.filter(in_suite))
    }
}

fn in_order<'a>(sightings: impl Iterator<Item = &'a Sighting>) -> Vec<&'a Sighting> {
    let mut sightings: Vec<_> = sightings.collect();
    sightings.sort_by_key(|sighting| (sighting.visit.moment, sighting.mark));
    sightings
}

struct Plan<'a> {
    evidence: &'a Evidence<'a>,
    options: &'a Options,
    edits: Vec<Edit>,
    proposals: Vec<Edit>,
    notes: Vec<String>,
}

impl Plan<'_> {
    fn edit_or_propose(&mut self, is_asked_for: bool, edit: Edit) {
        if is_asked_for { &mut self.edits } else { &mut self.proposals }.push(edit);
    }

    fn retire_on_request(&mut self, listed: &Listed) {
        let reason = match listed
            .sightings()
            .iter()
            .rfind(|sighting| sighting.ran())
            .map(|last| last.mark)
        {
            Some(Mark::Passed) => {
                "it is known to be fixed, and passed in the last run that exercised it"
            }
            Some(_) => {
                "it is known to be fixed, although it failed in the last run that exercised it"
            }
            None => "it is known to be fixed; no run exercised it",
        };
        self.edits.push(listed.edit(Action::Retire { position: None }, reason));
    }

    /// Says whether the key is dealt with.
    fn settle_stale(&mut self, listed: &Listed, rename: Option<&Rename>) -> Result<bool> {
        let mut sightings = listed.sightings();
        // The old name may live on elsewhere, and a rename is for the last run's platform.
        sightings.retain(|sighting| {
            rename.is_none() || self.evidence.is_current_platform(&sighting.visit)
        });
        let platforms = if rename.is_some() { Platforms::Possible } else { Platforms::Proven };
        match (self.evidence.may_still_exist(&sightings, platforms)?, rename) {
            (Some(visit @ Visit { source, .. }), _) => {
                let (key, place) = (listed.key, visit.on_platform());
                if self.options.prune || rename.is_some() {
                    self.notes.push(format!("{key} stays: {source} has it{place}, and no later run is known to be all of that suite there"));
                }
                return Ok(false);
            }
            (None, Some(Rename { to, reason, .. })) => {
                let reason = format!("the old name is gone, and the new one fails; {reason}");
                self.edits.push(listed.edit(Action::Rename { to: to.clone() }, reason));
            }
            (None, None) => self.edit_or_propose(
                self.options.prune,
                listed.edit(Action::Prune, "it matches no test"),
            ),
        }
        Ok(true)
    }

    fn weigh_passes(&mut self, listed: &Listed) -> Result<()> {
        for rule in listed.rules {
            let fits = |sighting: &&Sighting| {
                rule.misfit(sighting.visit.suite.as_deref(), &sighting.visit.facts).is_none()
            };
            let mut tests = Vec::new();
            for (_, sightings) in listed.tests.iter().filter(|(id, _)| rule.names(id)) {
                let sightings: Vec<_> = sightings.iter().filter(fits).collect();
                if self.evidence.may_still_exist(&sightings, Platforms::Possible)?.is_some() {
                    tests.push(sightings);
                }
            }
            let Some(streak) = Streak::of(rule, &tests) else { continue };
            let all = in_order(tests.iter().flatten().copied());
            if streak.is_enough() {
                let position = (listed.rules.len() > 1).then_some(rule.position);
                self.edits.push(listed.edit(Action::Retire { position }, streak.describe(rule)));
            } else if let Some(retire::Narrowing { fact, wanted, reason }) = narrowing(rule, &all) {
                let action = Action::Narrow { position: rule.position, fact, wanted };
                self.edit_or_propose(self.options.narrow, listed.edit(action, reason));
            } else if all
                .iter()
                .rfind(|sighting| sighting.ran())
                .is_some_and(|last| !last.saw_failure())
            {
                self.notes.push(format!("{} stays: {}", listed.key, streak.describe(rule)));
            }
        }
        Ok(())
    }
}
