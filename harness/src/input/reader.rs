//! A streaming reader of JUnit XML. It counts the cases, since the totals in headers are often
//! wrong. It keeps the readable part of a truncated report.

use std::hash::Hash;
use std::io::{BufReader, Read};
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Utc};

use super::cases::Cases;
use super::dialect::{self, Case, CaseResult, Child, Element, Status, tools};
use super::limits::ELEMENT_DEPTH;
use super::xml::{self, ParseError, ParseResult, Tag, Visitor};
use crate::store::junit::property;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{
    Failure, GapKind, LeftOut, Outcome, Producer, Run, RunOptions, SuiteRun, TestId, TestResult,
};
use harness_triage::secrets;
use harness_triage::signature::append;

/// How much of the end of a case's output is kept. Earlier error lines are kept too.
const OUTPUT_BYTES: usize = 64 << 10;
/// How much of each end of a failure's text is kept. Error lines in between are kept too.
const TEXT_BYTES: usize = 512 << 10;

/// The most classnames, and the most failures, that are interned.
const MAX_INTERNED: usize = 1 << 14;

/// An earlier year comes from an unset clock, and would revive expired entries.
const FIRST_LIKELY_YEAR: i32 = 2020;

/// Well-formed XML that holds no raw results.
#[derive(Debug, thiserror::Error)]
pub enum NotAReport {
    #[error("this is not a JUnit report: its root is <{0}>")]
    OtherRoot(String),
    #[error(
        "--junit wrote this for CI viewers, and it hides known failures; \
         use the run directory or the runner's own report"
    )]
    ForViewers,
}

pub fn read(input: impl Read, path: &Path) -> Result<Result<Run, NotAReport>> {
    let mut reader = Reader::default();
    let text = BufReader::with_capacity(1 << 16, crate::files::decoded(input));
    let broken = match xml::visit(text, &mut reader) {
        Ok(()) => None,
        Err((offset, ParseError::Damaged(why))) => Some((offset, why)),
        Err((_, ParseError::Rejected(why))) if !reader.has_root => return Err(why).at(path),
        Err((offset, ParseError::Rejected(why))) => {
            return Err(format!("{why} (at byte {offset})")).at(path);
        }
        Err((_, ParseError::NotJunit(root))) => return Ok(Err(NotAReport::OtherRoot(root))),
    };
    if reader.has_viewer_suite && reader.has_raw_case {
        // Skipping the file would lose the raw results.
        return Err("this mixes raw results with what --junit wrote for CI viewers").at(path);
    } else if reader.has_viewer_suite {
        return Ok(Err(NotAReport::ForViewers));
    }
    let source = path.display();
    let fault = match broken {
        Some((offset, why)) => Some(format!("it breaks off at byte {offset}: {why}")),
        None if !reader.stack.is_empty() => Some("it is cut short".to_owned()),
        None if !reader.has_root => Some("it is empty".to_owned()),
        None => reader.fault.take(),
    };
    let mut run = reader.finish();
    if run.suites.is_empty() {
        // An empty report is a gap, even if other reports have tests.
        run.suites.push(SuiteRun { minimum: 1, ..SuiteRun::default() });
    }
    run.suites.iter_mut().for_each(|suite| suite.source = source.to_string());
    if let Some(fault) = fault {
        let gap = GapKind::InvalidInput.gap(secrets::mask(&fault));
        run.problems.push(gap.of_suite(&secrets::mask(&source.to_string())));
        run.suites.iter_mut().for_each(|suite| suite.fully_listed = false);
    }
    Ok(Ok(run))
}

#[derive(Clone, Copy, PartialEq)]
enum Parent {
    Suite,
    Case,
    Child,
    Output,
    Other,
}

/// An open `<testsuite>` or `<testsuites>`.
#[derive(Default)]
struct OpenSuite {
    /// Its `file` attribute, or else its `name`.
    name: Arc<str>,
    tests: Option<usize>,
    claims_failures: bool,
    /// The reader's counts at the start tag.
    before: Counts,
    /// The suite's own output. It is kept only while the suite has at most one case.
    output: String,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    cases: usize,
    /// The cases with a failure or a failed attempt.
    failing: usize,
}

