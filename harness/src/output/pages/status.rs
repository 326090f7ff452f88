//! The page of `status`.

use chrono::{Datelike, NaiveDate, Weekday};
use indexmap::IndexMap;

use crate::commands::status::{Count, EntryStatus, RunTotals, Status, Ticket, Totals};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, duration, more, test_name};
use harness_triage::text::counted;

/// JSON has them all.
const ROWS_SHOWN: usize = 15;
const ITEMS_SHOWN: usize = 30;
const TOP_ENTRIES: usize = 10;

impl Render for Status {
    const MARKDOWN_BYTES: usize = crate::output::markdown::COMMENT_BYTES;

    fn page(&self) -> Page {
        let mut page = Page::in_order(headline(self));
        let has_time = self.history.is_some();
        for (title, counts) in
            [("Owner", &self.by_owner), ("Category", &self.by_category), ("Age", &self.by_age)]
        {
            add_counts(&mut page, title, counts, has_time);
        }
        add_flakiest(&mut page, self);
        add_trend(&mut page, self);
        add_lists(&mut page, self);
        page
    }
}

/// Like `120 entries, 3 expired; known failures took 2 h 5 min in 40 runs, 12% of the tests' time`.
pub fn headline(status: &Status) -> String {
    let closed = status.tickets.iter().flatten().filter(|ticket| ticket.is_closed).count();
    let mut text = match status.entries.len() {
        1 => "1 entry".to_owned(),
        count => format!("{count} entries"),
    };
    let skips = status.entries.iter().filter(|entry| entry.skip).count();
    text.extend((skips > 0).then(|| format!(", {skips} with skip")));
    let expired = expiring(status).filter(|(day, _)| *day < status.as_of).count();
    text.extend((expired > 0).then(|| format!(", {expired} expired")));
    text.extend((closed > 0).then(|| format!(", {}", counted(closed, "closed ticket"))));
    if let Some(history) = &status.history {
        let Totals { seconds, known_seconds, .. } = history.totals;
        let (time, runs) = (duration(known_seconds), counted(history.runs, "run"));
        text += &format!("; known failures took {time} in {runs}");
        text.extend(
            (seconds > 0.0)
                .then(|| format!(", {:.0}% of the tests' time", known_seconds / seconds * 100.0)),
        );
    }
    text
}

fn add_counts(page: &mut Page, title: &'static str, counts: &[Count], has_time: bool) {
    let row = |name: String, counts: &[Count]| {
        let entries: usize = counts.iter().map(|count| count.entries).sum();
        let time = duration(counts.iter().map(|count| count.seconds).sum());
        [name, entries.to_string()].into_iter().chain(has_time.then_some(time)).collect()
    };
    let (shown, rest) = counts.split_at(counts.len().min(ROWS_SHOWN));
    let shown =
        shown.chunks(1).map(|own| row(own[0].name.clone().unwrap_or("no owner".into()), own));
    let rest = (!rest.is_empty()).then(|| row(counted(rest.len(), "other"), rest));
    if !counts.is_empty() {
        page.table(
            &[title, "Entries", "Time of their failures"][..2 + usize::from(has_time)],
            shown.chain(rest),
        );
    }
}

fn add_flakiest(page: &mut Page, status: &Status) {
    let rows = status.flakiest.iter().take(ROWS_SHOWN).map(|test| {
        vec![
            test_name(test.suite.as_deref(), None, &test.id),
            test.platform.clone(),
            format!("{} of {}", test.failures, test.runs),
            format!("{:.0}%", test.rate * 100.0),
            if test.is_listed { "yes" } else { "no" }.into(),
        ]
    });
    if !status.flakiest.is_empty() {
        page.table(&["Flakiest tests", "Platform", "Failed in", "Rate", "Listed"], rows);
    }
}

/// A row for each day, week, month or year: the shortest period that needs few rows.
fn add_trend(page: &mut Page, status: &Status) {
    type FirstDay = fn(NaiveDate) -> Option<NaiveDate>;
    let periods: [(&str, FirstDay); 4] = [
        ("Day", Some),
        ("Week of", |day| day.week(Weekday::Mon).checked_first_day()),
        ("Month from", |day| day.with_day(1)),
        ("Quarter from", |day| day.with_day(1)?.with_month0(day.month0() / 3 * 3)),
    ];
    let split = periods.map(|(title, start)| {
        let start = move |run: &RunTotals| start(run.time.date_naive()).unwrap_or_default();
        let runs = status.trend.chunk_by(|a, b| start(a) == start(b));
        (title, Vec::from_iter(runs.map(|runs| (start(&runs[0]), runs))))
    });
    let (title, periods) =
        split.iter().find(|(_, rows)| rows.len() <= ROWS_SHOWN).unwrap_or(&split[3]);
    let row = |(start, runs): &(NaiveDate, &[RunTotals])| {
        let sum: Totals = runs.iter().map(|run| run.totals).sum();
        let mean =
            |count: usize| format!("{}", (count as f64 / runs.len() as f64 * 10.0).round() / 10.0);
        let end = runs[runs.len() - 1].time.date_naive();
        let keys = status.list_sizes.iter().rfind(|size| size.day <= end);
        vec![
            start.to_string(),
            runs.len().to_string(),
            mean(sum.tests),
            mean(sum.known_failures),
            mean(sum.other_failures),
            mean(sum.flaky),
            duration(sum.known_seconds / runs.len() as f64),
            keys.map(|size| size.keys.to_string()).unwrap_or_default(),
        ]
    };
    if !periods.is_empty() {
        let header = [
            title,
            "Runs",
            "Tests per run",
            "Failed, listed today",
            "Failed, not listed today",
            "Retried",
            "Time of listed",
            "Keys then",
        ];
        page.table(&header, periods[periods.len().saturating_sub(ROWS_SHOWN)..].iter().map(row));
    }
}

