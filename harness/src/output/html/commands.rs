//! Each test's rerun command. Commands differ mostly in the test's name, which the page already
//! has, so tests share templates. `script/rerun.js` fills them in.

use indexmap::IndexSet;
use rayon::prelude::*;
use serde::Serialize;

use super::escape::{self, is_hidden};
use harness_triage::evaluate::{Rerun, TriagedTest};
use harness_triage::model::{Producer, TestId};
use harness_triage::repeats::PARALLEL_BATCH;
use harness_triage::text::counted;

/// Once the templates take this much, only tests that failed get new ones.
const SHARED_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 2 << 20;

#[derive(Default, Serialize)]
pub struct Commands {
    templates: IndexSet<Template, foldhash::fast::RandomState>,
    /// For each test, an index in `templates`.
    of_test: Vec<Option<usize>>,
    #[serde(skip)]
    bytes: usize,
    #[serde(skip)]
    dropped: usize,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
struct Template {
    runs: Extent,
    pieces: Vec<Piece>,
}

/// What a command runs.
#[derive(PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum Extent {
    Test,
    File,
    Suite,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
enum Piece {
    Text(String),
    /// 0 is the test's class, 1 is its name, and the name's words follow.
    Slot(usize),
}

impl Commands {
    pub fn of(tests: &[TriagedTest]) -> Self {
        let mut commands = Self::default();
        // In batches, so that equal templates are never all in memory together.
        for batch in tests.chunks(4 * PARALLEL_BATCH) {
            let templates: Vec<_> = batch.par_iter().map(Template::of).collect();
            for (test, template) in batch.iter().zip(templates) {
                let limit = if test.failure.is_some() { MAX_BYTES } else { SHARED_BYTES };
                let index = template.and_then(|template| commands.add(template, limit));
                commands.of_test.push(index);
            }
        }
        if commands.templates.is_empty() {
            commands.of_test.clear();
        }
        commands
    }

    fn add(&mut self, template: Template, limit: usize) -> Option<usize> {
        if let Some(index) = self.templates.get_index_of(&template) {
            return Some(index);
        } else if self.bytes >= limit {
            self.dropped += 1;
            return None;
        }
        self.bytes += escape::json(&template).len();
        Some(self.templates.insert_full(template).0)
    }

    pub fn omission(&self) -> Option<String> {
        let commands = counted(self.dropped, "rerun command");
        (self.dropped > 0).then(|| format!("{commands}, beyond the page's space for them."))
    }
}

impl Template {
    fn of(test: &TriagedTest) -> Option<Self> {
        let (command, TestId { classname, name }) = (Rerun::of(test).command()?, test.id);
        // With a hidden character escaped, the command would select another test.
        if [&*command, classname, name].iter().any(|text| text.contains(is_hidden)) {
            return None;
        }
        let runs = match test.suite.producer {
            Producer::Harness { .. } if !command.contains(" --test ") => Extent::Suite,
            _ if test.failure.is_some_and(|failure| !failure.excusable) => Extent::File,
            _ => Extent::Test,
        };
        let mut slots = vec![(0, &**classname)];
        match command.contains(&**name) {
            true => slots.push((1, name)),
            // Quoting and escaping change only what is between the words.
            false => slots.extend((2..).zip(words(name))),
        }
        Some(Self { runs, pieces: pieces(&command, &slots) })
    }
}

/// What `\w+` matches in JavaScript.
fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Cuts the slots' texts out of `command`. It starts at the end, where a command names its test.
fn pieces(mut command: &str, slots: &[(usize, &str)]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for (slot, text) in slots.iter().rev().filter(|(_, text)| !text.is_empty()) {
        if let Some((before, after)) = command.rsplit_once(text) {
            pieces.extend([Piece::Text(after.into()), Piece::Slot(*slot)]);
            command = before;
        }
    }
    pieces.push(Piece::Text(command.into()));
    pieces.reverse();
    pieces
}
