//! TensorRT-LLM's waives.txt. A line is `[full:PLATFORM/]NODE_ID MARKER [(reason)] [# comment]`.

use std::sync::LazyLock;

use foldhash::HashMap;
use regex::Regex;

use super::line::{self, Line, Meaning, NewEntry, RawLine, without_comment_marks};
use super::reason::Reasons;
use harness_triage::known::key::from_node_id;
use harness_triage::model::Kind;
use harness_triage::text::regex_escaped;

/// A platform is the start of a CI stage's name, and several share a GPU: the fact `gpu` would
/// stretch a waive for `B200` over `DGX_B200`, and one for `H20` over `H20-3e`.
pub const PLATFORM_FACT: &str = "platform";

/// The integration test that runs a line's `unittest/` arguments in a pytest of their own.
const UNIT_TEST_WRAPPER: &str = "test_unittests.py::test_unittests_v2";

struct Waive<'a> {
    platform: Option<&'a str>,
    test: &'a str,
    /// In upper case, or empty.
    marker: String,
    reason: &'a str,
    comment: &'a str,
}

/// The file is a Mako template, which only Python can expand.
#[derive(Default)]
struct Template {
    open_blocks: usize,
    is_continued: bool,
}

pub fn read(text: &str, platform_fact: &str) -> Vec<Line> {
    let is_disabled = |text: &str| {
        let waive = Waive::parse(text);
        !waive.marker.is_empty() && waive.test.contains(".py")
    };
    let lines = line::split(text, is_disabled);
    let waives: Vec<_> = lines.iter().map(|line| Waive::parse(line.text)).collect();
    // Of several lines for one test, TensorRT-LLM keeps the last.
    let last: HashMap<_, _> = (waives.iter().zip(&lines))
        .map(|(waive, line)| ((waive.platform, waive.test), (&waive.marker, line.number)))
        .collect();
    let (mut template, mut reasons) = (Template::default(), Reasons::new("waives"));
    let read = |(waive, RawLine { number, text, comment }): (&Waive, &RawLine)| {
        let meaning = match last[&(waive.platform, waive.test)] {
            _ if template.governs(text) => Err("it depends on a Mako template".into()),
            (marker, later) if *marker != waive.marker => Err(format!("line {later} replaces it")),
            _ => waive.entries(platform_fact),
        };
        let own = [waive.reason, waive.comment].map(without_parentheses).join(" ");
        Line {
            number: *number,
            text: (*text).to_owned(),
            reason: reasons.of(if own.trim().is_empty() { comment } else { &own }),
            meaning: meaning.map_or_else(Meaning::Refused, Meaning::Entries),
        }
    };
    waives.iter().zip(&lines).map(read).collect()
}

