//! A streaming reader of JUnit XML. It counts the cases, since the totals in headers are often
//! wrong, and it keeps what it has read of a report that breaks off.

use std::hash::Hash;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Utc};
use indexmap::IndexMap;

use super::dialect::{self, Case, Child, Element, Reading};
use super::limits::ELEMENT_DEPTH;
use super::writer::property;
use super::xml::{self, Stop, Tag, Visitor};
use crate::error::{At, Result};
use crate::model::{
    Failure, Kind, LeftOut, Outcome, Producer, Run, SuiteRun, TestId, TestResult, merge_repeats,
};

/// Of a case's output, only the end is kept.
const OUTPUT_BYTES: usize = 64 << 10;
/// Of a failure's text, this much of the start and at least this much of the end is kept.
const TEXT_BYTES: usize = 512 << 10;

/// Of classnames and of failures, how many are remembered for sharing.
const SHARED: usize = 1 << 14;

type Step<T> = std::result::Result<T, Stop>;

/// XML that holds no raw results.
pub enum NoRun {
    /// Of another kind, with this root.
    Foreign(String),
    ForViewers,
}

pub fn read(input: impl Read, path: &Path) -> Result<std::result::Result<Run, NoRun>> {
    let mut reader = Reader::default();
    let text = BufReader::with_capacity(1 << 16, crate::text::decoded(input));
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
        run.problems.push(format!("{place}: {fault}"));
        run.suites.iter_mut().for_each(|suite| suite.fully_listed = false);
    }
    Ok(Ok(run))
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Suite,
    Case,
    Child,
    Output,
    Other,
}

#[derive(Default)]
struct Reader {
    stack: Vec<Place>,
    has_root: bool,

    fault: Option<String>,
    run: Run,
    /// All the cases of another tool's report, or of one `<testsuite>` of ours.
    suite: SuiteRun,
    is_ours: bool,
    hides_tests: bool,

    in_viewers_suite: bool,
    has_viewers_suite: bool,
    has_raw_case: bool,

    /// Where the results since the last `<testsuite>` tag start. Retries do not reach across one.
    stretch_start: usize,
    /// Whether results stand before those.
    has_earlier_stretch: bool,
    case: Option<(Option<TestId>, f64, Case)>,
    /// The tests of a class share its name.
    classnames: foldhash::HashSet<Arc<str>>,
    last_classname: Arc<str>,
    /// A broken fixture fails any number of tests with the same text.
    failures: foldhash::HashSet<Arc<Failure>>,
    attempts: IndexMap<TestId, Arc<Failure>>,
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
            (Some(Place::Case | Place::Suite), "system-out" | "system-err", _) => Place::Output,
            (Some(Place::Case), _, Some(element)) => self.open_child(tag, element)?,
            // A failure of a suite as a whole is read as a case without a name.
            (Some(Place::Suite), _, Some(element @ (Element::Failure | Element::Error))) => {
                self.case = Some((Some(TestId::new("", "")), 0.0, Case::default()));
                self.open_child(tag, element)?
            }
            (Some(Place::Child), "stackTrace", _) => Place::Child,
            (_, "testcase", _) if self.case.is_some() => {
                return Err(Stop::Broken("a testcase is inside another".into()));
            }
            (_, "property", _) if self.case.is_some() => self.read_case_property(tag)?,
            _ if self.case.is_some() => Place::Other,
            (_, "testcase", _) => self.open_case(tag)?,
            (_, "testsuites" | "testsuite", _) => self.open_suite(tag)?,
            (_, "property", _) => self.read_property(tag)?,
            _ => Place::Other,
        };
        self.stack.push(place);
        Ok(())
    }

    fn text(&mut self, text: &str) -> Step<()> {
        match (self.stack.last(), &mut self.case) {
            (None, _) if !self.has_root && !text.trim().is_empty() => {
                return Err(Stop::Refused("this is not XML".into()));
            }
            (Some(Place::Child), Some((.., case))) => {
                if let Some(child) = case.children.last_mut() {
                    append(&mut child.text, text, TEXT_BYTES, TEXT_BYTES);
                }
            }
            (Some(Place::Output), Some((.., case))) => {
                case.output_bytes += text.len() as u64;
                append(&mut case.output, text, 0, OUTPUT_BYTES);
            }
            (Some(Place::Output), None) => self.suite.output_bytes += text.len() as u64,
            _ => {}
        }
        Ok(())
    }

    fn unexpanded(&mut self, reference: &str) -> Step<()> {
        if matches!(self.stack.last(), Some(Place::Suite | Place::Case)) {
            self.fault = Some("it has an entity in place of results, and none is expanded".into());
        }
        self.text(reference)
    }

    fn close(&mut self) {
        match (self.stack.pop(), self.stack.last()) {
            (Some(Place::Case), _) | (Some(Place::Child), Some(Place::Suite)) => self.close_case(),
            (Some(Place::Suite), _) => self.close_suite(),
            _ => {}
        }
    }
}

