//! A run as one HTML page that needs no other file. The verdict is written as markup, and the
//! page's script draws the rest from JSON.

mod data;
mod escape;
mod evidence;
mod logs;
mod markup;
mod pool;
mod recent;

use std::io::Write;

use sha2::{Digest, Sha256};

use super::page::words;
use crate::store::history::History;
use data::Data;
use escape::Text;
use harness_triage::error::Result;
use harness_triage::evaluate::TriageReport;
use harness_triage::model::Run;

/// Has slots like `{{name}}`.
const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = concat!(
    include_str!("style/base.css"),
    include_str!("style/verdict.css"),
    include_str!("style/tests.css"),
    include_str!("style/charts.css"),
);
/// One module, in which each file may use those before it.
const SCRIPT: &str = concat!(
    include_str!("script/format.js"),
    include_str!("script/data.js"),
    include_str!("script/state.js"),
    include_str!("script/dom.js"),
    include_str!("script/history.js"),
    include_str!("script/detail.js"),
    include_str!("script/overview.js"),
    include_str!("script/failures.js"),
    include_str!("script/search.js"),
    include_str!("script/list.js"),
    include_str!("script/timeline.js"),
    include_str!("script/headroom.js"),
    include_str!("script/plot.js"),
    include_str!("script/benchmarks.js"),
    include_str!("script/main.js"),
);

pub fn write(
    out: &mut impl Write,
    report: &TriageReport,
    runs: &[Run],
    history: Option<&History>,
) -> Result<()> {
    fill(out, report, &Data::of(report, runs, history))
        .map_err(|error| error!(Io, "{error}").caused_by(error))
}

/// In one pass, so that a user's text is never searched for slots.
fn fill(out: &mut impl Write, report: &TriageReport, data: &Data) -> std::io::Result<()> {
    let notes = super::pages::verdict::notes(report);
    let mut rest = TEMPLATE;
    while let Some((before, after)) = rest.split_once("{{") {
        let (slot, after) = after.split_once("}}").expect("each slot is closed");
        out.write_all(before.as_bytes())?;
        match slot {
            "policy" => write!(out, "{}", policy()),
            "title" => write!(out, "{}", Text(&notes.summary)),
            "style" => out.write_all(STYLE.as_bytes()),
            "verdict" => write!(out, "{}", words(report.verdict())),
            "headline" => markup::headline(out, report),
            "notes" => markup::notes(out, &notes, !report.groups.is_empty()),
            "failures" => markup::failures(out, report),
            "data" => escape::json(out, data),
            "script" => out.write_all(SCRIPT.as_bytes()),
            _ => unreachable!("the template has no slot {slot}"),
        }?;
        rest = after;
    }
    out.write_all(rest.as_bytes())
}

/// Allows our own style and script and no request, and keeps the script from parsing any markup.
fn policy() -> String {
    let [style, script] = [STYLE, SCRIPT].map(|source| base64(&Sha256::digest(source)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
}

fn base64(bytes: &[u8]) -> String {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut text = String::new();
    for chunk in bytes.chunks(3) {
        let bits = (0..3).fold(0, |bits, at| bits << 8 | usize::from(*chunk.get(at).unwrap_or(&0)));
        text.extend((0..4).map(|at| match at <= chunk.len() {
            true => char::from(DIGITS[bits >> (18 - 6 * at) & 63]),
            false => '=',
        }));
    }
    text
}
