//! Pages full of awkward text, for the formats' property tests.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::page::{Item, ListKind, Page};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "a", " ", "\u{a0}", "\n", "\r", "\t", "\0", "\x1b[2J", "é", "🦀", "\u{202e}", "\u{ffff}", "`",
    "```", "\\", "\"", "|", "%", "%0A", ",", "::", "::error::", "#", "[", "##[error]", "&", "<",
    "]]>", "<!channel>", "{", "{{DATE(x)}}",
];

pub fn texts() -> impl Strategy<Value = String> {
    let times = prop_oneof![9 => Just(1), 1 => 1..80usize];
    (vec(select(PIECES), 0..6), times).prop_map(|(pieces, times)| pieces.concat().repeat(times))
}

/// Each list repeats one item, which is quick to make.
pub fn pages() -> impl Strategy<Value = Page> {
    let list = (texts(), texts(), texts(), 0..15usize, 1..25usize);
    vec(list, 0..18).prop_map(|lists| {
        let mut page = Page::new("1 passed -> FAILED".into());
        for (index, (subject, member, detail, lines, count)) in lists.into_iter().enumerate() {
            let item = |_| Item {
                subject: subject.clone(),
                members: vec![member.clone(); lines],
                details: vec![detail.clone(); lines],
                command: (lines % 2 == 1).then(|| member.clone()),
            };
            let kind = [ListKind::UnexpectedFailures, ListKind::Errors, ListKind::Note][lines % 3];
            page.add(kind, &format!("Title ({index}, {count})"), (0..count).map(item).collect());
        }
        page
    })
}

/// Whether GitHub's runner would run this line of a step's output as a command.
pub fn is_workflow_command(line: &str) -> bool {
    line.split('\r').any(|line| line.trim_start().starts_with("::") || line.contains("##["))
}

impl std::fmt::Debug for Page {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&super::markdown::within(self, usize::MAX))
    }
}
