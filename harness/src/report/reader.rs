//! A streaming reader of JUnit XML. It counts the cases, since the totals in headers are often
//! wrong, and it keeps what it has read of a report that breaks off.

use std::collections::HashMap;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use super::dialect::{self, Case, Child, Element, Reading};
use super::writer::property;
use super::xml::{self, Tag, Visitor};
use crate::error::{At, Error, Result};
use crate::model::{Failure, Kind, LeftOut, Outcome, Run, SuiteRun, TestId, TestResult};

const DEEPEST: usize = 256;
/// Of a case's output, only the end is kept.
const OUTPUT_BYTES: usize = 64 << 10;

/// The inner error is the root element of XML that is no JUnit report.
pub fn read(path: &Path) -> Result<std::result::Result<Run, String>> {
    let file = std::fs::File::open(path).at(path)?;
    let mut reader = Reader::default();
    let broken =
        xml::visit(BufReader::with_capacity(1 << 16, crate::text::decoded(file)), &mut reader)
            .err();
    let place = path.display();
    match reader.refusal.take() {
        Some(Refusal::NotXml) => return Err(Error(format!("{place}: this is not XML"))),
        Some(Refusal::OtherRoot(root)) => return Ok(Err(root)),
        Some(Refusal::Newer) => {
            return Err(Error(format!("{place}: a newer harness wrote this report")));
        }
        None => {}
    }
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

enum Refusal {
    NotXml,
    OtherRoot(String),
    Newer,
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
    refusal: Option<Refusal>,
    fault: Option<String>,
    run: Run,
    /// All the cases of another tool's report, or of one `<testsuite>` of ours.
    suite: SuiteRun,
    is_ours: bool,
    is_pytest: bool,
    /// Where the current `<testsuite>`'s results start. Retries do not reach across suites.
    first_in_element: usize,
    case: Option<(Option<TestId>, f64, Case)>,
    last_classname: Arc<str>,
    attempts: HashMap<TestId, Box<Failure>>,
}

impl Visitor for Reader {
    fn open(&mut self, tag: &Tag) -> std::result::Result<(), String> {
        let name = tag.name();
        if self.stack.is_empty() && !self.has_root && !matches!(name, "testsuites" | "testsuite") {
            self.refusal = Some(Refusal::OtherRoot(name.to_owned()));
            return Err("not a report".into());
        }
        if self.stack.len() >= DEEPEST {
            return Err(format!("elements are nested more than {DEEPEST} deep"));
        }
        self.has_root = true;
        let place = match (self.stack.last(), name, Element::named(name)) {
            (Some(Place::Case), "system-out" | "system-err", _) => Place::Output,
            (Some(Place::Case), _, Some(element)) => self.open_child(tag, element)?,
            // A failure of a suite as a whole is read as a case without a name.
            (Some(Place::Suite), _, Some(element @ (Element::Failure | Element::Error))) => {
                self.case = Some((Some(TestId::new("", "")), 0.0, Case::default()));
                self.open_child(tag, element)?
            }
            (Some(Place::Child), "stackTrace", _) => Place::Child,
            (_, "testcase", _) if self.case.is_some() => {
                return Err("a testcase is inside another".into());
            }
            _ if self.case.is_some() => Place::Other,
            (_, "testcase", _) => self.open_case(tag)?,
            (_, "testsuites" | "testsuite", _) => self.open_suite(tag)?,
            (_, "property", _) => self.read_property(tag)?,
            _ => Place::Other,
        };
        self.stack.push(place);
        Ok(())
    }

    fn text(&mut self, text: &str) -> std::result::Result<(), String> {
        match (self.stack.last(), &mut self.case) {
            (None, _) if !self.has_root && !text.trim().is_empty() => {
                self.refusal = Some(Refusal::NotXml);
                return Err("not XML".into());
            }
            (Some(Place::Child), Some((.., case))) => {
                case.children.last_mut().into_iter().for_each(|child| child.text.push_str(text))
            }
            (Some(Place::Output), Some((.., case))) => {
                case.output.push_str(text);
                if case.output.len() > 2 * OUTPUT_BYTES {
                    let cut = (case.output.len() - OUTPUT_BYTES..)
                        .find(|cut| case.output.is_char_boundary(*cut));
                    case.output.drain(..cut.unwrap_or(0));
                }
            }
            _ => {}
        }
        Ok(())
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
    fn open_suite(&mut self, tag: &Tag) -> std::result::Result<Place, String> {
        let [name, timestamp] = tag.attributes(["name", "timestamp"])?;
        self.is_pytest |= name.is_some_and(|name| name == "pytest" || name == "pytest tests");
        // GoogleTest dates what never ran in 1970, so the latest date is the run's.
        self.suite.date = self.suite.date.max(timestamp.and_then(|stamp| day_of(&stamp)));
        self.first_in_element = self.suite.results.len();
        Ok(Place::Suite)
    }

    fn close_suite(&mut self) {
        for (id, failure) in self.attempts.drain() {
            self.suite.add(id, TestResult { outcome: Outcome::Failed(failure), seconds: 0.0 });
        }
        if std::mem::take(&mut self.is_ours) {
            let suite = std::mem::take(&mut self.suite);
            self.run.suites.extend(suite.name.is_some().then_some(suite));
        }
    }

    fn read_property(&mut self, tag: &Tag) -> std::result::Result<Place, String> {
        let [Some(name), Some(value)] = tag.attributes(["name", "value"])? else {
            return Ok(Place::Other);
        };
        let value = value.into_owned();
        match &*name {
            property::FORMAT if value != property::VERSION => {
                self.refusal = Some(Refusal::Newer);
                return Err("newer".into());
            }
            property::FORMAT => self.is_ours = true,
            _ if !self.is_ours => {}
            property::SUITE => self.suite.name = Some(value),
            property::FULLY_LISTED => self.suite.fully_listed = value == "true",
            property::MINIMUM => {
                self.suite.minimum = value.parse().map_err(|_| "the minimum is not a number")?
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

    fn open_case(&mut self, tag: &Tag) -> std::result::Result<Place, String> {
        let [classname, name, time, status, result] =
            tag.attributes(["classname", "name", "time", "status", "result"])?;
        let classname = classname.unwrap_or_default();
        if *self.last_classname != *classname {
            self.last_classname = classname.into();
        }
        let id =
            name.map(|name| TestId { classname: self.last_classname.clone(), name: name.into() });
        let status =
            result.filter(|result| result == "skipped").or(status).filter(|status| status != "run");
        let case = Case { status: status.unwrap_or_default().into_owned(), ..Case::default() };
        self.case = Some((id, time.map_or(0.0, |time| dialect::seconds(&time)), case));
        Ok(Place::Case)
    }

    fn open_child(&mut self, tag: &Tag, element: Element) -> std::result::Result<Place, String> {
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
        let is_named = id.is_some();
        let id = id.unwrap_or_else(|| TestId::new("", ""));
        let outcome = match case.read(&id.classname, &id.name) {
            Reading::Attempt(failure) => return drop(self.attempts.insert(id, failure)),
            Reading::Final(outcome) => outcome,
        };
        if dialect::is_internal_error(&id.classname, &id.name) && !self.is_ours {
            self.fault = Some("pytest stopped with an internal error".into());
        }
        if !is_named && !outcome.is_failure() {
            self.fault = Some("the run was interrupted: a test has no name".into());
            return;
        }
        let earlier_attempt =
            if self.attempts.is_empty() { None } else { self.attempts.remove(&id) };
        let outcome = match (outcome, earlier_attempt) {
            (Outcome::Passed, Some(failure)) => Outcome::Flaky(failure),
            (Outcome::Passed, None) if self.follows_hidden_attempt(&id) => {
                Outcome::Flaky(Failure::new(Kind::Failure, "an earlier attempt failed", ""))
            }
            // Failing and then skipping is not passing.
            (Outcome::Skipped(_), Some(failure)) => Outcome::Failed(failure),
            (outcome, _) => outcome,
        };
        self.suite.add(id, TestResult { outcome, seconds });
    }

    /// pytest writes each failed attempt before the last as if it had passed.
    fn follows_hidden_attempt(&self, id: &TestId) -> bool {
        self.is_pytest
            && self
                .suite
                .results
                .get_index_of(id)
                .is_some_and(|index| index >= self.first_in_element)
    }

    fn finish(mut self) -> Run {
        self.close_suite();
        if !self.suite.results.is_empty() {
            self.run.has_every_suite |= self.run.suites.is_empty();
            self.run.suites.push(SuiteRun { fully_listed: true, ..self.suite });
        }
        self.run
    }
}

/// The day in UTC. A time without a zone is taken as UTC.
fn day_of(timestamp: &str) -> Option<chrono::NaiveDate> {
    let zoned =
        chrono::DateTime::parse_from_rfc3339(timestamp).map(|time| time.to_utc().date_naive());
    let day = zoned.ok().or_else(|| timestamp.get(..10)?.parse().ok())?;
    // Placeholders for "never" would revive every expired entry.
    (chrono::Datelike::year(&day) >= 2000).then_some(day)
}
