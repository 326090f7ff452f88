//! Cleans users' text, and shows it safely.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

/// Without colour codes, control characters and what XML cannot hold. A tab becomes a space. An
/// escape sequence that its line does not finish loses only the escape character.
pub fn plain(text: &str) -> Cow<'_, str> {
    // 0xc2 and 0xef start the odd characters beyond ASCII. Without an early exit, this is vectorised.
    let may_be_odd = |byte: u8| byte < b' ' && byte != b'\n' || matches!(byte, 0x7f | 0xc2 | 0xef);
    let is_odd = |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    if !text.bytes().fold(false, |any, byte| any | may_be_odd(byte)) || !text.contains(is_odd) {
        return text.into();
    }
    let (mut kept, mut rest) = (String::with_capacity(text.len()), text);
    while let Some((at, odd)) = rest.char_indices().find(|(_, c)| is_odd(*c)) {
        kept.push_str(&rest[..at]);
        rest = &rest[at + odd.len_utf8()..];
        match odd {
            '\t' => kept.push(' '),
            '\x1b' => rest = &rest[escape_length(rest.as_bytes()).unwrap_or(0)..],
            _ => {}
        }
    }
    (kept + rest).into()
}

/// How many of the bytes after an escape character belong to it, if its sequence is complete.
fn escape_length(after: &[u8]) -> Option<usize> {
    let skip = |from: usize, range: std::ops::RangeInclusive<u8>| {
        from + after[from..].iter().take_while(|byte| range.contains(byte)).count()
    };
    let ends_at = |at: usize, lowest| (lowest..=b'~').contains(after.get(at)?).then_some(at + 1);
    match after.first()? {
        b'[' => ends_at(skip(1, b'0'..=b'?'), b'@'),
        // A title, a link or the like, up to its terminator.
        b']' | b'P' | b'X' | b'^' | b'_' => {
            let end = memchr::memchr3(0x07, 0x1b, b'\n', after)?;
            match after[end..] {
                [0x07, ..] => Some(end + 1),
                [0x1b, b'\\', ..] => Some(end + 2),
                _ => None,
            }
        }
        // The choice of a character set, which `tput sgr0` prints.
        b'(' | b')' => ends_at(1, b'0'),
        b'7' | b'8' | b'=' | b'>' | b'M' | b'c' => Some(1),
        _ => None,
    }
}

/// Whether a `[` after this would start a command to GitHub, Azure Pipelines or TeamCity, which
/// take one anywhere in a line.
pub fn ends_in_ci_marker(before: &[u8]) -> bool {
    ["##", "##vso", "##teamcity"].iter().any(|marker| before.ends_with(marker.as_bytes()))
}

/// One line in which no character can steer a terminal or a CI runner.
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

/// A short hash, for telling things apart.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
        hash.update([0]);
    }
    format!("{:x}", hash.finalize())[..16].to_owned()
}

/// `stem` and `values` as one file name. Values that it cannot hold plainly are hashed.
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
    let mut escaped = String::new();
    for character in text.chars() {
        escaped.extend(r"\.+*?()|[]{}^$".contains(character).then_some('\\'));
        escaped.push(character);
    }
    escaped
}

/// `1 run` or `2 runs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The candidate that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(typed, name), name));
    scored
        .filter(|(score, _)| *score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// An ending for a message, which is empty if no candidate is near.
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

/// Finds the line and column, both from 1, of byte offsets.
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