impl Reader {
    fn open_suite(&mut self, tag: &Tag) -> Step<Place> {
        let [timestamp] = tag.attributes(["timestamp"])?;
        if self.suite.producer == Producer::Unknown {
            self.suite.producer = dialect::producer(tag)?;
        }
        // GoogleTest dates what never ran in 1970, so the latest time is the run's.
        let time = timestamp.and_then(|stamp| time_of(&stamp));
        self.suite.date = self.suite.date.max(time.map(|time| time.date_naive()));
        self.run.time = self.run.time.max(time);
        self.in_viewers_suite = false;
        self.end_stretch();
        Ok(Place::Suite)
    }

    fn end_stretch(&mut self) {
        let is_pytest = self.suite.producer == Producer::Pytest;
        self.has_earlier_stretch |= (1..self.suite.results.len()).contains(&self.stretch_start);
        merge_repeats(&mut self.suite.results, self.stretch_start, |first, mut later| {
            // pytest writes each failed attempt before the last as if it had passed.
            if is_pytest && later.outcome == Outcome::Passed {
                later.outcome = Outcome::after_unreported_failure();
            }
            first.absorb(later);
        });
        self.stretch_start = self.suite.results.len();
    }

    fn take_suite(&mut self) -> SuiteRun {
        if std::mem::take(&mut self.has_earlier_stretch) {
            merge_repeats(&mut self.suite.results, 0, TestResult::absorb);
        }
        self.stretch_start = 0;
        std::mem::take(&mut self.suite)
    }

    fn close_suite(&mut self) {
        self.in_viewers_suite = false;
        let unfinished = self.attempts.drain(..);
        self.suite.results.extend(
            unfinished.map(|(id, failure)| (id, TestResult::new(Outcome::Failed(failure), 0.0))),
        );
        self.end_stretch();
        if std::mem::take(&mut self.is_ours) {
            let suite = self.take_suite();
            self.run.suites.extend(suite.name.is_some().then_some(suite));
        }
    }

    fn read_property(&mut self, tag: &Tag) -> Step<Place> {
        let [Some(name), Some(value)] = tag.attributes(["name", "value"])? else {
            return Ok(Place::Other);
        };
        let value = value.into_owned();
        match &*name {
            property::FORMAT if value == property::FOR_VIEWERS => {
                (self.in_viewers_suite, self.has_viewers_suite) = (true, true);
            }
            property::FORMAT if value != property::VERSION => {
                return Err(Stop::Refused("a newer harness wrote this report".into()));
            }
            property::FORMAT => {
                (self.is_ours, self.suite.producer) =
                    (true, Producer::Harness { options: Vec::new() });
            }
            _ if !self.is_ours => {}
            property::SUITE => self.suite.name = Some(value),
            property::FULLY_LISTED => self.suite.fully_listed = value == "true",
            property::MINIMUM => {
                self.suite.minimum =
                    value.parse().map_err(|_| Stop::Broken("the minimum is not a number".into()))?
            }
            property::RUN_ID => self.run.id = Some(value),
            property::SHARD => self.run.shard = Some(value.parse().map_err(Stop::Broken)?),
            property::PLAN => self.run.plan = Some(value),
            property::FINGERPRINT => self.suite.fingerprint = Some(value),
            property::OPTION => {
                if let Producer::Harness { options } = &mut self.suite.producer {
                    options.push(value);
                }
            }
            property::SUITE_PROBLEM => self.suite.problems.push(value),
            property::RUN_PROBLEM => self.run.problems.push(value),
            property::EVERY_SUITE => self.run.has_every_suite = value == "true",
            _ => {
                if let Some(fact) = name.strip_prefix(property::FACT) {
                    self.suite.facts.insert(fact.to_owned(), value);
                } else if let Some(suite) = name.strip_prefix(property::LEFT_OUT) {
                    self.run.left_out.push(LeftOut { suite: suite.to_owned(), reason: value });
                }
            }
        }
        Ok(Place::Other)
    }

