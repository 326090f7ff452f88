//! A streaming reader of JUnit XML. It counts the cases, since the totals in headers are often
//! wrong, and it keeps what it has read of a report that breaks off.

use std::hash::Hash;
use std::io::{BufReader, Read};
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Utc};

use super::cases::Cases;
use super::dialect::{self, Case, Child, Element, Reading, Status};
use super::limits::ELEMENT_DEPTH;
use super::tools;
use super::xml::{self, Stop, Tag, Visitor};
use crate::store::junit::property;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{
    Failure, GapKind, Kind, LeftOut, Outcome, Producer, Run, RunOptions, SuiteRun, TestId,
    TestResult,
};
use harness_triage::secrets;
use harness_triage::signature::append;

/// Of a case's output, this much of the end is kept, and the errors before it.
const OUTPUT_BYTES: usize = 64 << 10;
/// Of a failure's text, this much of each end is kept, and the errors between them.
const TEXT_BYTES: usize = 512 << 10;

/// Of classnames and of failures, how many are remembered for sharing.
const SHARED: usize = 1 << 14;

/// A clock that was never set shows a year before this. Such a date would revive expired entries.
const FIRST_LIKELY_YEAR: i32 = 2020;

type Step<T> = std::result::Result<T, Stop>;

/// XML that holds no raw results.
pub enum NoRun {
    /// Of another kind, with this root.
    Foreign(String),
    ForViewers,
}

