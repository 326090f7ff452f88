//! The page of `run` and `replay`.

use std::io::Write;

use indexmap::{IndexMap, IndexSet};
use rayon::prelude::*;

use crate::output::Render;
use crate::output::page::{
    Item, ListKind, Page, duration, more, short_line, tally, test_name, verdict_word, words,
};
use harness_triage::evaluate::{
    BaseSummary, BaselineComparison, Findings, Group, ImportError, Origin, Reason, Status,
    TriageReport, TriagedTest,
};
use harness_triage::repeats::PARALLEL_BATCH;
use harness_triage::text::counted;

const TYPICAL_TEST_BYTES: usize = 320;
/// JSON has them all.
const GROUPS_SHOWN: usize = 200;
const MEMBERS_SHOWN: usize = 50;
const OBJECTIONS_SHOWN: usize = 20;

pub fn name(test: &TriagedTest) -> String {
    test_name(test.suite.name.as_deref(), test.suite.variant(), test.id)
}

impl Render for TriageReport<'_> {
    const MARKDOWN_BYTES: usize = crate::output::markdown::COMMENT_BYTES;

    /// The tests are most of the JSON, so they are serialised in parallel.
    fn write_json(&self, out: &mut impl Write) -> std::io::Result<()> {
        let others = serde_json::to_vec(self)?;
        out.write_all(&others[..others.len() - 1])?;
        out.write_all(br#","tests":["#)?;
        let serialise = |tests: &[TriagedTest]| {
            let mut array = Vec::with_capacity(tests.len() * TYPICAL_TEST_BYTES);
            serde_json::to_writer(&mut array, tests).map(|()| array)
        };
        let (mut ready, mut separator) = (Vec::<Vec<u8>>::new(), &b""[..]);
        // Each round writes the previous batch while it serialises the next.
        for batch in self.tests.chunks(4 * PARALLEL_BATCH).chain([&[][..]]) {
            let mut next = Ok(Vec::new());
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| {
                    next = batch.par_chunks(PARALLEL_BATCH / 4).map(serialise).collect()
                });
                ready.iter().try_for_each(|array| {
                    out.write_all(std::mem::replace(&mut separator, b","))?;
                    out.write_all(&array[1..array.len() - 1])
                })
            })?;
            ready = next?;
        }
        out.write_all(b"]}")
    }

    fn page(&self) -> Page {
        page(self, true)
    }
}

/// The page without the lists of tests, which the HTML report draws itself.
pub fn notes(report: &TriageReport) -> Page {
    page(report, false)
}

/// The counts in words.
pub fn headline(report: &TriageReport) -> String {
    let counts = &report.counts;
    let fresh = report.with(Status::Flaky).filter(|test| test.needed_fresh_worker()).count();
    let parts = [
        (counts.passed, "passed"),
        (counts.unexpected, &*format!("unexpected failures{}", by_origin(report))),
        (counts.known, "known failures"),
        (counts.flaky - fresh, "flaky"),
        (fresh, "passed only in a fresh worker"),
        (counts.not_run, "not run"),
        (counts.skipped, "skipped"),
    ];
    let is_skipped = report.gate.as_ref().is_some_and(|gate| gate.skip.is_some());
    format!("{}{}", if is_skipped { "skipped on request, " } else { "" }, tally(parts, "no tests"))
}

/// Like ` (1 new, 2 base, 2 allowed)`. Empty without a base.
fn by_origin(report: &Findings) -> String {
    let count = |is_counted: &dyn Fn(&TriagedTest) -> bool| {
        let groups = report.groups.iter().filter(|group| is_counted(&report.tests[group.tests[0]]));
        groups.map(|group| group.tests.len()).sum::<usize>()
    };
    let origins =
        Origin::ALL.map(|origin| (count(&|test| test.origin == Some(origin)), words(origin)));
    let allowed = count(&|test| report.allows(test));
    match tally(origins, "") {
        origins if origins.is_empty() => origins,
        origins if allowed > 0 => format!(" ({origins}; {allowed} allowed)"),
        origins => format!(" ({origins})"),
    }
}

/// What the word for an origin means.
pub fn explain(origin: Origin) -> &'static str {
    match origin {
        Origin::New => "new: the base does not fail in this way",
        Origin::Unknown => "unknown: the test did not run on the base",
        Origin::Flaky => "flaky: the base fails in this way at times",
        Origin::Base => "base: the base fails in this way too",
    }
}

