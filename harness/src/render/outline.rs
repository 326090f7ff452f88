//! What is worth telling a person, in any format. The most urgent comes last, next to the verdict.

use indexmap::IndexMap;

use crate::text::{last_lines, shortened};
use crate::triage::{JudgedTest, Judgement, Status};

const DETAIL_LINES: usize = 12;
const LINE_CHARACTERS: usize = 240;

pub struct Section {
    pub title: &'static str,
    pub items: Vec<Item>,
}

pub struct Item {
    pub subject: String,
    pub details: Vec<String>,
}

fn plain(subject: impl Into<String>) -> Item {
    Item { subject: subject.into(), details: Vec::new() }
}

fn name(test: &JudgedTest) -> String {
    test.suite.map_or_else(|| test.id.to_string(), |suite| format!("{suite}: {}", test.id))
}

pub fn of(judgement: &Judgement) -> Vec<Section> {
    let with = |status| judgement.tests.iter().filter(move |test| test.status == status);
    let listed = |test: &JudgedTest| Some(plain(format!("{} ({})", name(test), test.category?)));
    let names = |names: &[&str]| names.iter().copied().map(plain).collect();
    let mut by_category: IndexMap<_, usize> = IndexMap::new();
    for category in with(Status::Known).filter_map(|test| test.category) {
        *by_category.entry(category).or_default() += 1;
    }
    let sections = [
        (
            "Known failures, by category",
            by_category.iter().map(|(name, count)| plain(format!("{name}: {count}"))).collect(),
        ),
        (
            "Suites left out",
            judgement
                .left_out
                .iter()
                .map(|left| plain(format!("{}: {}", left.suite, left.reason)))
                .collect(),
        ),
        ("Listed, but skipped", with(Status::Skipped).filter_map(listed).collect()),
        ("Now passing", with(Status::NowPassing).filter_map(listed).collect()),
        ("Stale keys, which match no test", names(&judgement.stale)),
        ("Keys that match several classes", names(&judgement.ambiguous)),
        ("Orphan categories, which no entry uses", names(&judgement.orphan_categories)),
        ("Flaky", with(Status::Flaky).map(|test| plain(name(test))).collect()),
        ("Not run", with(Status::NotRun).map(|test| plain(name(test))).collect()),
        ("No proof", judgement.gaps.iter().map(|text| gap(text)).collect()),
        ("Unexpected failures", with(Status::Unexpected).map(unexpected).collect()),
    ];
    let sections = sections.into_iter().map(|(title, items)| Section { title, items });
    sections.filter(|section| !section.items.is_empty()).collect()
}

fn gap(text: &str) -> Item {
    let mut lines = text.lines();
    let subject = lines.next().unwrap_or_default().to_owned();
    Item { subject, details: lines.map(|line| shortened(line, LINE_CHARACTERS)).collect() }
}

fn unexpected(test: &JudgedTest) -> Item {
    let mut lines = last_lines(test.text, DETAIL_LINES);
    let headline =
        test.message.and_then(|message| message.lines().find(|line| !line.trim().is_empty()));
    if let Some(headline) =
        headline.filter(|headline| !lines.iter().any(|line| line.contains(headline)))
    {
        lines.insert(0, headline);
    }
    let details = lines.into_iter().map(|line| shortened(line, LINE_CHARACTERS));
    Item {
        subject: format!("{} ({})", name(test), test.kind.map_or("", |kind| kind.name())),
        details: details.chain(test.objections.iter().cloned()).collect(),
    }
}