/// The entries that have an expiry, with it.
fn expiring(status: &Status) -> impl Iterator<Item = (NaiveDate, &EntryStatus)> {
    status.entries.iter().filter_map(|entry| Some((entry.reason.expires?, entry)))
}

/// Like `test_a (hang, owner ada)`.
fn name(EntryStatus { reason, .. }: &EntryStatus) -> String {
    let owner = reason.owner.as_ref().map(|owner| format!(", owner {owner}"));
    format!("{} ({}{})", reason.key, reason.category, owner.unwrap_or_default())
}

fn add_first(page: &mut Page, title: &str, items: impl ExactSizeIterator<Item = impl Into<Item>>) {
    let (title, rest) = (format!("{title} ({})", items.len()), more(items.len(), ITEMS_SHOWN));
    let shown = items.take(ITEMS_SHOWN).map(Into::into).chain(rest.map(Item::from));
    page.add(ListKind::Note, &title, shown.collect());
}

/// Adds the entries that need a look, and the notes.
pub fn add_lists(page: &mut Page, status: &Status) {
    let mut entries: Vec<_> =
        status.entries.iter().filter(|entry| entry.cost.seconds > 0.0).collect();
    entries.sort_by(|a, b| b.cost.seconds.total_cmp(&a.cost.seconds));
    let costliest = entries.iter().take(TOP_ENTRIES).map(|entry| {
        let (time, failures) =
            (duration(entry.cost.seconds), counted(entry.cost.failures, "failure"));
        format!("{}: {time} in {failures}", name(entry)).into()
    });
    page.add(ListKind::Note, "The known failures that took longest", costliest.collect());
    let mut dated: Vec<_> =
        status.entries.iter().filter_map(|entry| Some((entry.added?, entry))).collect();
    dated.sort_by_key(|(day, _)| *day);
    let oldest = dated
        .iter()
        .take(TOP_ENTRIES)
        .map(|(day, entry)| format!("{}: since {day}", name(entry)).into());
    page.add(ListKind::Note, "The oldest entries", oldest.collect());

    for (title, keys) in [
        ("Keys without a stated cause", &status.without_cause),
        ("Keys without an owner", &status.without_owner),
        ("Keys without a ticket", &status.without_ticket),
        ("Keys without a message, which `update --tighten` adds", &status.without_message),
    ] {
        let (title, rest) = (format!("{title} ({})", keys.len()), more(keys.len(), TOP_ENTRIES));
        page.add(
            ListKind::Note,
            &title,
            keys.iter().take(TOP_ENTRIES).cloned().chain(rest).map(Item::from).collect(),
        );
    }

    let mut by_urgency: IndexMap<bool, Vec<_>> =
        IndexMap::from([(false, Vec::new()), (true, Vec::new())]);
    let mut dated: Vec<_> = expiring(status)
        .filter(|(day, _)| (*day - status.as_of).num_days() <= status.expiring_days.into())
        .collect();
    dated.sort_by_key(|(day, _)| *day);
    for (day, entry) in dated {
        by_urgency[&(day < status.as_of)].push(format!("{}: its last day is {day}", name(entry)));
    }
    let soon = format!("Expiring within {}", counted(status.expiring_days.into(), "day"));
    add_first(page, &soon, by_urgency[&false].iter());
    add_first(page, "Expired", by_urgency[&true].iter());

    let tickets = || status.tickets.iter().flatten();
    let closed = |Ticket { issue, state, keys, .. }: &Ticket| Item {
        members: keys
            .iter()
            .take(ITEMS_SHOWN)
            .cloned()
            .chain(more(keys.len(), ITEMS_SHOWN))
            .collect(),
        ..format!("{issue}: {}", state.as_deref().unwrap_or_default()).into()
    };
    page.list(
        "Closed tickets that entries still name",
        tickets().filter(|ticket| ticket.is_closed).map(closed),
    );
    let failed = tickets().filter_map(|ticket| {
        Some(Item::new(&ticket.issue, ticket.error.as_ref()?.lines().map(str::to_owned)))
    });
    add_first(page, "Tickets whose state is unknown", Vec::from_iter(failed).into_iter());
    page.list("Notes", &status.notes);
}