fn page(report: &TriageReport, has_tests: bool) -> Page {
    let summary = format!("{} -> {}", headline(report), verdict_word(report.verdict()));
    let mut page = Page::new(summary);
    let listed = |test: &TriagedTest| {
        Some(format!("{} ({}){}", name(test), test.rule?.entry.category, test.rule?.contacts()))
    };
    if has_tests {
        super::perf::add_points(&mut page, report);
        let title =
            format!("Known failures, by category (they took {})", duration(report.known_seconds));
        page.add(ListKind::Background, &title, known(report));
    }
    page.left_out(report.left_out.iter().copied());
    let skipped = report.skipped_by_list.iter();
    add_skipped(
        &mut page,
        skipped.map(|test| (test_name(test.suite, test.variant, test.id), &test.reason)),
    );
    page.list("Files that cannot be imported", report.import_errors.iter().map(import_error));
    let skipped_itself = report.with(Status::Skipped).filter(|test| !test.is_skipped_by_list());
    page.list("Listed, but skipped", skipped_itself.filter_map(listed));
    page.list("Now passing", report.with(Status::NowPassing).filter_map(listed));
    page.list("Stale keys, which match no test", report.stale.iter().copied());
    page.list("Keys that match several classes", report.ambiguous.iter().copied());
    page.list("Orphan categories, which no entry uses", report.orphan_categories.iter().copied());
    page.list("Problems in the list; run `harness lint`", report.list_faults.iter().copied());
    page.list("Warnings", &report.warnings);
    if has_tests {
        add_unstable(&mut page, report);
    }
    super::stability::add(&mut page, report);
    add_base(&mut page, report);
    page.gaps(&report.gaps);
    if has_tests {
        add_failures(&mut page, report);
    }
    super::perf::add_first_slow(&mut page, &report.first_slow);
    let renames = report.renames.iter().map(|rename| {
        Item::new(format!("{} -> {}", rename.from, rename.to), [rename.reason.to_owned()])
    });
    page.list("Proposed renames", renames);
    let denied = report.denied.iter().map(|kind| words(kind).into()).collect();
    page.list_of(ListKind::Errors, "Forbidden by --deny", denied);
    if let Some(against) = &report.against {
        page.list("Tests whose status changes", changes(against));
        add_comparison(&mut page, against);
    }
    if let Some(gate) = &report.gate {
        super::gate::add(&mut page, gate);
    }
    page
}

/// Like `hang: it wedges the GPU (owner team-net, issue NET-7, until 2027-03-01)`.
pub fn describe(Reason { category, cause, owner, issue, expires, .. }: &Reason) -> String {
    let owner = owner.as_ref().map_or("no owner".into(), |owner| format!("owner {owner}"));
    let issue = issue.iter().map(|issue| format!(", issue {issue}"));
    let until = expires.iter().map(|day| format!(", until {day}"));
    let (cause, rest) = (short_line(cause), String::from_iter(issue.chain(until)));
    format!("{category}: {cause} ({owner}{rest})")
}

/// Adds the tests that the list keeps from starting, grouped by their reason.
pub fn add_skipped<'a>(
    page: &mut Page,
    tests: impl ExactSizeIterator<Item = (String, &'a Reason)>,
) {
    let title = format!("Not started, because the list skips them ({})", tests.len());
    let mut groups: IndexMap<_, Vec<_>> = IndexMap::new();
    tests.for_each(|(name, reason)| groups.entry(describe(reason)).or_default().push(name));
    let item = |(subject, names): (String, Vec<_>)| Item {
        members: members(names.into_iter()),
        ..subject.into()
    };
    page.add(ListKind::Note, &title, groups.into_iter().map(item).collect());
}

fn import_error(file: &ImportError) -> Item {
    let hidden = match file.hidden_tests {
        Some(count) => format!("hides {}", counted(count, "test")),
        None => "hides tests that the history does not know".into(),
    };
    let name = test_name(file.suite, file.variant, file.id);
    Item::new(
        format!("{name} {hidden}"),
        [file.entry.as_ref().map_or("it is not listed".into(), describe)],
    )
}

fn add_unstable(page: &mut Page, report: &TriageReport) {
    let near_limit = report.near_limit.iter().map(|test| {
        let name = test_name(test.suite, test.variant, test.id);
        format!("{name}: {} of {}", duration(test.seconds), duration(test.limit))
    });
    page.list("Passes that used over 60% of their timeout", near_limit);
    page.list(
        "Flaky",
        report.with(Status::Flaky).filter(|test| !test.needed_fresh_worker()).map(name),
    );
    page.add(ListKind::Note, &format!("Not run ({})", report.counts.not_run), not_run(report));
}

fn add_base(page: &mut Page, Findings { base, groups, .. }: &Findings) {
    let Some(BaseSummary { name, runs, edited_runs, lacks }) =
        base.as_ref().filter(|_| !groups.is_empty())
    else {
        return;
    };
    let origins: IndexSet<_> = groups.iter().filter_map(|group| group.origin).collect();
    let lacks = lacks.iter().map(|suite| format!("it has no run of {suite} on this platform"));
    let details = origins.into_iter().map(|origin| explain(origin).to_owned()).chain(lacks);
    let edited = (*edited_runs > 0).then(|| {
        format!(
            "left out: {} with uncommitted edits or untracked source files",
            counted(*edited_runs, "run")
        )
    });
    let details = details.chain(edited);
    let item = Item::new(format!("{name}, with {}", counted(*runs, "run")), details);
    page.add(ListKind::Background, "Compared with the base", vec![item]);
}

