//! The page of `status`. The template renders the lists, and the script draws the plots and the
//! table of entries from JSON.

mod data;

use std::io::Write;

use askama::Template;

use super::{ITEMS_OPEN, MAX_ITEMS, MAX_LINE_CHARACTERS, escape, policy};
use crate::commands::status::Status;
use crate::output::Render;
use crate::output::page::{Block, Page, more};
use data::Data;
use harness_triage::error::Result;
use harness_triage::text::shortened;

const STYLE: &str = concat!(
    include_str!("../style/base.css"),
    include_str!("../style/verdict.css"),
    include_str!("../style/tests.css"),
    include_str!("../style/charts.css"),
    include_str!("style.css"),
);
/// One JavaScript module. Each file may use the files before it.
const SCRIPT: &str = concat!(
    include_str!("../script/format.js"),
    include_str!("../script/dom.js"),
    include_str!("../script/plot.js"),
    include_str!("entries.js"),
    include_str!("bars.js"),
    include_str!("trend.js"),
    include_str!("main.js"),
);

#[derive(Template)]
#[template(path = "status/page.html")]
struct StatusPage {
    title: String,
    headline: String,
    /// What the plots show, for a browser without JavaScript.
    tables: Vec<Block>,
    lists: Vec<Block>,
    /// From [`escape::json`]. It is the only user data that the template does not escape.
    json: String,
}

pub fn write(out: &mut impl Write, status: &Status) -> Result<()> {
    let Page { blocks, summary, .. } = status.page();
    let (tables, mut lists): (Vec<_>, Vec<_>) =
        blocks.into_iter().partition(|block| matches!(block, Block::Table { .. }));
    // The terminal has the most urgent list last.
    lists.reverse();
    let (title, json) = (format!("Known failures: {summary}"), escape::json(&Data::of(status)));
    let html = StatusPage { title, headline: summary, tables, lists, json };
    html.write_into(out).map_err(|error| error!(Io, "{error}").caused_by(error))
}
