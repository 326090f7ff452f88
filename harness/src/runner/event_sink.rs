//! Collects the events of all threads, masks their secrets, and writes them to the record.

use std::borrow::Cow;
use std::sync::Mutex;

use super::progress::Progress;
use crate::store::record::{Event, ResultEvent, Writer};
use crate::supervisor::cancel;
use crate::sync::Locked;
use harness_triage::model::{Detail, Gap, TestId, TestResult};
use harness_triage::secrets;

enum Destination {
    /// Holds events until a record is opened. A refused resume or a listing opens none.
    Buffer(Vec<Event>),
    Record(Writer),
}

pub struct EventSink {
    destination: Mutex<Destination>,
    pub progress: Progress,
}

impl EventSink {
    pub fn new(progress: Progress) -> Self {
        Self { destination: Mutex::new(Destination::Buffer(Vec::new())), progress }
    }

    /// Writes `first` and the buffered events to `record`. Later events are written at once.
    pub fn open(&self, record: Writer, first: Event) {
        let buffered = self.take_buffered();
        *self.destination.locked() = Destination::Record(record);
        std::iter::once(first).chain(buffered).for_each(|event| self.write(event));
    }

    pub fn take_buffered(&self) -> Vec<Event> {
        match &mut *self.destination.locked() {
            Destination::Buffer(events) => std::mem::take(events),
            Destination::Record(_) => Vec::new(),
        }
    }

    /// Cancels the run if the event cannot be recorded.
    pub fn write(&self, event: Event) {
        let line = serde_json::to_vec(&event).expect("events have only text keys");
        let masked = match secrets::mask_in_json(&line) {
            Cow::Borrowed(_) => Ok(event),
            Cow::Owned(masked) => serde_json::from_slice(&masked),
        };
        let Ok(event) = masked else {
            return cancel::request("a secret is among the record's own words".into());
        };
        match &mut *self.destination.locked() {
            Destination::Buffer(events) => events.push(event),
            Destination::Record(record) => {
                record.write(&event).unwrap_or_else(|error| cancel::request(error.to_string()))
            }
        }
    }

    pub fn result(&self, suite: &str, id: &TestId, result: &TestResult, detail: Detail) {
        self.write(Event::Result(ResultEvent::new(suite, id, result, detail)));
    }

    /// Records a gap that casts doubt on recorded results.
    pub fn problem(&self, suite: Option<&str>, gap: impl Into<Gap>) {
        self.gap(suite, gap.into(), false);
    }

    /// Records a gap that kept tests from running. A resumed run drops it, unless it recurs.
    pub fn transient_problem(&self, suite: Option<&str>, gap: impl Into<Gap>) {
        self.gap(suite, gap.into(), true);
    }

    fn gap(&self, suite: Option<&str>, gap: Gap, temporary: bool) {
        let headline = gap.message.lines().next().unwrap_or_default();
        self.progress.line(&format!("{}: {headline}", suite.unwrap_or("harness")));
        self.write(Event::problem(suite, gap, temporary));
    }

    pub fn warn(&self, suite: &str, text: String) {
        self.write(Event::Warning { suite: suite.to_owned(), text });
    }
}
