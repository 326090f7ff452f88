//! Shortens a long output, and keeps the errors from all parts of it.

use std::hash::{BuildHasher, Hasher};

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::scan::{self, addresses};
use super::table::Role;

/// The limit for the errors that are kept from the removed middle.
const MAX_KEPT_BYTES: usize = 128 << 10;
const LONGEST_LINE: usize = 2 << 10;
/// The most lines that are read if they are equal, or equal but for their numbers.
const MAX_EQUAL: u32 = 8;
const MAX_SIMILAR: u32 = 32;

const LEFT_OUT: &str = "[harness] output without errors is left out above this line\n";
/// This line counts as an error, because an unexcused error may be among those dropped.
pub const TOO_MUCH: &str = "[harness] too much output: not all of its errors are kept";

/// Adds `more` to `text`, which is shortened whenever it has grown well past its two ends.
pub fn append(text: &mut String, more: &str, head: usize, tail: usize) {
    text.push_str(more);
    if text.len() > head + 2 * tail + 2 * MAX_KEPT_BYTES {
        shorten(text, head, tail);
    }
}

/// Keeps about `head` bytes of the start and `tail` of the end, and between them only the errors.
pub fn shorten(text: &mut String, head: usize, tail: usize) {
    if text.len() <= head + tail {
        return;
    }
    let start = if head == 0 { 0 } else { line_start(text, head, head / 2) };
    let end = line_start(text, text.len() - tail, tail / 2).max(start);
    let mut middle = without_repeats(&text[start..end]);
    let length = middle.len();
    // An error may begin before the end that is kept, and be stated in it.
    middle.push_str(&text[end..boundary(text, end + (32 << 10))]);
    let mut kept = errors_before(&middle, length);
    if kept.len() > MAX_KEPT_BYTES {
        kept.truncate(kept[..boundary(&kept, MAX_KEPT_BYTES)].rfind('\n').unwrap_or(0));
        kept += &format!("\n{TOO_MUCH}\n");
    }
    text.replace_range(start..end, &kept);
}

fn boundary(text: &str, from: usize) -> usize {
    (from..text.len()).find(|at| text.is_char_boundary(*at)).unwrap_or(text.len())
}

/// The start of the next line if it is within `near` bytes, and otherwise `from`.
fn line_start(text: &str, from: usize, near: usize) -> usize {
    let from = boundary(text, from);
    let line_end = memchr::memchr(b'\n', &text.as_bytes()[from..]).filter(|at| *at < near);
    line_end.map_or(from, |at| from + at + 1)
}

fn without_repeats(text: &str) -> String {
    let (mut equal, mut alike) = (HashMap::<&str, u32>::default(), HashMap::<u64, u32>::default());
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(line) = rest.split_inclusive('\n').next() {
        // Repeats of one line are passed over in steps that double.
        let mut repeated = line.len();
        while rest[repeated..].starts_with(&rest[..repeated]) {
            repeated *= 2;
        }
        rest = &rest[repeated..];
        let line = line[..boundary(line, LONGEST_LINE)].trim_end_matches(['\n', '\r']);
        let times = equal.entry(line).or_default();
        if *times == 0 {
            let others = alike.entry(hash_without_numbers(line)).or_default();
            *others += 1;
            *times = if *others > MAX_SIMILAR { MAX_EQUAL } else { 0 };
        }
        *times += 1;
        // An empty line ends many kinds of error.
        if *times <= MAX_EQUAL || line.is_empty() && !kept.ends_with("\n\n") {
            kept.extend([line, "\n"]);
        }
    }
    kept
}

/// A hash of the line without its numbers. Zero stays, as in `0 errors`.
fn hash_without_numbers(line: &str) -> u64 {
    let mut hasher = FixedState::default().build_hasher();
    for word in line.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()) {
        let is_number = word != b"0" && word.iter().any(u8::is_ascii_digit);
        hasher.write(if is_number { b"1" } else { word });
    }
    hasher.finish()
}

/// The lines of the errors in `text`, up to `end`.
fn errors_before(text: &str, end: usize) -> String {
    let (first, blocks) = (addresses(text).start, scan::scan(text, true).blocks);
    let errors = blocks.into_iter().filter(|block| block.role != Role::Generic);
    let mut spans: Vec<_> =
        errors.flat_map(|error| error.spans.into_iter().chain(error.code.map(addresses))).collect();
    spans.sort_unstable_by_key(|span| span.start);
    let (mut kept, mut done) = (String::new(), 0);
    for span in spans.iter().take_while(|span| span.start - first < end) {
        let from = text[..span.start - first].rfind('\n').map_or(0, |at| at + 1);
        let to = line_start(text, span.end - first, usize::MAX).min(end);
        // The mark also keeps an error from taking in the lines that now follow it.
        if from > done {
            kept.extend(["\n", LEFT_OUT]);
        }
        kept += &text[from.max(done)..to.max(done)];
        done = to.max(done);
    }
    if done < end {
        kept.extend(["\n", LEFT_OUT]);
    }
    kept
}