    fn read_case_property(&mut self, tag: &Tag) -> Step<Place> {
        if let ([Some(name), Some(value)], Some((.., case))) =
            (tag.attributes(["name", "value"])?, &mut self.case)
            && name == property::OUTPUT_BYTES
        {
            case.output_bytes = value.parse::<u32>().unwrap_or(u32::MAX).into();
        }
        Ok(Place::Other)
    }

    fn open_case(&mut self, tag: &Tag) -> Step<Place> {
        let [classname, name, time, status, result] =
            tag.attributes(["classname", "name", "time", "status", "result"])?;
        let classname = classname.unwrap_or_default();
        if *self.last_classname != *classname {
            if self.suite.producer == Producer::Unknown && classname.ends_with(".global") {
                self.suite.producer = Producer::Catch2;
            }
            self.last_classname = share(&mut self.classnames, classname.into());
        }
        let id =
            name.map(|name| TestId { classname: self.last_classname.clone(), name: name.into() });
        let status =
            result.filter(|result| result == "skipped").or(status).filter(|status| status != "run");
        let case = Case { status: status.unwrap_or_default().into_owned(), ..Case::default() };
        self.case = Some((id, time.map_or(0.0, |time| dialect::seconds(&time)), case));
        Ok(Place::Case)
    }

    fn open_child(&mut self, tag: &Tag, element: Element) -> Step<Place> {
        let [kind, message] = tag
            .attributes(["type", "message"])?
            .map(|value| value.unwrap_or_default().into_owned());
        let child = Child {
            element,
            passed_later: tag.name().starts_with("flaky"),
            kind,
            message,
            text: String::new(),
        };
        self.case.as_mut().expect("inside a case").2.children.push(child);
        Ok(Place::Child)
    }

    fn close_case(&mut self) {
        let Some((id, seconds, case)) = self.case.take() else { return };
        self.has_raw_case |= !self.in_viewers_suite;
        let is_named = id.is_some();
        let id = id.unwrap_or_else(|| TestId::new("", ""));
        let outcome = match case.read(&id.classname, &id.name) {
            Reading::Attempt(failure) => return drop(self.attempts.insert(id, failure)),
            Reading::Final(outcome) => outcome,
        };
        if dialect::is_internal_error(&id.classname, &id.name) && !self.is_ours {
            self.fault = Some("pytest stopped with an internal error".into());
        }
        if let Outcome::Failed(failure) = &outcome {
            self.hides_tests |=
                dialect::is_shared_setup(&self.suite.producer, &id.classname, &id.name);
            if failure.kind == Kind::Crash && self.suite.producer == Producer::Catch2 {
                self.fault = Some("Catch2 crashed, and the tests after that are missing".into());
            }
        }
        if !is_named && !outcome.is_failure() {
            self.fault = Some("the run was interrupted: a test has no name".into());
            return;
        }
        let earlier_attempt =
            if self.attempts.is_empty() { None } else { self.attempts.swap_remove(&id) };
        let outcome = match (outcome, earlier_attempt) {
            (Outcome::Passed, Some(failure)) => Outcome::Flaky(failure),
            // Failing and then skipping is not passing.
            (Outcome::Skipped(_), Some(failure)) => Outcome::Failed(failure),
            (Outcome::Failed(failure), _) => Outcome::Failed(share(&mut self.failures, failure)),
            (outcome, _) => outcome,
        };
        self.suite
            .results
            .push((id, TestResult { outcome, seconds, output_bytes: case.output_bytes }));
    }

    fn finish(mut self) -> Run {
        self.close_suite();
        self.run.time = self.run.id.as_deref().and_then(time_of).or(self.run.time);
        if !self.suite.results.is_empty() {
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

/// Adds `text`, and cuts out the middle of what grows too long.
fn append(kept: &mut String, text: &str, head: usize, tail: usize) {
    kept.push_str(text);
    if kept.len() > head + 2 * tail {
        let boundary = |from| (from..).find(|at| kept.is_char_boundary(*at)).unwrap_or(from);
        let cut = boundary(head)..boundary(kept.len() - tail);
        kept.drain(cut);
    }
}

/// A time without a zone is taken as UTC.
fn time_of(timestamp: &str) -> Option<DateTime<Utc>> {
    let zoned = DateTime::parse_from_rfc3339(timestamp).ok().map(|time| time.to_utc());
    let plain = || timestamp.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok();
    let day = || timestamp.get(..10)?.parse::<NaiveDate>().ok().map(NaiveDateTime::from);
    let time = zoned.or_else(|| Some(plain().or_else(day)?.and_utc()))?;
    // Placeholders for "never" would revive every expired entry.
    (time.year() >= 2000).then_some(time)
}