#[derive(Default)]
struct Reader {
    stack: Vec<Parent>,
    open_suites: Vec<OpenSuite>,
    counts: Counts,
    has_root: bool,
    /// Why the report is incomplete.
    fault: Option<String>,
    run: Run,
    /// Collects a whole report of another tool, or one `<testsuite>` that the harness wrote.
    suite: SuiteRun,
    is_ours: bool,
    option_words: Vec<String>,
    /// The kind of the next problem property. Older reports have no kinds.
    gap_kind: GapKind,
    lacks_tests: bool,

    in_viewer_suite: bool,
    has_viewer_suite: bool,
    has_raw_case: bool,

    cases: Cases,
    case: Option<Case>,
    /// The first case of a `<testsuite>`, if it failed and has no output of its own.
    case_without_output: Option<Case>,
    /// Interned, since a class has many tests.
    classnames: foldhash::HashSet<Arc<str>>,
    last_classname: Arc<str>,
    /// Interned, since a broken fixture fails many tests with the same text.
    failures: foldhash::HashSet<Arc<Failure>>,
}

impl Visitor for Reader {
    fn open(&mut self, tag: &Tag) -> ParseResult {
        let name = tag.name;
        if !self.has_root && name.contains('\0') {
            // UTF-16 would otherwise be skipped as foreign XML, and its failures lost.
            return Err(not_xml(name));
        } else if !self.has_root && !matches!(name, "testsuites" | "testsuite") {
            return Err(ParseError::NotJunit(name.to_owned()));
        }
        if self.stack.len() >= ELEMENT_DEPTH {
            let why = format!("elements are nested more than {ELEMENT_DEPTH} deep");
            return Err(ParseError::Rejected(why));
        }
        self.has_root = true;
        let parent = match (self.stack.last(), name, Element::named(name)) {
            (Some(Parent::Case | Parent::Suite), "system-out" | "system-err", _) => {
                self.open_output()
            }
            (Some(Parent::Case), _, Some(element)) => self.open_child(tag, element)?,
            // A failure of a suite as a whole is read as a case without a name.
            (Some(Parent::Suite), _, Some(element @ (Element::Failure | Element::Error))) => {
                self.case = Some(Case { id: Some(TestId::new("", "")), ..Case::default() });
                self.open_child(tag, element)?
            }
            (Some(Parent::Child), "stackTrace", _) => Parent::Child,
            (_, "testcase", _) if self.case.is_some() => {
                return Err(ParseError::Damaged("a testcase is inside another".into()));
            }
            (_, "property", _) if self.case.is_some() => self.read_case_property(tag)?,
            _ if self.case.is_some() => Parent::Other,
            (_, "testcase", _) => self.open_case(tag)?,
            (_, "testsuites" | "testsuite", _) => self.open_suite(tag)?,
            (_, "property", _) => self.read_property(tag)?,
            _ => Parent::Other,
        };
        self.stack.push(parent);
        Ok(())
    }

