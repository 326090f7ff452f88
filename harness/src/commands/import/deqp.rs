//! deqp-runner's files: a baseline of `name,Status` rows, and flakes and skips as regular
//! expressions. Its JUnit XML has the whole name in `name`, and no `classname`.

use std::path::Path;

use foldhash::HashMap;
use regex_syntax::hir::Look;

use super::line::{self, Line, Meaning, NewEntry, RawLine, without_comment_marks};
use super::reason::Reasons;
use harness_triage::error::Result;
use harness_triage::known::Expression;
use harness_triage::model::Kind;
use harness_triage::text::{regex_escaped, words};

#[derive(Clone, Copy, PartialEq)]
pub enum DeqpFile {
    Fails,
    Flakes,
    Skips,
}

/// What a status in a baseline makes deqp-runner accept.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    Excuses(&'static [Kind]),
    Success,
    /// The outcome of an earlier run, which is no expectation.
    ExcusesNothing,
}

/// A row of a baseline. A third field, the duration, has no effect.
struct Row<'a> {
    name: &'a str,
    status: &'a str,
    comment: &'a str,
}

pub fn read(path: &Path, text: &str, stated: Option<DeqpFile>) -> Result<Vec<Line>> {
    let lines = line::split(text, is_row);
    let file = stated.map_or_else(|| DeqpFile::detect(path, &lines), Ok)?;
    let mut reasons = Reasons::new(match file {
        DeqpFile::Fails => "deqp_fails",
        DeqpFile::Flakes => "deqp_flakes",
        DeqpFile::Skips => "deqp_skips",
    });
    let mut earlier = HashMap::default();
    let mut read = Vec::new();
    for RawLine { number, text, comment } in &lines {
        let row = Row::parse(text).filter(|_| file == DeqpFile::Fails);
        let own_comment = row.as_ref().map(|row| row.comment).filter(|own| !own.is_empty());
        let meaning = match (file, &row) {
            (DeqpFile::Fails, Some(row)) => row.meaning(*number, &mut earlier),
            (DeqpFile::Fails, None) => Err("a line of a fails file must be NAME,STATUS".into()),
            (DeqpFile::Flakes | DeqpFile::Skips, _) => pattern_entry(text).map(|entry| {
                let skip = file == DeqpFile::Skips;
                Meaning::Entries(vec![NewEntry { skip, flaky: !skip, ..entry }])
            }),
        };
        read.push(Line {
            number: *number,
            text: (*text).to_owned(),
            reason: reasons.of(own_comment.unwrap_or(comment)),
            meaning: meaning.unwrap_or_else(Meaning::Refused),
        });
    }
    Ok(read)
}

impl DeqpFile {
    fn detect(path: &Path, lines: &[RawLine]) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut named: Vec<_> = words(&name).filter_map(Self::named).collect();
        named.dedup();
        let rows = lines.iter().filter(|line| is_row(line.text)).count();
        match named[..] {
            [file] => Ok(file),
            _ if rows * 2 >= lines.len() => Ok(Self::Fails),
            _ => Err(error!(
                Usage,
                "{}: its name does not say whether it has fails, flakes or skips, and its lines \
                 are not NAME,STATUS; give --as flakes or --as skips",
                path.display()
            )),
        }
    }

    fn named(word: &str) -> Option<Self> {
        match word {
            "fail" | "fails" | "xfails" | "failures" | "baseline" => Some(Self::Fails),
            "flake" | "flakes" | "flaky" => Some(Self::Flakes),
            "skip" | "skips" | "skipped" => Some(Self::Skips),
            _ => None,
        }
    }
}

impl Status {
    fn named(word: &str) -> Option<Self> {
        Some(match &*word.to_ascii_lowercase() {
            "fail" => Self::Excuses(&[Kind::Failure]),
            "crash" => Self::Excuses(&[Kind::Crash]),
            "timeout" => Self::Excuses(&[Kind::Timeout]),
            "expectedfail" => Self::Excuses(&[Kind::Failure, Kind::Crash]),
            "pass" | "skip" | "warn" => Self::Success,
            "flake" | "knownflake" | "missing" | "unexpectedpass" => Self::ExcusesNothing,
            word if word.starts_with("unexpectedimprovement(") => Self::ExcusesNothing,
            _ => return None,
        })
    }
}

