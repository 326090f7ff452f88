//! The JSON in the status page.

use chrono::NaiveDate;
use indexmap::IndexSet;
use serde::Serialize;

use crate::commands::status::{Count, EntryStatus, FlakyTest, ListSize, RunTotals, Status};
use harness_triage::evaluate::Reason;

#[derive(Serialize)]
pub struct Data<'a> {
    as_of: NaiveDate,
    expiring_days: u16,
    has_history: bool,
    by_owner: &'a [Count],
    by_category: &'a [Count],
    by_age: &'a [Count],
    trend: &'a [RunTotals],
    list_sizes: &'a [ListSize],
    flakiest: &'a [FlakyTest],
    closed_tickets: Vec<&'a str>,
    /// The texts that many entries share.
    texts: IndexSet<&'a str>,
    entries: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    key: &'a str,
    /// In `texts`: the suite, the category, the cause, the owner and the ticket.
    texts: [Option<usize>; 5],
    skip: bool,
    flaky: bool,
    added: Option<NaiveDate>,
    expires: Option<NaiveDate>,
    seconds: f64,
}

impl<'a> Data<'a> {
    pub fn of(status: &'a Status) -> Self {
        let mut texts = IndexSet::new();
        let entry = |entry: &'a EntryStatus| {
            let Reason { key, category, cause, owner, issue, expires } = &entry.reason;
            let shared =
                [entry.suite.as_ref(), Some(category), Some(cause), owner.as_ref(), issue.as_ref()];
            Entry {
                key,
                texts: shared.map(|text| Some(texts.insert_full(text?.as_str()).0)),
                skip: entry.skip,
                flaky: entry.flaky,
                added: entry.added,
                expires: *expires,
                seconds: entry.cost.seconds,
            }
        };
        let entries = status.entries.iter().map(entry).collect();
        let closed = status.tickets.iter().flatten().filter(|ticket| ticket.is_closed);
        Self {
            as_of: status.as_of,
            expiring_days: status.expiring_days,
            has_history: status.history.is_some(),
            by_owner: &status.by_owner,
            by_category: &status.by_category,
            by_age: &status.by_age,
            trend: &status.trend,
            list_sizes: &status.list_sizes,
            flakiest: &status.flakiest,
            closed_tickets: closed.map(|ticket| &*ticket.issue).collect(),
            texts,
            entries,
        }
    }
}