    fn text(&mut self, text: &str) -> ParseResult {
        match (self.stack.last(), &mut self.case) {
            (None, _) if !self.has_root && !text.trim().is_empty() => {
                return Err(not_xml(text));
            }
            (Some(Parent::Child), Some(case)) => {
                if let Some(child) = case.children.last_mut() {
                    append(&mut child.text, text, TEXT_BYTES, TEXT_BYTES);
                }
            }
            (Some(Parent::Output), Some(case)) => {
                case.output_bytes += text.len() as u64;
                append(&mut case.output, text, 0, OUTPUT_BYTES);
            }
            (Some(Parent::Output), None) => {
                self.suite.output_bytes += text.len() as u64;
                if let Some(open) = self.open_suites.last_mut()
                    && self.counts.cases - open.before.cases <= 1
                {
                    append(&mut open.output, text, 0, OUTPUT_BYTES);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn unexpanded(&mut self, reference: &str) -> ParseResult {
        if matches!(self.stack.last(), Some(Parent::Suite | Parent::Case)) {
            self.fault = Some("it has an entity in place of results, and none is expanded".into());
        }
        self.text(reference)
    }

    fn close(&mut self) -> ParseResult {
        match (self.stack.pop(), self.stack.last()) {
            (Some(Parent::Case), _) | (Some(Parent::Child), Some(Parent::Suite)) => {
                self.close_case()
            }
            (Some(Parent::Suite), _) => self.close_suite(true),
            _ => {}
        }
        Ok(())
    }
}

impl Reader {
    fn open_suite(&mut self, tag: &Tag) -> ParseResult<Parent> {
        let [timestamp, name, file, tests, failures, errors] =
            tag.attributes(["timestamp", "name", "file", "tests", "failures", "errors"])?;
        if self.suite.producer == Producer::Unknown {
            self.suite.producer = tools::detect(tag)?;
        }
        // GoogleTest dates suites that never ran in 1970, so use the latest time.
        let time = timestamp.and_then(|stamp| parse_time(&stamp));
        let date = time.map(|time| time.date_naive());
        self.suite.date = self.suite.date.max(date.filter(|day| day.year() >= FIRST_LIKELY_YEAR));
        self.run.time = self.run.time.max(time);
        self.in_viewer_suite = false;
        self.end_segment();
        let [tests, failures, errors] =
            [tests, failures, errors].map(|count| count?.trim().parse::<usize>().ok());
        self.open_suites.push(OpenSuite {
            name: file.or(name).unwrap_or_default().into(),
            tests,
            claims_failures: failures.max(errors) > Some(0),
            before: self.counts,
            output: String::new(),
        });
        Ok(Parent::Suite)
    }

    /// Appends a line end, so that standard error does not continue standard output's last line.
    fn open_output(&mut self) -> Parent {
        let own = self.case.as_mut().map(|case| &mut case.output);
        let output = own.or(self.open_suites.last_mut().map(|open| &mut open.output));
        if let Some(output) = output.filter(|text| !text.is_empty() && !text.ends_with('\n')) {
            output.push('\n');
        }
        Parent::Output
    }

    fn end_segment(&mut self) {
        let name = self.open_suites.last().map(|open| open.name.clone()).unwrap_or_default();
        self.cases.end_segment(name, dialect::writes_retries_as_passes(&self.suite.producer));
    }

    fn take_suite(&mut self) -> SuiteRun {
        take(&mut self.cases).finish(&mut self.suite);
        take(&mut self.suite)
    }

    /// `is_closed` is false if the report lacks the end tag.
    fn close_suite(&mut self, is_closed: bool) {
        self.in_viewer_suite = false;
        self.give_output_to_only_case();
        self.cases.resolve_attempts(self.open_suites.last().and_then(|open| open.tests), is_closed);
        self.end_segment();
        if let Some(OpenSuite { name, claims_failures: true, before, .. }) = self.open_suites.pop()
            && is_closed
            && before.failing == self.counts.failing
        {
            let fault = format!("the testsuite {name:?} counts failures or errors, and holds none");
            self.fault.get_or_insert(fault);
        }
        if take(&mut self.is_ours) {
            let suite = self.take_suite();
            self.run.suites.extend(suite.name.is_some().then_some(suite));
        }
    }

    /// Bazel writes a test as a `<testsuite>` with one case, and its log as the suite's output.
    fn give_output_to_only_case(&mut self) {
        if let (Some(mut case), Some(open), Some((id, result))) = (
            self.case_without_output.take(),
            self.open_suites.last(),
            self.cases.results.last_mut(),
        ) && self.counts.cases - open.before.cases == 1
            && !open.output.is_empty()
        {
            case.output = dialect::without_bazel_header(&open.output).to_owned();
            if let CaseResult::Final(outcome) = case.read(&id.classname, &id.name) {
                result.outcome = outcome;
            }
        }
    }

    fn read_property(&mut self, tag: &Tag) -> ParseResult<Parent> {
        let [Some(name), Some(value)] = tag.attributes(["name", "value"])? else {
            return Ok(Parent::Other);
        };
        let value = match &*name {
            property::SUITE => secrets::mask_name(&value).into_owned(),
            property::PLAN | property::FINGERPRINT | property::RUN_ID => value.into_owned(),
            _ if self.is_ours => secrets::mask_value(&name, &value),
            _ => value.into_owned(),
        };
        match &*name {
            property::FORMAT if value == property::FOR_VIEWERS => {
                (self.in_viewer_suite, self.has_viewer_suite) = (true, true);
            }
            property::FORMAT if value != property::VERSION => {
                return Err(ParseError::Rejected("a newer harness wrote this report".into()));
            }
            property::FORMAT => {
                self.option_words.clear();
                self.is_ours = true;
                self.suite.producer = Producer::Harness { options: Box::default() };
            }
            _ if !self.is_ours => {}
            property::SUITE => self.suite.name = Some(value),
            property::FULLY_LISTED => self.suite.fully_listed = value == "true",
            property::PARALLEL => self.suite.is_parallel = value.parse().ok(),
            property::MINIMUM => {
                self.suite.minimum = value
                    .parse()
                    .map_err(|_| ParseError::Damaged("the minimum is not a number".into()))?
            }
            property::RUN_ID => self.run.id = Some(value),
            property::SHARD => {
                let broken = |error: Error| ParseError::Damaged(error.to_string());
                self.run.shard = Some(value.parse().map_err(broken)?)
            }
            property::PLAN => self.run.plan = Some(value),
            property::FINGERPRINT => self.suite.fingerprint = Some(value),
            property::OPTION => {
                if let Producer::Harness { options } = &mut self.suite.producer {
                    self.option_words.push(value);
                    *options = RunOptions::from_words(&self.option_words);
                }
            }
            property::GAP_KIND => {
                self.gap_kind = serde_json::from_value(value.into()).unwrap_or_default()
            }
            property::SUITE_PROBLEM => {
                self.suite.problems.push(take(&mut self.gap_kind).gap(value))
            }
            property::RUN_PROBLEM => self.run.problems.push(take(&mut self.gap_kind).gap(value)),
            property::EVERY_SUITE => self.run.has_every_suite = value == "true",
            _ => {
                if let Some(fact) = name.strip_prefix(property::FACT) {
                    self.suite.facts.insert(fact.to_owned(), value);
                } else if let Some(suite) = name.strip_prefix(property::LEFT_OUT) {
                    self.run.left_out.push(LeftOut { suite: suite.to_owned(), reason: value });
                }
            }
        }
        Ok(Parent::Other)
    }

    fn read_case_property(&mut self, tag: &Tag) -> ParseResult<Parent> {
        let ([Some(name), Some(value)], Some(case)) =
            (tag.attributes(["name", "value"])?, &mut self.case)
        else {
            return Ok(Parent::Other);
        };
        let damaged = |_| ParseError::Damaged(format!("a {name} is damaged"));
        match &*name {
            property::OUTPUT_BYTES => {
                case.output_bytes = value.parse::<u32>().unwrap_or(u32::MAX).into();
            }
            property::ID if self.is_ours => {
                case.id = Some(serde_json::from_str(&value).map_err(damaged)?);
            }
            property::TRIES if self.is_ours => {
                let tries = Some(serde_json::from_str(&value).map_err(damaged)?);
                case.detail.get_or_insert_default().tries = tries;
            }
            property::RANKS if self.is_ours => {
                let ranks = Some(serde_json::from_str(&value).map_err(damaged)?);
                case.detail.get_or_insert_default().ranks = ranks;
            }
            property::FRESH_WORKER if self.is_ours => {
                case.detail.get_or_insert_default().fresh_worker = true
            }
            _ => {
                let property = (secrets::mask(&name), secrets::mask_value(&name, &value));
                case.detail.get_or_insert_default().properties.push(property)
            }
        }
        Ok(Parent::Other)
    }

    fn open_case(&mut self, tag: &Tag) -> ParseResult<Parent> {
        let [classname, name, time, status, result, timestamp] =
            tag.attributes(["classname", "name", "time", "status", "result", "timestamp"])?;
        let classname = classname.unwrap_or_default();
        if *self.last_classname != *classname {
            if self.suite.producer == Producer::Unknown {
                self.suite.producer = tools::detect_by_class(&classname);
            }
            // Names in the set already have their secrets masked.
            self.last_classname = match self.classnames.get(&*classname) {
                Some(known) => known.clone(),
                None => intern(&mut self.classnames, secrets::mask_name(&classname).into()),
            };
        }
        let id =
            name.map(|name| TestId { classname: self.last_classname.clone(), name: name.into() });
        let status = Status::of(status.as_deref(), result.as_deref(), timestamp.as_deref());
        let seconds = time.map_or(0.0, |time| dialect::seconds(&time));
        self.case = Some(Case { id, seconds, status, ..Case::default() });
        Ok(Parent::Case)
    }

    fn open_child(&mut self, tag: &Tag, element: Element) -> ParseResult<Parent> {
        self.case.as_mut().expect("inside a case").children.push(Child::new(tag, element)?);
        Ok(Parent::Child)
    }

    fn close_case(&mut self) {
        let Some(mut case) = self.case.take() else { return };
        self.has_raw_case |= !self.in_viewer_suite;
        self.counts.cases += 1;
        let is_named = case.id.is_some();
        let id = case.id.take().unwrap_or_else(|| TestId::new("", ""));
        if let Some(detail) = case.detail.take() {
            self.cases.add_detail(id.clone(), *detail);
        }
        let mut outcome = match case.read(&id.classname, &id.name) {
            CaseResult::Attempt(attempt) => {
                self.counts.failing += 1;
                return self.cases.add_attempt(id, attempt);
            }
            CaseResult::Unknown(word) => {
                self.fault.get_or_insert_with(|| format!("{id} has the unknown status {word:?}"));
                Outcome::NotRun
            }
            CaseResult::Final(outcome) => outcome,
        };
        self.counts.failing += usize::from(outcome.failure().is_some());
        if let Some(why) = case.why_incomplete(&self.suite.producer, &id, &outcome) {
            self.fault = Some(why.into());
        }
        let Case { seconds, output_bytes, .. } = case;
        if let Outcome::Failed(failure) = &mut outcome {
            self.lacks_tests |=
                dialect::is_shared_setup(&self.suite.producer, &id.classname, &id.name);
            *failure = intern(&mut self.failures, failure.clone());
            let before = self.open_suites.last().map(|open| open.before.cases);
            if before == Some(self.counts.cases - 1) && case.output.trim().is_empty() {
                self.case_without_output = Some(case);
            }
        } else if !is_named {
            self.fault = Some("the run was interrupted: a test has no name".into());
            return;
        }
        self.cases.add(id, TestResult { outcome, seconds, output_bytes });
    }

    fn finish(mut self) -> Run {
        self.close_suite(false);
        self.run.time = self.run.id.as_deref().and_then(parse_time).or(self.run.time);
        if !self.cases.results.is_empty() {
            self.run.has_every_suite |= self.run.suites.is_empty();
            let suite = self.take_suite();
            self.run.suites.push(SuiteRun { fully_listed: !self.lacks_tests, ..suite });
        }
        self.run
    }
}

fn not_xml(start: &str) -> ParseError {
    let hint =
        if start.contains('\0') { ", or it is UTF-16 without a byte order mark" } else { "" };
    ParseError::Rejected(format!("this is not XML{hint}"))
}

/// Returns the shared copy of `value`, if there is one.
fn intern<T: Hash + Eq + ?Sized>(known: &mut foldhash::HashSet<Arc<T>>, value: Arc<T>) -> Arc<T> {
    if let Some(equal) = known.get(&value) {
        return equal.clone();
    } else if known.len() < MAX_INTERNED {
        known.insert(value.clone());
    }
    value
}

/// A time without a zone is taken as UTC.
fn parse_time(timestamp: &str) -> Option<DateTime<Utc>> {
    let zoned = DateTime::parse_from_rfc3339(timestamp).ok().map(|time| time.to_utc());
    let plain = || timestamp.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok();
    let day = || timestamp.get(..10)?.parse::<NaiveDate>().ok().map(NaiveDateTime::from);
    let time = zoned.or_else(|| Some(plain().or_else(day)?.and_utc()))?;
    // Earlier dates are placeholders for "never", or come from an unset clock.
    (time.year() > 2000).then_some(time)
}
