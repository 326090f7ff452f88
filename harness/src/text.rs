//! Reading users' text, and showing it safely.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use sha2::{Digest, Sha256};

use crate::error::{At, Result};

/// Of a list or a config.
const LARGEST_FILE_MIB: u64 = 64;

/// A stream whose start can be looked at first.
pub struct Peeked<R> {
    start: std::io::Cursor<Vec<u8>>,
    /// It is raised in its place, after the bytes before it.
    error: Option<std::io::Error>,
    rest: R,
}

impl<R: Read> Peeked<R> {
    pub fn new(mut rest: R) -> Self {
        let mut start = Vec::new();
        let error = rest.by_ref().take(512).read_to_end(&mut start).err();
        Self { start: std::io::Cursor::new(start), error, rest }
    }

    pub fn start(&self) -> &[u8] {
        self.start.get_ref()
    }
}

impl<R: Read> Read for Peeked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        match self.start.read(buffer)? {
            0 => self.error.take().map_or_else(|| self.rest.read(buffer), Err),
            count => Ok(count),
        }
    }
}

/// Goes by a byte order mark, by the zeros of UTF-16, or by an XML declaration.
pub fn encoding_of(start: &[u8]) -> &'static Encoding {
    let declared = || {
        let declaration = start.strip_prefix(b"<?xml")?.split(|byte| *byte == b'>').next()?;
        let (_, rest) = std::str::from_utf8(declaration).ok()?.split_once("encoding")?;
        let label = rest.split(['"', '\'']).nth(1)?;
        // A declaration that reads as ASCII is not in UTF-16, and ASCII is UTF-8 too.
        Encoding::for_label(label.as_bytes()).filter(|encoding| {
            encoding.is_ascii_compatible() && !label.to_lowercase().ends_with("ascii")
        })
    };
    match (Encoding::for_bom(start), start) {
        (Some((encoding, _)), _) => encoding,
        (None, [1..=127, 0, ..]) => UTF_16LE,
        (None, [0, 1..=127, ..]) => UTF_16BE,
        _ => declared().unwrap_or(UTF_8),
    }
}

/// The text as valid UTF-8, without a byte order mark.
pub fn decoded(bytes: impl Read) -> impl Read {
    let bytes = Peeked::new(bytes);
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_of(bytes.start())))
        .bom_override(true)
        .build_with_buffer(bytes, vec![0; 1 << 16])
        .expect("a buffer of more than four bytes")
}

pub fn decode(bytes: &[u8]) -> String {
    encoding_of(bytes).decode(bytes).0.into_owned()
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let (file, mut bytes) = (std::fs::File::open(path).at(path)?, Vec::new());
    match file.take((LARGEST_FILE_MIB << 20) + 1).read_to_end(&mut bytes).at(path)? as u64 {
        size if size <= LARGEST_FILE_MIB << 20 => Ok(bytes),
        _ => Err(format!("it is larger than the limit of {LARGEST_FILE_MIB} MiB")).at(path),
    }
}

pub fn read(path: &Path) -> Result<String> {
    read_bytes(path).map(|bytes| decode(&bytes))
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
            // GitHub takes `##[` for a command anywhere in a line.
            '[' if shown.ends_with("##") => shown.push_str("\\["),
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

/// A path, relative to the current folder where that is possible.
pub fn shown(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    match path.strip_prefix(here).unwrap_or(path).display().to_string() {
        shown if shown.is_empty() => ".".into(),
        shown => shown,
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