pub fn read(input: impl Read, path: &Path) -> Result<std::result::Result<Run, NoRun>> {
    let mut reader = Reader::default();
    let text = BufReader::with_capacity(1 << 16, crate::files::decoded(input));
    let broken = match xml::visit(text, &mut reader) {
        Ok(()) => None,
        Err((offset, Stop::Broken(why))) => Some((offset, why)),
        Err((_, Stop::Refused(why))) if !reader.has_root => return Err(why).at(path),
        Err((offset, Stop::Refused(why))) => {
            return Err(format!("{why} (at byte {offset})")).at(path);
        }
        Err((_, Stop::Foreign(root))) => return Ok(Err(NoRun::Foreign(root))),
    };
    if reader.has_viewers_suite && reader.has_raw_case {
        // To pass over it would lose the raw results.
        return Err("this mixes raw results with what --junit wrote for CI viewers").at(path);
    } else if reader.has_viewers_suite {
        return Ok(Err(NoRun::ForViewers));
    }
    let place = path.display();
    let fault = match broken {
        Some((offset, why)) => Some(format!("it breaks off at byte {offset}: {why}")),
        None if !reader.stack.is_empty() => Some("it is cut short".to_owned()),
        None if !reader.has_root => Some("it is empty".to_owned()),
        None => reader.fault.take(),
    };
    let mut run = reader.finish();
    if run.suites.is_empty() {
        // An empty report is no proof, also when others beside it have tests.
        run.suites.push(SuiteRun { minimum: 1, ..SuiteRun::default() });
    }
    run.suites.iter_mut().for_each(|suite| suite.source = place.to_string());
    if let Some(fault) = fault {
        let gap = GapKind::InvalidInput.gap(secrets::hide(&fault));
        run.problems.push(gap.of_suite(&secrets::hide(&place.to_string())));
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
struct Header {
    /// Its file, or else its name.
    name: Arc<str>,
    tests: Option<usize>,
    claims_failures: bool,
    /// The reader's counts when it was opened.
    before: Counts,
    /// What it printed, while it has one case at most.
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
    headers: Vec<Header>,
    counts: Counts,
    has_root: bool,

    fault: Option<String>,
    run: Run,
    /// All the cases of another tool's report, or of one `<testsuite>` of ours.
    suite: SuiteRun,
    is_ours: bool,
    option_words: Vec<String>,
    /// Of the problem that comes next. Older reports name none.
    gap_kind: GapKind,
    hides_tests: bool,

    in_viewers_suite: bool,
    has_viewers_suite: bool,
    has_raw_case: bool,

    cases: Cases,
    case: Option<(Option<TestId>, f64, Case)>,
    /// The first case of a `<testsuite>`, if it failed and has no output of its own.
    silent_case: Option<Case>,
    /// The tests of a class share its name.
    classnames: foldhash::HashSet<Arc<str>>,
    last_classname: Arc<str>,
    /// A broken fixture fails any number of tests with the same text.
    failures: foldhash::HashSet<Arc<Failure>>,
}

impl Visitor for Reader {
    fn open(&mut self, tag: &Tag) -> Step<()> {
        let name = tag.name();
        if self.stack.is_empty() && !self.has_root && !matches!(name, "testsuites" | "testsuite") {
            return Err(Stop::Foreign(name.to_owned()));
        }
        if self.stack.len() >= ELEMENT_DEPTH {
            return Err(Stop::Refused(format!(
                "elements are nested more than {ELEMENT_DEPTH} deep"
            )));
        }
        self.has_root = true;
        let place = match (self.stack.last(), name, Element::named(name)) {
            (Some(Parent::Case | Parent::Suite), "system-out" | "system-err", _) => {
                self.open_output()
            }
            (Some(Parent::Case), _, Some(element)) => self.open_child(tag, element)?,
            // A failure of a suite as a whole is read as a case without a name.
            (Some(Parent::Suite), _, Some(element @ (Element::Failure | Element::Error))) => {
                self.case = Some((Some(TestId::new("", "")), 0.0, Case::default()));
                self.open_child(tag, element)?
            }
            (Some(Parent::Child), "stackTrace", _) => Parent::Child,
            (_, "testcase", _) if self.case.is_some() => {
                return Err(Stop::Broken("a testcase is inside another".into()));
            }
            (_, "property", _) if self.case.is_some() => self.read_case_property(tag)?,
            _ if self.case.is_some() => Parent::Other,
            (_, "testcase", _) => self.open_case(tag)?,
            (_, "testsuites" | "testsuite", _) => self.open_suite(tag)?,
            (_, "property", _) => self.read_property(tag)?,
            _ => Parent::Other,
        };
        self.stack.push(place);
        Ok(())
    }

    fn text(&mut self, text: &str) -> Step<()> {
        match (self.stack.last(), &mut self.case) {
            (None, _) if !self.has_root && !text.trim().is_empty() => {
                return Err(Stop::Refused("this is not XML".into()));
            }
            (Some(Parent::Child), Some((.., case))) => {
                if let Some(child) = case.children.last_mut() {
                    append(&mut child.text, text, TEXT_BYTES, TEXT_BYTES);
                }
            }
            (Some(Parent::Output), Some((.., case))) => {
                case.output_bytes += text.len() as u64;
                append(&mut case.output, text, 0, OUTPUT_BYTES);
            }
            (Some(Parent::Output), None) => {
                self.suite.output_bytes += text.len() as u64;
                if let Some(header) = self.headers.last_mut()
                    && self.counts.cases - header.before.cases <= 1
                {
                    append(&mut header.output, text, 0, OUTPUT_BYTES);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn unexpanded(&mut self, reference: &str) -> Step<()> {
        if matches!(self.stack.last(), Some(Parent::Suite | Parent::Case)) {
            self.fault = Some("it has an entity in place of results, and none is expanded".into());
        }
        self.text(reference)
    }

    fn close(&mut self) {
        match (self.stack.pop(), self.stack.last()) {
            (Some(Parent::Case), _) | (Some(Parent::Child), Some(Parent::Suite)) => {
                self.close_case()
            }
            (Some(Parent::Suite), _) => self.close_suite(true),
            _ => {}
        }
    }
}

impl Reader {
    fn open_suite(&mut self, tag: &Tag) -> Step<Parent> {
        let [timestamp, name, file, tests, failures, errors] =
            tag.attributes(["timestamp", "name", "file", "tests", "failures", "errors"])?;
        if self.suite.producer == Producer::Unknown {
            self.suite.producer = tools::producer(tag)?;
        }
        // GoogleTest dates what never ran in 1970, so the latest time is the run's.
        let time = timestamp.and_then(|stamp| time_of(&stamp));
        let date = time.map(|time| time.date_naive());
        self.suite.date = self.suite.date.max(date.filter(|day| day.year() >= FIRST_LIKELY_YEAR));
        self.run.time = self.run.time.max(time);
        self.in_viewers_suite = false;
        self.end_stretch();
        let [tests, failures, errors] =
            [tests, failures, errors].map(|count| count?.trim().parse::<usize>().ok());
        self.headers.push(Header {
            name: file.or(name).unwrap_or_default().into(),
            tests,
            claims_failures: failures.max(errors) > Some(0),
            before: self.counts,
            output: String::new(),
        });
        Ok(Parent::Suite)
    }

    /// Standard error starts on a line of its own.
    fn open_output(&mut self) -> Parent {
        let own = self.case.as_mut().map(|(.., case)| &mut case.output);
        let output = own.or(self.headers.last_mut().map(|header| &mut header.output));
        if let Some(output) = output.filter(|text| !text.is_empty() && !text.ends_with('\n')) {
            output.push('\n');
        }
        Parent::Output
    }

    fn end_stretch(&mut self) {
        let name = self.headers.last().map(|header| header.name.clone()).unwrap_or_default();
        self.cases.end_stretch(name, self.suite.producer == tools::PYTEST);
    }

    fn take_suite(&mut self) -> SuiteRun {
        take(&mut self.cases).finish(&mut self.suite);
        take(&mut self.suite)
    }

    /// `is_whole` says whether the report has its end tag.
    fn close_suite(&mut self, is_whole: bool) {
        self.in_viewers_suite = false;
        self.give_output_to_only_case();
        self.cases.settle_attempts(self.headers.last().and_then(|header| header.tests), is_whole);
        self.end_stretch();
        if let Some(Header { name, claims_failures: true, before, .. }) = self.headers.pop()
            && is_whole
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
        if let (Some(mut case), Some(header), Some((id, result))) =
            (self.silent_case.take(), self.headers.last(), self.cases.results.last_mut())
            && self.counts.cases - header.before.cases == 1
            && !header.output.is_empty()
        {
            case.output = dialect::without_bazel_header(&header.output).to_owned();
            if let Reading::Final(outcome) = case.read(&id.classname, &id.name) {
                result.outcome = outcome;
            }
        }
    }

    fn read_property(&mut self, tag: &Tag) -> Step<Parent> {
        let [Some(name), Some(value)] = tag.attributes(["name", "value"])? else {
            return Ok(Parent::Other);
        };
        let value = match &*name {
            property::SUITE => secrets::hide_name(&value).into_owned(),
            property::PLAN | property::FINGERPRINT | property::RUN_ID => value.into_owned(),
            _ if self.is_ours => secrets::hide_value(&name, &value),
            _ => value.into_owned(),
        };
        match &*name {
            property::FORMAT if value == property::FOR_VIEWERS => {
                (self.in_viewers_suite, self.has_viewers_suite) = (true, true);
            }
            property::FORMAT if value != property::VERSION => {
                return Err(Stop::Refused("a newer harness wrote this report".into()));
            }
            property::FORMAT => {
                self.option_words.clear();
                (self.is_ours, self.suite.producer) =
                    (true, Producer::Harness { options: Box::default() });
            }
            _ if !self.is_ours => {}
            property::SUITE => self.suite.name = Some(value),
            property::FULLY_LISTED => self.suite.fully_listed = value == "true",
            property::MINIMUM => {
                self.suite.minimum =
                    value.parse().map_err(|_| Stop::Broken("the minimum is not a number".into()))?
            }
            property::RUN_ID => self.run.id = Some(value),
            property::SHARD => {
                let broken = |error: Error| Stop::Broken(error.to_string());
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

    fn read_case_property(&mut self, tag: &Tag) -> Step<Parent> {
        let ([Some(name), Some(value)], Some((id, _, case))) =
            (tag.attributes(["name", "value"])?, &mut self.case)
        else {
            return Ok(Parent::Other);
        };
        match &*name {
            property::OUTPUT_BYTES => {
                case.output_bytes = value.parse::<u32>().unwrap_or(u32::MAX).into();
            }
            property::ID if self.is_ours => {
                let damaged = |_| Stop::Broken(format!("a {name} is damaged"));
                *id = Some(serde_json::from_str(&value).map_err(damaged)?);
            }
            _ => case.properties.push((secrets::hide(&name), secrets::hide_value(&name, &value))),
        }
        Ok(Parent::Other)
    }

    fn open_case(&mut self, tag: &Tag) -> Step<Parent> {
        let [classname, name, time, status, result, timestamp] =
            tag.attributes(["classname", "name", "time", "status", "result", "timestamp"])?;
        let classname = classname.unwrap_or_default();
        if *self.last_classname != *classname {
            if self.suite.producer == Producer::Unknown && classname.ends_with(".global") {
                self.suite.producer = tools::CATCH2;
            }
            // Each name in the set has been masked.
            self.last_classname = match self.classnames.get(&*classname) {
                Some(known) => known.clone(),
                None => share(&mut self.classnames, secrets::hide_name(&classname).into()),
            };
        }
        let id =
            name.map(|name| TestId { classname: self.last_classname.clone(), name: name.into() });
        let status = Status::of(status.as_deref(), result.as_deref(), timestamp.as_deref());
        let case = Case { status, ..Case::default() };
        self.case = Some((id, time.map_or(0.0, |time| dialect::seconds(&time)), case));
        Ok(Parent::Case)
    }

    fn open_child(&mut self, tag: &Tag, element: Element) -> Step<Parent> {
        let [kind, message] = tag
            .attributes(["type", "message"])?
            .map(|value| value.unwrap_or_default().into_owned());
        let child = Child {
            element,
            passed_later: tag.name().starts_with("flaky"),
            may_pass_later: tag.name() == "rerun",
            kind,
            message,
            text: String::new(),
        };
        self.case.as_mut().expect("inside a case").2.children.push(child);
        Ok(Parent::Child)
    }

    fn close_case(&mut self) {
        let Some((id, seconds, mut case)) = self.case.take() else { return };
        self.has_raw_case |= !self.in_viewers_suite;
        self.counts.cases += 1;
        let is_named = id.is_some();
        let id = id.unwrap_or_else(|| TestId::new("", ""));
        if !case.properties.is_empty() {
            self.cases.add_properties(id.clone(), take(&mut case.properties));
        }
        let mut outcome = match case.read(&id.classname, &id.name) {
            Reading::Attempt(attempt) => {
                self.counts.failing += 1;
                return self.cases.add_attempt(id, attempt);
            }
            Reading::Unknown(word) => {
                self.fault.get_or_insert_with(|| format!("{id} has the unknown status {word:?}"));
                Outcome::NotRun
            }
            Reading::Final(outcome) => outcome,
        };
        self.counts.failing += usize::from(outcome.failure().is_some());
        if dialect::is_internal_error(&id.classname, &id.name) && !self.is_ours {
            self.fault = Some("pytest stopped with an internal error".into());
        }
        let output_bytes = case.output_bytes;
        if let Outcome::Failed(failure) = &mut outcome {
            self.hides_tests |=
                dialect::is_shared_setup(&self.suite.producer, &id.classname, &id.name);
            if failure.kind == Kind::Crash && self.suite.producer == tools::CATCH2 {
                self.fault = Some("Catch2 crashed, and the tests after that are missing".into());
            } else if case.ends_doctest() && !self.is_ours {
                self.fault = Some("doctest crashed, and the tests after that are missing".into());
            }
            *failure = share(&mut self.failures, failure.clone());
            let before = self.headers.last().map(|header| header.before.cases);
            if before == Some(self.counts.cases - 1) && case.output.trim().is_empty() {
                self.silent_case = Some(case);
            }
        } else if !is_named {
            self.fault = Some("the run was interrupted: a test has no name".into());
            return;
        }
        self.cases.add(id, TestResult { outcome, seconds, output_bytes });
    }

    fn finish(mut self) -> Run {
        self.close_suite(false);
        self.run.time = self.run.id.as_deref().and_then(time_of).or(self.run.time);
        if !self.cases.results.is_empty() {
            self.run.has_every_suite |= self.run.suites.is_empty();
            let suite = self.take_suite();
            self.run.suites.push(SuiteRun { fully_listed: !self.hides_tests, ..suite });
        }
        self.run
    }
}

/// An equal value that is in memory already, or else `value`.
fn share<T: Hash + Eq + ?Sized>(known: &mut foldhash::HashSet<Arc<T>>, value: Arc<T>) -> Arc<T> {
    if let Some(equal) = known.get(&value) {
        return equal.clone();
    } else if known.len() < SHARED {
        known.insert(value.clone());
    }
    value
}

/// A time without a zone is taken as UTC.
fn time_of(timestamp: &str) -> Option<DateTime<Utc>> {
    let zoned = DateTime::parse_from_rfc3339(timestamp).ok().map(|time| time.to_utc());
    let plain = || timestamp.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok();
    let day = || timestamp.get(..10)?.parse::<NaiveDate>().ok().map(NaiveDateTime::from);
    let time = zoned.or_else(|| Some(plain().or_else(day)?.and_utc()))?;
    // Placeholders for "never", and the most common dates of clocks that were never set.
    (time.year() > 2000).then_some(time)
}
