//! Groups the lines of a failure's message or text into blocks, using the table.

use super::lines::{self, Line};
use super::python;
use super::table::{self, CompiledRow, Extent, Role};

/// The leading lines of a message that are kept. As many later lines with errors are kept too.
const LINES_KEPT: usize = 6;
/// A row whose end is further away than this is taken to be one line.
const LONGEST_EXTENT: usize = 500;

regexes! {
    /// An error that any assertion could give but for its values, or whose values are cut short.
    ONLY_VALUES = r"^(?:AssertionError:? ?)?(?:$|(?:assert )?(?:not )?(?:[^A-Za-z]|True|False|None|tensor|nan|inf|is|not|in|less than|greater than|or equal to|true|false|unexpectedly)+$|(?:Scalars|Tensor-likes) are not |[A-Za-z]+ not raised)|^Failed: DID NOT RAISE|^assert .*[a-z0-9]\.\.\.[a-z0-9]";
    /// A line that explains the error before it, even in a log.
    EXPLANATION = r"^(?:Mismatch|Greatest |Max |First |The first mismatched|Expected|Absolute diff|Relative diff|Not equal to tolerance|Arrays are not|\(shapes |nccl[A-Za-z]+: |Last error:|what\(\): |ACTUAL: |DESIRED: |left: |right: |[-+] )";
    /// From here on, a message differs with the runner's settings, or says nothing of the cause.
    TRAILER = r"^(?:To execute this test|Exception raised from|Full diff:|Use -v|\.\.\.Full output truncated|Falsifying example|at [^ ]+.*[:(][0-9]+\)?$|frame #0|CUDA kernel errors might|Search for `cuda|This was |\[\+[0-9]+ more lines|Add a timeout value to|Jest failed to parse a file|-+ Captured )";
    /// A line of a message that says nothing of the cause.
    FILLER = r"^(?:\? |Skipping [0-9]+ identical|Omitting [0-9]+ identical|Google Test trace:|\[  DEATH   \]$|@@ |[^A-Za-z0-9]*$)";
    /// A panic that is the same wherever it happens.
    BARE_PANIC = r"Option::unwrap\(\)|^explicit panic$|^attempt to .* (?:overflow|zero)$|^not (?:yet )?implemented$|unreachable code$|^assertion failed: [a-z_]+$";
    /// A panic that another thread's has caused.
    FOLLOW_ON_PANIC = r"value: (?:Any \{|PoisonError|RecvError|SendError)|^a scoped thread panicked$|: Any \{ \.\. \}$";
}

/// Lines that belong together: an error, or other text that the table matches.
pub struct Block<'a> {
    pub role: Role,
    /// The lines that distinguish this block from others.
    pub lines: Vec<&'a str>,
    /// The assertion's code or the test's name, if the lines alone could be any assertion's.
    pub code: Option<&'a str>,
    /// Other lines that report the same error, such as a repetition.
    pub evidence: Vec<&'a str>,
    /// All the block's text, including frames and source.
    pub spans: Vec<Span>,
}

/// A range of addresses. Unlike offsets, they distinguish a failure's message from its text.
pub type Span = std::ops::Range<usize>;

pub fn addresses(part: &str) -> Span {
    part.as_ptr().addr()..part.as_ptr().addr() + part.len()
}

pub fn span(lines: &[Line]) -> Span {
    let all = || lines.iter().map(|line| addresses(line.whole));
    all().map(|line| line.start).min().unwrap_or(0)..all().map(|line| line.end).max().unwrap_or(0)
}

impl<'a> Block<'a> {
    pub fn new(role: Role, lines: Vec<&'a str>) -> Self {
        Self { role, lines, code: None, evidence: Vec::new(), spans: Vec::new() }
    }

    /// Merges another report of the same error.
    pub fn merge_from(&mut self, other: Self) {
        self.evidence.extend(other.lines.into_iter().chain(other.evidence));
        self.spans.extend(other.spans);
    }

    /// Merges the error that this one caused.
    pub fn absorb_outer(&mut self, mut outer: Self) {
        if outer.lines != self.lines && outer.role != Role::Generic {
            self.lines.append(&mut outer.lines);
        }
        self.merge_from(outer);
    }
}

#[derive(Default)]
pub struct Scanned<'a> {
    pub blocks: Vec<Block<'a>>,
    /// The lines that match no row.
    pub plain_lines: Vec<&'a str>,
    pub last_progress: Option<&'a str>,
    /// The line just before a process aborted, if it matches no row and no peer was lost first.
    pub before_abort: Option<&'a str>,
    /// The first line that is the test's own.
    pub opening: Option<&'a str>,
}

pub fn has_only_values(headline: &str) -> bool {
    ONLY_VALUES.is_match(headline)
}

/// How many of the lines after `headline` in a log explain it.
pub fn explanation(headline: &str, rest: &[Line]) -> usize {
    let (mut count, mut leads_in) = (0, headline.ends_with(':'));
    for (at, line) in rest.iter().enumerate().take(4 * LINES_KEPT) {
        if line.text.is_empty() {
            continue;
        } else if !(EXPLANATION.is_match(line.text) || leads_in && is_plain(line.text)) {
            break;
        }
        (count, leads_in) = (at + 1, line.text.ends_with(':'));
    }
    count
}

fn is_heading_of_items(line: &str) -> bool {
    line == "Differing items:" || line.starts_with("Extra items in the ")
}

