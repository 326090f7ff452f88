//! A run as one HTML page that needs no other file.

use std::io::Write;

use crate::error::Result;
use crate::history::History;
use crate::model::Run;
use crate::triage::Judgement;

pub fn write(
    out: &mut impl Write,
    judgement: &Judgement,
    _runs: &[Run],
    _history: Option<&History>,
) -> Result<()> {
    writeln!(out, "{}", crate::render::notes(judgement).summary)
        .map_err(|error| crate::error::Error(error.to_string()))
}