impl<'a> Waive<'a> {
    fn parse(text: &'a str) -> Self {
        static MARKER: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"\s((?i-u:SKIP|XFAIL|UNSTABLE|TIMEOUT))\s*(?:\(|$)").expect("valid")
        });
        let (text, comment) = text.split_at(text.find('#').unwrap_or(text.len()));
        let is_outside_brackets =
            |at: usize| text[..at].matches('[').count() <= text[..at].matches(']').count();
        let mut markers = MARKER.captures_iter(text).filter_map(|found| found.get(1));
        let (name, marker, reason) = match markers.find(|word| is_outside_brackets(word.start())) {
            Some(word) => (&text[..word.start()], word.as_str(), &text[word.end()..]),
            None => (text, "", ""),
        };
        let prefixed = name.split_once(':').filter(|(word, _)| word.eq_ignore_ascii_case("full"));
        let scoped = prefixed.map(|(_, rest)| rest.split_once('/').unwrap_or(("", rest)));
        Self {
            platform: scoped.map(|(platform, _)| platform.trim()),
            test: scoped.map_or(name, |(_, test)| test).trim(),
            marker: marker.to_ascii_uppercase(),
            reason: reason.trim(),
            comment: without_comment_marks(comment),
        }
    }

    fn entries(&self, platform_fact: &str) -> Result<Vec<NewEntry>, String> {
        let mut entry = match &*self.marker {
            "SKIP" => NewEntry { skip: true, ..NewEntry::default() },
            // pytest's xfail does not survive a crash or a hang.
            "XFAIL" => NewEntry { kind: Some(Kind::Failure), ..NewEntry::default() },
            "TIMEOUT" => return Err("a time limit belongs in a [[suite.override]]".into()),
            "UNSTABLE" => return Err("UNSTABLE only marks a test, and excuses no failure".into()),
            _ => return Err("it does not end in SKIP or XFAIL, with any reason in ( )".into()),
        };
        if !self.reason.is_empty() && !self.reason.contains(')') {
            return Err("its reason has no closing parenthesis before the end or a #".into());
        }
        entry.when.extend(self.platform.map(|name| condition(name, platform_fact)).transpose()?);
        let literal = |key: &str| NewEntry { key: key.to_owned(), ..entry.clone() };
        if !self.test.starts_with("unittest/") {
            return match is_node_id(self.test) {
                true => Ok(vec![literal(self.test)]),
                false => Err("outside unittest/, a waive must name one test: FILE.py::NAME".into()),
            };
        }
        // The line waives the wrapper that has exactly these arguments, and the unit tests that it
        // names in any other wrapper.
        let mut entries = vec![literal(&format!("{UNIT_TEST_WRAPPER}[{}]", self.test))];
        let test = self.test.replace("unittest/unittest/", "unittest/");
        if test.ends_with(']') && is_node_id(&test) {
            entries.push(literal(&test));
        } else if let Some(key) = tests_within(&test) {
            entries.push(NewEntry { key, pattern: Some("regex"), ..entry });
        }
        Ok(entries)
    }
}

impl Template {
    /// Takes the next line, and tells whether the template decides what becomes of it.
    fn governs(&mut self, line: &str) -> bool {
        let control = line.strip_prefix('%').map(str::trim_start);
        let keyword = control.and_then(|rest| rest.split([' ', ':', '(']).next());
        let opened = line.matches("<%").count()
            + usize::from(matches!(keyword, Some("if" | "for" | "while" | "try" | "with")));
        let closed = ["%>", "</%", "/>"].iter().map(|end| line.matches(end).count()).sum::<usize>()
            + usize::from(keyword.is_some_and(|word| word.starts_with("end")));
        let is_inside = self.open_blocks + opened > 0 || self.is_continued;
        self.open_blocks = (self.open_blocks + opened).saturating_sub(closed);
        self.is_continued = line.ends_with('\\');
        is_inside || control.is_some() || line.contains("${")
    }
}

/// The fact and value that `full:PLATFORM/` asks for.
fn condition(platform: &str, platform_fact: &str) -> Result<(String, String), String> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if platform.is_empty() || !platform.chars().all(is_name) {
        return Err("full: must be followed by one platform and a /".into());
    }
    let version = platform.to_ascii_lowercase().strip_prefix("sm").map(str::parse::<u32>);
    Ok(match version {
        Some(Ok(version)) => ("arch".into(), format!("sm_{version}")),
        _ => (platform_fact.into(), platform.into()),
    })
}

fn is_node_id(test: &str) -> bool {
    let (address, parameters) = test.split_at(test.find('[').unwrap_or(test.len()));
    address.split_once(".py::").is_some_and(|(_, name)| !name.is_empty())
        && !address.contains(char::is_whitespace)
        && (parameters.is_empty() || parameters.ends_with(']'))
}

/// A regular expression for the tests of a file, a class or a parametrised function.
fn tests_within(test: &str) -> Option<String> {
    if test.ends_with(".py") && !test.contains(char::is_whitespace) {
        return Some(regex_escaped(&from_node_id(&format!("{test}::"))?) + ".*");
    }
    let dotted = from_node_id(test).filter(|_| is_node_id(test))?;
    Some(regex_escaped(&dotted) + r"([.\[].*)?")
}

fn without_parentheses(text: &str) -> &str {
    text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(text)
}
