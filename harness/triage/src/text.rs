//! Cleans user text and shows it safely.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use sha2::{Digest, Sha256};

static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"\x1b\[[0-?]*[@-~]",
        // A title, a link or the like, up to its terminator.
        r"\x1b[\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\)",
        // The choice of a character set, which `tput sgr0` prints, and the two-byte sequences.
        r"\x1b([()][0-~]|[78=>Mc])",
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\x{fffe}\x{ffff}]",
    ];
    Regex::new(&patterns.join("|")).expect("valid")
});

/// Removes terminal escape sequences, control characters and characters that XML forbids. A tab
/// becomes a space. A sequence that is unfinished on its line loses only the escape character.
pub fn plain(text: &str) -> Cow<'_, str> {
    // 0xc2 and 0xef start the non-ASCII special characters. Without an early exit, this vectorises.
    let may_be_special =
        |byte: u8| byte < b' ' && byte != b'\n' || matches!(byte, 0x7f | 0xc2 | 0xef);
    let is_special = |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    if !text.bytes().fold(false, |any, byte| any | may_be_special(byte))
        || !text.contains(is_special)
    {
        return text.into();
    }
    TERMINAL_CODES.replace_all(text, "").replace('\t', " ").into()
}

/// Whether a `[` after `before` would start a command for GitHub, Azure Pipelines or TeamCity.
/// These services accept a command anywhere in a line.
pub fn ends_in_ci_marker(before: &[u8]) -> bool {
    ["##", "##vso", "##teamcity"].iter().any(|marker| before.ends_with(marker.as_bytes()))
}

/// Escapes `text` into one line that cannot control a terminal or a CI runner.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' => shown.push_str("    "),
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.extend(character.escape_unicode())
            }
            '[' if ends_in_ci_marker(shown.as_bytes()) => shown.push_str("\\["),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Like [`printable`], for the start of a line, where GitHub takes `::` for a command.
pub fn printable_line(text: &str) -> String {
    let shown = printable(text);
    if shown.trim_start().starts_with("::") { shown.replacen("::", "\\::", 1) } else { shown }
}

/// Like [`printable`], but keeps the lines apart.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable_line).collect::<Vec<_>>().join("\n")
}

/// The command for a POSIX shell, or `None` if it has unprintable characters.
pub fn shell_command(words: &[String]) -> Option<String> {
    let command = shlex::try_join(words.iter().map(String::as_str)).ok()?;
    (printable(&command) == command).then_some(command)
}

pub fn last_lines(text: &str, count: usize) -> Vec<&str> {
    let mut lines: Vec<_> =
        text.lines().rev().filter(|line| !line.trim().is_empty()).take(count).collect();
    lines.reverse();
    lines
}

pub fn shortened(line: &str, characters: usize) -> String {
    match line.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.to_owned(),
    }
}

/// A short hash that identifies `parts`.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
        hash.update([0]);
    }
    format!("{:x}", hash.finalize())[..16].to_owned()
}

/// Joins `stem` and `values` into a file name. A long value, or one with odd characters, is hashed.
pub fn file_name<'a>(stem: &str, values: impl Iterator<Item = &'a String>) -> String {
    let is_plain = |value: &str| {
        value.len() < 40 && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let part = |value: &String| if is_plain(value) { value.clone() } else { digest([value]) };
    std::iter::once(stem.to_owned()).chain(values.map(part)).collect::<Vec<_>>().join("+")
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Escapes less than `regex::escape`, since people read the result.
pub fn regex_escaped(text: &str) -> String {
    backslash_escaped(text, r"\.+*?()|[]{}^$")
}

pub fn backslash_escaped(text: &str, special: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        escaped.extend(special.contains(character).then_some('\\'));
        escaped.push(character);
    }
    escaped
}

/// `1 run` or `2 runs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first `limit` of `names` and a count of the rest: `a, b, 3 others`.
pub fn first_names(names: impl ExactSizeIterator<Item = impl ToString>, limit: usize) -> String {
    let others = (names.len() > limit).then(|| counted(names.len() - limit, "other"));
    Vec::from_iter(names.take(limit).map(|name| name.to_string()).chain(others)).join(", ")
}

/// The least [`likeness`] of a typo and what was meant.
pub(crate) const NEAR: f64 = 0.6;

/// From 0 for texts with nothing in common, to 1 for equal ones.
pub(crate) fn likeness(a: &str, b: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(a, b)
}

/// The candidate that `typed` is most likely a typo of.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.into_iter().map(|name| (likeness(typed, name), name));
    scored
        .filter(|(score, _)| *score >= NEAR)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// A "did you mean" suffix for a message, or nothing if no candidate is near.
pub fn hint<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, candidates).map(|name| format!("; did you mean {name:?}?")).unwrap_or_default()
}

/// Advice for a name that is not among `valid`.
pub fn suggest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<_> = valid.into_iter().collect();
    match nearest(typed, valid.iter().copied()) {
        Some(name) => format!("did you mean {name:?}?"),
        None if valid.is_empty() => "none is defined".to_owned(),
        None => format!("use one of: {}", valid.join(", ")),
    }
}

/// Converts byte offsets to a line and a column, both counted from 1.
pub struct Positions<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
}

impl<'a> Positions<'a> {
    pub fn new(text: &'a str) -> Self {
        let after_breaks = text.match_indices('\n').map(|(offset, _)| offset + 1);
        Self { text, line_starts: std::iter::once(0).chain(after_breaks).collect() }
    }

    pub fn of(&self, offset: usize) -> (usize, usize) {
        let line = self.line_starts.partition_point(|start| *start <= offset);
        let before = self.text.get(self.line_starts[line - 1]..offset).unwrap_or("");
        (line, before.chars().count() + 1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn complete_escapes_go_and_unfinished_ones_take_no_text() {
        let coloured =
            "\x1b[1;31mred\x1b(B\x1b[m\t\x1b]8;;file:a\x1b\\link\x1b]8;;\x07\r\n\u{ffff}é";
        assert_eq!(plain(coloured), "red link\né");
        assert_eq!(plain("\x1b]0;title\nerror\x07 \x1bPone\x1b[3"), "]0;title\nerror Pone[3");
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn plain_text_keeps_its_lines_and_stays_plain(text in r"[\x1b\[\]PX\\(m0;\x07\n\t\u{9b}\u{fffe}é]{0,24}") {
            let once = plain(&text);
            prop_assert_eq!(once.matches('\n').count(), text.matches('\n').count());
            prop_assert!(matches!(plain(&once), Cow::Borrowed(_)));
        }
    }
}