fn add_failures(page: &mut Page, report @ Findings { groups, tests, .. }: &Findings) {
    let (allowed, others): (Vec<_>, Vec<_>) =
        groups.iter().partition(|group| report.allows(&tests[group.tests[0]]));
    for (kind, title, groups) in [
        (ListKind::Note, "Failures that --allow lets pass", allowed),
        (ListKind::UnexpectedFailures, "Unexpected failures", others),
    ] {
        let shown = groups.iter().take(GROUPS_SHOWN).map(|group| unexpected(group, tests));
        let items = shown.chain(more(groups.len(), GROUPS_SHOWN).map(Item::from)).collect();
        let count: usize = groups.iter().map(|group| group.tests.len()).sum();
        page.add(kind, &format!("{title} ({count}, in {})", counted(groups.len(), "group")), items);
    }
}

pub fn members(names: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let rest = more(names.len(), MEMBERS_SHOWN);
    names.take(MEMBERS_SHOWN).chain(rest).collect()
}

fn known(report: &TriageReport) -> Vec<Item> {
    let mut categories: IndexMap<_, (usize, f64)> = IndexMap::new();
    for test in report.with(Status::Known) {
        let (count, seconds) =
            categories.entry(test.rule.map_or("", |rule| &rule.entry.category)).or_default();
        (*count, *seconds) = (*count + 1, *seconds + test.result.seconds);
    }
    let item =
        |(name, (count, seconds))| format!("{name}: {count}, in {}", duration(seconds)).into();
    categories.into_iter().map(item).collect()
}

fn not_run(report: &TriageReport) -> Vec<Item> {
    let mut causes: IndexMap<_, Vec<_>> = IndexMap::new();
    for test in report.with(Status::NotRun) {
        let cause = test.cause().map(|id| (test.suite.name.as_deref(), test.suite.variant(), id));
        causes.entry(cause).or_default().push(test);
    }
    let item = |(cause, tests): (Option<_>, Vec<&TriagedTest>)| Item {
        subject: cause.map_or("not attributed to a failed test".into(), |(suite, variant, id)| {
            format!("because {} failed", test_name(suite, variant, id))
        }),
        members: members(tests.into_iter().map(name)),
        ..Item::default()
    };
    causes.into_iter().map(item).collect()
}

/// Like `[new] `. Empty without a base.
pub fn origin_tag(origin: Option<Origin>) -> String {
    origin.map(|origin| format!("[{}] ", words(origin))).unwrap_or_default()
}

fn unexpected(group: &Group, tests: &[TriagedTest]) -> Item {
    let tests = || group.tests.iter().map(|index| &tests[*index]);
    let first = tests().next().expect("a group has a test");
    let mut lines = first.excerpt();
    if matches!(lines[..], [only] if only.trim() == group.signature.text) {
        lines.clear();
    }
    // The signature masks rank numbers, which are the first thing to know about a hang.
    let has_cause = first.ranks().is_some_and(|ranks| ranks.cause.is_some());
    if group.signature.kind.is_cut_off() && (has_cause || group.signature.text.contains("rank")) {
        lines.splice(..0, first.failure.and_then(|failure| failure.message.lines().next()));
    }
    let objections: IndexSet<_> =
        tests().take(MEMBERS_SHOWN).flat_map(TriagedTest::objections).collect();
    let mut details: Vec<_> = lines.into_iter().map(short_line).collect();
    details.extend(super::stability::cause_in_ranks(first));
    details.extend(objections.into_iter().take(OBJECTIONS_SHOWN).cloned());
    details.extend(first.log().map(|log| format!("the log is {log}, in the run directory")));
    Item {
        subject: match group.tests.len() {
            1 => format!("{}{}", origin_tag(group.origin), group.signature),
            count => format!("{}{count} tests, {}", origin_tag(group.origin), group.signature),
        },
        members: members(tests().map(name)),
        details,
        command: group.rerun.command(),
    }
}

fn changes(against: &BaselineComparison) -> impl Iterator<Item = String> {
    against.changes.iter().map(|change| {
        let name = test_name(change.suite.as_deref(), change.variant.as_deref(), &change.id);
        format!("{name}: {} -> {}", words(change.from), words(change.to))
    })
}

pub fn add_comparison(page: &mut Page, against: &BaselineComparison) {
    let rows = [&against.before, &against.after].map(|side| {
        let counts = [side.counts.unexpected, side.counts.known, side.counts.now_passing];
        let counts = counts.map(|count| count.to_string());
        [&[side.list.clone()][..], &counts, &[verdict_word(side.verdict)]].concat()
    });
    page.table(&["List", "Unexpected", "Known", "Now passing", "Verdict"], rows);
}