fn is_plain(line: &str) -> bool {
    matches!(table::role(line), None | Some(Role::Complaint | Role::FollowOn))
}

/// The lines of an error's message that distinguish it from other errors.
pub fn statement<'a>(headline: &'a str, rest: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let rest =
        rest.take_while(|line| !TRAILER.is_match(line)).filter(|line| !FILLER.is_match(line));
    let mut all = std::iter::once(headline).filter(|line| !line.is_empty()).chain(rest);
    let mut lines: Vec<_> = all.by_ref().take(LINES_KEPT).collect();
    // pytest lists a dictionary's and a set's items in the order of their hashes.
    if let Some(heading) = lines.iter().position(|line| is_heading_of_items(line)) {
        let lists = lines[heading..].split_mut(|line| is_heading_of_items(line));
        lists.for_each(<[_]>::sort_unstable);
    }
    // NCCL prints its specific reason after a generic message.
    if lines.iter().take(2).any(|line| line.contains("NCCL error")) {
        let reason = lines.iter().skip_while(|line| **line != "Last error:").nth(1);
        let reason = reason.or_else(|| lines.iter().find(|line| line.starts_with("nccl")));
        if let Some(reason) = reason {
            return vec![reason];
        }
    }
    let complains = |line: &&str| matches!(table::role(line), Some(Role::Error | Role::Complaint));
    lines.extend(all.take(LONGEST_EXTENT).filter(complains).take(LINES_KEPT));
    lines
}

/// How many of the lines after a row's first belong to it.
fn extent(found: &CompiledRow, rest: &[Line]) -> usize {
    let is_marker = |line: &Line| found.is_marker(line.with_indentation());
    let near = &rest[..rest.len().min(LONGEST_EXTENT)];
    match found.row.extent {
        Extent::Line => 0,
        Extent::While(_) => rest.iter().take_while(|line| is_marker(line)).count(),
        Extent::Until(_) => near.iter().position(is_marker).unwrap_or(near.len()),
        Extent::Through(_) => near.iter().position(is_marker).map_or(0, |last| last + 1),
        Extent::WhileAndMessage(_) => {
            let count = rest.iter().take_while(|line| is_marker(line)).count();
            let is_message =
                |line: &Line| !line.text.is_empty() && (count == 0 || is_plain(line.text));
            count + usize::from(rest.get(count).is_some_and(is_message))
        }
    }
}

/// `is_log` is false if `source` is the runner's own report of the error.
pub fn scan(source: &str, is_log: bool) -> Scanned<'_> {
    let (lines, mut scanned) = (lines::of(source), Scanned::default());
    let mut taken = vec![false; lines.len()];
    scanned.blocks = python::exceptions(&lines, !is_log, &mut taken);
    if !is_log && !scanned.blocks.is_empty() {
        // The rest of a traceback is source code, up to any output of the test.
        let is_output =
            |line: &Line| line.text.starts_with("-----") && line.text.contains(" Captured ");
        taken[..lines.iter().position(is_output).unwrap_or(lines.len())].fill(true);
    }
    let (mut at, mut heading) = (0, None);
    while at < lines.len() {
        let (line, start) = (lines[at].text, at);
        at += 1;
        if taken[start] || line.is_empty() {
            continue;
        }
        let found = table::find(line);
        let role = found.map(|found| found.row.role);
        if role != Some(Role::Generic) {
            scanned.opening.get_or_insert(line);
        }
        let Some(found) = found else {
            scanned.plain_lines.push(line);
            continue;
        };
        let cause = found.cause(line);
        let is_abort = || cause == "SIGABRT" || cause.ends_with("Aborted");
        if role == Some(Role::Exit) && is_abort() && scanned.before_abort.is_none() {
            let is_first = scanned.blocks.iter().all(|block| block.role != Role::FollowOn);
            let mut earlier = lines[..start].iter().rev().map(|line| line.text);
            let is_noise =
                |line: &str| table::role(line) == Some(Role::Generic) && !line.is_empty();
            let before = earlier.find(|line| !is_noise(line));
            scanned.before_abort =
                before.filter(|line| is_first && scanned.plain_lines.last() == Some(line));
        }
        at += extent(found, &lines[at..]);
        match found.row.role {
            Role::Generic => continue,
            Role::Progress => {
                scanned.last_progress = Some(line);
                continue;
            }
            Role::Heading => {
                heading = Some(cause);
                continue;
            }
            Role::Error | Role::Complaint | Role::FollowOn if at == start + 1 => {
                at += explanation(line, &lines[at..]);
            }
            _ => {}
        }
        let rest =
            lines[start + 1..at].iter().map(|line| line.text).filter(|line| found.keeps(line));
        let mut block = Block::new(found.row.role, statement(cause, rest));
        (block.code, block.spans) = (heading, vec![span(&lines[start..at])]);
        if let Some((_, place)) = line.split_once(" panicked at ").filter(|_| cause.is_empty()) {
            read_panic(&mut block, place);
        }
        if block.lines.is_empty() {
            block.lines.push(line);
        }
        scanned.blocks.push(block);
    }
    scanned
}

fn read_panic<'a>(panic: &mut Block<'a>, place: &'a str) {
    let message = panic.lines.first().copied().unwrap_or_default();
    if FOLLOW_ON_PANIC.is_match(message) {
        panic.role = Role::FollowOn;
    } else if BARE_PANIC.is_match(message) {
        panic.lines.push(place.split(':').next().unwrap_or(place));
    }
}
