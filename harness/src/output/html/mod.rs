//! A run as a self-contained HTML page. The templates render the verdict and the notes, and the
//! page's script draws the rest from JSON.

mod commands;
mod data;
mod entries;
mod escape;
mod evidence;
mod failure;
mod logs;
mod pool;
mod recent;
pub mod status;

use std::io::Write;

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::page::{Block, Item, ListKind, Page, more, short_line, words};
use super::pages::verdict;
use crate::store::history::History;
use data::Data;
use harness_triage::error::Result;
use harness_triage::evaluate::{Findings, Group, TriageReport};
use harness_triage::model::Run;
use harness_triage::text::{counted, shortened};

/// Further notes and items are collapsed, so that the failures stay near the top.
const NOTES_OPEN: usize = 2;
const ITEMS_OPEN: usize = 4;
const MAX_ITEMS: usize = 500;
const MAX_LINE_CHARACTERS: usize = 2000;
/// The limits of the failure list that is shown without JavaScript.
const STATIC_GROUPS: usize = 20;
const STATIC_MEMBERS: usize = 5;
const STATIC_LINES: usize = 10;

const STYLE: &str = concat!(
    include_str!("style/base.css"),
    include_str!("style/verdict.css"),
    include_str!("style/tests.css"),
    include_str!("style/charts.css"),
);
/// One JavaScript module. Each file may use the files before it.
const SCRIPT: &str = concat!(
    include_str!("script/format.js"),
    include_str!("script/data.js"),
    include_str!("script/names.js"),
    include_str!("script/state.js"),
    include_str!("script/dom.js"),
    include_str!("script/widgets.js"),
    include_str!("script/history.js"),
    include_str!("script/entries.js"),
    include_str!("script/rerun.js"),
    include_str!("script/detail.js"),
    include_str!("script/overview.js"),
    include_str!("script/failures.js"),
    include_str!("script/known.js"),
    include_str!("script/search.js"),
    include_str!("script/list.js"),
    include_str!("script/timeline.js"),
    include_str!("script/headroom.js"),
    include_str!("script/plot.js"),
    include_str!("script/benchmarks.js"),
    include_str!("script/main.js"),
);

#[derive(Template)]
#[template(path = "page.html")]
struct HtmlPage<'a> {
    title: &'a str,
    verdict: String,
    headline: String,
    open_notes: &'a [&'a Block],
    folded_notes: &'a [&'a Block],
    failures: Vec<Block>,
    /// From [`escape::json`]. It is the only user data that the template does not escape.
    json: String,
}

pub fn write(
    out: &mut impl Write,
    report: &TriageReport,
    runs: &[Run],
    history: Option<&History>,
) -> Result<()> {
    let page = verdict::notes(report);
    let notes = page.urgent_first();
    // Collapsing a single note would save little.
    let folds = !report.groups.is_empty() && notes.len() > NOTES_OPEN + 1;
    let (open_notes, folded_notes) = notes.split_at(if folds { NOTES_OPEN } else { notes.len() });
    let html = HtmlPage {
        title: &page.summary,
        verdict: words(report.verdict()),
        headline: verdict::headline(report),
        open_notes,
        folded_notes,
        failures: static_failures(report).blocks,
        json: escape::json(&Data::of(report, runs, history)),
    };
    html.write_into(out).map_err(|error| error!(Io, "{error}").caused_by(error))
}

fn titles(blocks: &[&Block]) -> String {
    let titles = blocks.iter().map(|block| match block {
        Block::List { title, .. } => title,
        Block::Table { .. } => "A table",
        Block::Diff(_) => "A diff",
    });
    titles.collect::<Vec<&str>>().join(" \u{b7} ")
}

/// The failures for a browser without JavaScript. The script replaces them with its own section.
fn static_failures(report @ Findings { groups, tests, .. }: &Findings) -> Page {
    let item = |group: &Group| {
        let (count, first) = (group.tests.len(), &tests[group.tests[0]]);
        let errors = first.failure.map(|failure| failure::errors(first, failure));
        let details = errors.iter().flat_map(|errors| errors.lines().take(STATIC_LINES));
        let names = group.tests.iter().map(|index| verdict::name(&tests[*index]));
        let members = names.take(STATIC_MEMBERS).chain(more(count, STATIC_MEMBERS)).collect();
        let origin =
            verdict::origin_tag(group.origin) + if report.allows(first) { "allowed: " } else { "" };
        let subject =
            format!("{origin}{}, {}", counted(count, "test"), words(group.signature.kind));
        Item { members, ..Item::new(subject, details.map(short_line)) }
    };
    let rest = more(groups.len(), STATIC_GROUPS).map(Item::from);
    let items = groups.iter().take(STATIC_GROUPS).map(item).chain(rest).collect();
    let mut page = Page::default();
    page.add(ListKind::UnexpectedFailures, "Unexpected failures", items);
    page
}

/// The Content-Security-Policy. It allows only `style` and `script`, no request and no HTML
/// parsing.
fn policy(style: &str, script: &str) -> String {
    let [style, script] =
        [style, script].map(|source| BASE64_STANDARD.encode(Sha256::digest(source)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
}