impl<'a> Row<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (name, rest) = text.split_once(',')?;
        let (fields, comment) = rest.split_at(rest.find('#').unwrap_or(rest.len()));
        // Some of piglit's subtests, `group@test@subtest`, do end in a space.
        let keeps_spaces = name.contains('@') && !rest.starts_with(char::is_whitespace);
        let name = if keeps_spaces { name } else { name.trim() };
        let status = fields.split(',').next()?.trim();
        let comment = without_comment_marks(comment);
        (!name.is_empty()).then_some(Self { name, status, comment })
    }

    /// `earlier` has the status and line of each name so far.
    fn meaning(
        &self,
        number: usize,
        earlier: &mut HashMap<&'a str, (Status, usize)>,
    ) -> Result<Meaning, String> {
        let word = self.status;
        let status = Status::named(word).ok_or_else(|| {
            format!("{word:?} is not a status of deqp-runner, such as Fail, Crash or Timeout")
        })?;
        let (first_status, first_line) = *earlier.entry(self.name).or_insert((status, number));
        if first_status != status {
            return Err(format!("line {first_line} gives this test another status"));
        }
        let entry = |kind: &Kind| NewEntry {
            key: self.name.to_owned(),
            is_whole_name: true,
            kind: Some(*kind),
            ..NewEntry::default()
        };
        match status {
            Status::Excuses(kinds) => Ok(Meaning::Entries(kinds.iter().map(entry).collect())),
            Status::Success => Ok(Meaning::NoFailure(format!("{word} is not a failure"))),
            Status::ExcusesNothing => Err(format!("{word} in a baseline excuses no failure")),
        }
    }
}

fn is_row(text: &str) -> bool {
    Row::parse(text).is_some_and(|row| Status::named(row.status).is_some())
}

/// deqp-runner searches for the pattern anywhere in a name, while a key must match all of it.
fn pattern_entry(pattern: &str) -> Result<NewEntry, String> {
    if is_row(pattern) {
        return Err("it has a status, which only the lines of a fails file have".into());
    }
    if pattern.ends_with(".txt") || pattern.ends_with(".txt.zst") {
        return Err("it includes another file; import that file too".into());
    }
    // In a line without other special characters, deqp-runner takes dots literally.
    let is_plain = !pattern.contains(|c| r"*+?()[]{}|^$\".contains(c));
    let (key, matching) = match is_plain {
        // The list would read this glob as a pytest node id.
        true if pattern.contains(".py::") => (unanchored(&regex_escaped(pattern))?, "regex"),
        true => (format!("*{pattern}*"), "glob"),
        false => (unanchored(pattern)?, "regex"),
    };
    Ok(NewEntry { key, pattern: Some(matching), ..NewEntry::default() })
}

/// Adds `.*` at both ends, except where that would change nothing.
fn unanchored(pattern: &str) -> Result<String, String> {
    Expression::new(pattern).map_err(|error| error.to_string())?;
    let parsed = regex_syntax::parse(pattern).map_err(|error| error.to_string())?;
    let needs_group = pattern.contains('|') || pattern.contains("(?");
    let body = if needs_group { format!("(?:{pattern})") } else { pattern.to_owned() };
    let has_start = parsed.properties().look_set_prefix().contains(Look::Start)
        || body.starts_with(".*") && !body.starts_with(".*{");
    let has_end = parsed.properties().look_set_suffix().contains(Look::End)
        || body.ends_with(".*") && !body.ends_with(r"\.*");
    let [start, end] = [has_start, has_end].map(|has| if has { "" } else { ".*" });
    Ok(format!("{start}{body}{end}"))
}
