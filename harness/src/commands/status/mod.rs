//! The state of the whole list and history. Serialised, it is the output of `--format json`.

mod ages;
mod flakiest;
mod runs;
mod tickets;

use std::path::{Path, PathBuf};

use chrono::{Days, NaiveDate};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

pub use ages::ListSize;
pub use flakiest::FlakyTest;
pub use runs::{RunTotals, Totals};
pub use tickets::{Ticket, TicketCommand};

use crate::files::display_path;
use crate::store::history::History;
use crate::store::lists::Lists;
use ages::{AGE_GROUPS, Ages, UNCOMMITTED};
use harness_triage::error::Result;
use harness_triage::evaluate::Reason;
use harness_triage::known::{Omission, Rule};
use runs::{EntryCost, RunSummary};

#[derive(Serialize, JsonSchema)]
#[schemars(title = "Status")]
pub struct Status {
    pub version: u32,
    #[schemars(with = "String", extend("format" = "date"))]
    pub as_of: NaiveDate,
    /// In the order of the lists.
    pub entries: Vec<EntryStatus>,
    /// The largest group first.
    pub by_owner: Vec<Count>,
    pub by_category: Vec<Count>,
    /// The youngest group first. Empty outside a git checkout.
    pub by_age: Vec<Count>,
    /// The keys that have an expired entry, the earliest first.
    pub expired: Vec<String>,
    /// The keys that have an entry which expires within `expiring_days`, the earliest first.
    pub expiring: Vec<String>,
    pub expiring_days: u16,
    pub without_cause: Vec<String>,
    pub without_owner: Vec<String>,
    pub without_ticket: Vec<String>,
    pub without_message: Vec<String>,
    /// Null without `--ticket-command`.
    pub tickets: Option<Vec<Ticket>>,
    /// The sums over all runs. Null without a history.
    pub history: Option<HistoryTotals>,
    /// The highest rate first.
    pub flakiest: Vec<FlakyTest>,
    /// The runs that were not narrowed to some tests or cut short, oldest first.
    pub trend: Vec<RunTotals>,
    /// The number of keys after each day on which a list changed, oldest first.
    pub list_sizes: Vec<ListSize>,
    /// What could not be found out, and why.
    pub notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct EntryStatus {
    pub list: String,
    #[serde(flatten)]
    pub reason: Reason,
    /// The entry's index among its key's entries, from 0.
    pub position: usize,
    pub suite: Option<String>,
    pub skip: bool,
    pub flaky: bool,
    /// The day since which git has had the key. Null if it is not committed.
    #[schemars(with = "Option<String>", extend("format" = "date"))]
    pub added: Option<NaiveDate>,
    pub age_days: Option<i64>,
    #[serde(flatten)]
    pub cost: EntryCost,
}

#[derive(Serialize, JsonSchema)]
pub struct Count {
    /// Null for the entries without an owner.
    pub name: Option<String>,
    pub entries: usize,
    /// The time that the failures of these entries' tests took, in all runs.
    pub seconds: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct HistoryTotals {
    pub runs: usize,
    #[serde(flatten)]
    pub totals: Totals,
}

pub struct Options {
    pub today: NaiveDate,
    pub expiring_days: u16,
    pub ticket_command: Option<TicketCommand>,
}

/// `checkout` is a directory of the checkout that the history's runs tested.
pub fn status(
    lists: &Lists,
    history: Option<&History>,
    checkout: &Path,
    options: &Options,
) -> Result<Status> {
    let (today, paths) = (options.today, lists.paths());
    let (rest, ages) = std::thread::scope(|scope| {
        let ages = scope.spawn(|| Vec::from_iter(paths.iter().map(|path| Ages::of(path, today))));
        let rest = lists.load().and_then(|list| {
            let summary = history.map(|history| RunSummary::of(history, &list, checkout));
            Ok((summary.transpose()?, list))
        });
        (rest, ages.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let ((summary, list), mut notes) = (rest?, Vec::new());
    let ages: IndexMap<&PathBuf, Ages> = (paths.iter().zip(ages))
        .filter_map(|(path, ages)| Some((path, with_notes(path, ages, &mut notes)?)))
        .collect();
    let has_history = summary.is_some();
    notes.extend(
        (!has_history)
            .then(|| "There is no history of runs; `run` and `history import` make one".into()),
    );
    let RunSummary { costs, totals, runs, trend, flakiest } = summary.unwrap_or_default();

    let names: IndexMap<_, _> = paths.iter().map(|path| (path, display_path(path))).collect();
    let entry = |(number, rule): (usize, &Rule)| {
        let path = lists.of_rule(rule);
        let added = ages.get(path).and_then(|ages| ages.added(&rule.key));
        EntryStatus {
            list: names[path].clone(),
            reason: rule.into(),
            position: rule.position,
            suite: rule.entry.suite.clone(),
            skip: rule.entry.skip,
            flaky: rule.entry.flaky,
            added,
            age_days: added.map(|day| (today - day).num_days().max(0)),
            cost: costs.get(number).copied().unwrap_or_default(),
        }
    };
    let entries: Vec<_> = list.rules.iter().enumerate().map(entry).collect();
    let without = |omission| keys(list.rules.iter().filter(|rule| rule.omits(omission)));
    let mut dated: Vec<_> = list.rules.iter().filter(|rule| rule.entry.expires.is_some()).collect();
    dated.sort_by_key(|rule| rule.entry.expires);
    let (expired, valid): (Vec<_>, Vec<_>) =
        dated.into_iter().partition(|rule| rule.has_expired(today));
    let horizon = today.checked_add_days(Days::new(options.expiring_days.into()));
    Ok(Status {
        version: 1,
        as_of: today,
        by_owner: largest_first(&entries, |entry| entry.reason.owner.as_deref()),
        by_category: largest_first(&entries, |entry| Some(&entry.reason.category)),
        by_age: if ages.is_empty() { Vec::new() } else { by_age(&entries) },
        expired: keys(expired.into_iter()),
        expiring: keys(valid.into_iter().filter(|rule| rule.entry.expires <= horizon)),
        expiring_days: options.expiring_days,
        without_cause: without(Omission::Cause),
        without_owner: without(Omission::Owner),
        without_ticket: without(Omission::Ticket),
        without_message: without(Omission::Message),
        tickets: options.ticket_command.as_ref().map(|command| command.check(&list.rules)),
        history: has_history.then_some(HistoryTotals { runs, totals }),
        list_sizes: ages::total_sizes(ages.values()),
        entries,
        flakiest,
        trend,
        notes,
    })
}

/// The rest of the status does not need git, so its failure is only a note.
fn with_notes(path: &Path, ages: Result<Option<Ages>>, notes: &mut Vec<String>) -> Option<Ages> {
    let list = display_path(path);
    match &ages {
        Ok(Some(ages)) => notes.extend(ages.caveats.iter().map(|text| format!("{list}: {text}"))),
        Ok(None) => notes.push(format!("{list} is in no git checkout, so its entries have no age")),
        Err(error) => notes.push(format!("The entries of {list} have no age: {error}")),
    }
    ages.ok()?
}

fn keys<'a>(rules: impl Iterator<Item = &'a Rule>) -> Vec<String> {
    let keys: indexmap::IndexSet<_> = rules.map(|rule| &rule.key).collect();
    keys.into_iter().cloned().collect()
}

/// Counts the entries of each group. The groups of `order` come first, even if they are empty.
fn count<'a>(
    entries: &'a [EntryStatus],
    order: &[&'a str],
    group: impl Fn(&'a EntryStatus) -> Option<&'a str>,
) -> Vec<Count> {
    let mut groups: IndexMap<_, _> = order.iter().map(|name| (Some(*name), (0, 0.0))).collect();
    for entry in entries {
        let (count, seconds) = groups.entry(group(entry)).or_default();
        (*count, *seconds) = (*count + 1, *seconds + entry.cost.seconds);
    }
    let named = |(name, (entries, seconds)): (Option<&str>, _)| Count {
        name: name.map(Into::into),
        entries,
        seconds,
    };
    groups.into_iter().map(named).collect()
}

fn largest_first<'a>(
    entries: &'a [EntryStatus],
    group: impl Fn(&'a EntryStatus) -> Option<&'a str>,
) -> Vec<Count> {
    let mut counts = count(entries, &[], group);
    counts.sort_by_key(|count| std::cmp::Reverse(count.entries));
    counts
}

fn by_age(entries: &[EntryStatus]) -> Vec<Count> {
    let group = |entry: &EntryStatus| {
        let reached = |(least, _): &&(u64, _)| entry.age_days >= Some(*least as i64);
        Some(AGE_GROUPS.iter().rfind(reached).map_or(UNCOMMITTED, |(_, name)| name))
    };
    let order = [&[UNCOMMITTED][..], &AGE_GROUPS.map(|(_, name)| name)].concat();
    let mut counts = count(entries, &order, group);
    counts.retain(|count| count.entries > 0 || count.name.as_deref() != Some(UNCOMMITTED));
    counts
}
