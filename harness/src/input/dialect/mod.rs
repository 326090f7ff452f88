//! Interprets a `<testcase>`, with each tool's quirks. `input/mod.rs` says how to add a tool.

pub mod tools;

use std::sync::{Arc, LazyLock};

use regex::Regex;

use super::xml::{ParseResult, Tag};
use crate::store::junit::{BLOCKED, INEXCUSABLE, NOT_RUN};
use harness_triage::model::{COLLECTION_FAILURE, Detail, Failure, Kind, Outcome, Producer, TestId};
use harness_triage::signature::{add_output, first_statement};

/// Jest's class for a file that it could not load, or whose worker died.
const JEST_SUITE_ERROR: &str = "Test suite failed to run";

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Failure,
    Error,
    Skipped,
    /// A failed attempt before the last.
    Retry,
}

impl Element {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "failure" => Some(Self::Failure),
            "error" => Some(Self::Error),
            "skipped" => Some(Self::Skipped),
            "rerun" | "rerunFailure" | "rerunError" | "flakyFailure" | "flakyError" => {
                Some(Self::Retry)
            }
            _ => None,
        }
    }
}

pub struct Child {
    element: Element,
    /// A `<flakyFailure>` or `<flakyError>` says that a later attempt passed.
    passed_later: bool,
    /// A `<rerun>` does not say whether a later attempt passed.
    may_pass_later: bool,
    kind: String,
    message: String,
    pub text: String,
}

#[derive(Default)]
pub struct Case {
    /// `None` if the `<testcase>` has no `name`.
    pub id: Option<TestId>,
    pub seconds: f64,
    pub status: Status,
    pub children: Vec<Child>,
    pub output: String,
    pub output_bytes: u64,
    pub detail: Option<Box<Detail>>,
}

/// A case's `status` and `result` attributes. If they disagree, the later variant here wins.
#[derive(Clone, Default, PartialEq, PartialOrd)]
pub enum Status {
    #[default]
    Passed,
    Flaky,
    Skipped,
    /// Disabled, or in CTest's reports also unable to start.
    NotRun,
    NeverReached,
    Unknown(String),
    Failed(Kind),
}

impl Status {
    pub fn of(status: Option<&str>, result: Option<&str>, timestamp: Option<&str>) -> Self {
        // If a global set-up kept a test from running, GoogleTest writes it as completed at the
        // Unix epoch, in local time.
        let is_epoch = |time: &str| {
            (time.starts_with("1970-01-01T") || time.starts_with("1969-12-31T"))
                && matches!(time.get(16..), Some(":00" | ":00.000"))
        };
        if result == Some("completed") && timestamp.is_some_and(is_epoch) {
            return Self::NeverReached;
        }
        let [status, result] = [status, result].map(|word| word.map_or(Self::Passed, Self::named));
        if result > status { result } else { status }
    }

    fn named(word: &str) -> Self {
        if matches!(word, "run" | "completed") {
            return Self::Passed;
        }
        match &*word.to_ascii_lowercase().replace([' ', '_', '-'], "") {
            "" | "run" | "completed" | "pass" | "passed" | "ok" | "success" | "successful"
            | "succeeded" => Self::Passed,
            "flaky" => Self::Flaky,
            "skip" | "skipped" | "disabled" | "suppressed" | "ignored" | "pending" | "xfail" => {
                Self::Skipped
            }
            "notrun" => Self::NotRun,
            "fail" | "failed" | "failure" | "error" | "errored" | "broken" => {
                Self::Failed(Kind::Failure)
            }
            "timeout" | "timedout" => Self::Failed(Kind::Timeout),
            "crash" | "crashed" => Self::Failed(Kind::Crash),
            _ => Self::Unknown(word.to_owned()),
        }
    }
}

pub enum CaseResult {
    Final(Outcome),
    Attempt(Attempt),
    /// The case has only this status word, which is not recognised.
    Unknown(String),
}

/// A failed attempt. The final attempt is in a later `<testcase>`, unless the report is truncated.
pub struct Attempt {
    pub failure: Arc<Failure>,
    /// Older pytest plug-ins keep all attempts in one `<testcase>`, and write nothing for a pass.
    pub may_have_passed: bool,
}

pub fn failure_kind(default_kind: Kind, kind: &str, message: &str) -> Kind {
    static TIMEOUT: LazyLock<Regex> = LazyLock::new(|| {
        let runners = [
            "^Timeout$",
            "Failed: Timeout [(>]",
            r"^(RuntimeError: )?Process \d+ terminated or timed out",
            // JUnit 4 and 5
            r"^(test|execution|[^ ]+\(.*\)) (timed out after|exceeded timeout of) \d+ [a-z]+( by .*)?$",
            // Jest
            r#"^(Error: )?thrown: "Exceeded timeout of |Timeout - Async callback was not invoked"#,
        ];
        Regex::new(&runners.join("|")).expect("valid")
    });
    static CRASH: LazyLock<Regex> = LazyLock::new(|| {
        let ctest = "^(SEGFAULT|ILLEGAL|NUMERICAL|INTERRUPT|OTHER_FAULT|Subprocess (aborted|killed|terminated)|Bus error|SIG[A-Z]+)$";
        Regex::new(&format!(r"{ctest}|worker '[a-z0-9]+' crashed while running|^SIG[A-Z]+ - |^A jest worker process .* was terminated|^Jest worker encountered ")).expect("valid")
    });
    let headline = message.lines().next().unwrap_or("");
    // PyTorch asserts on a rank's exit code, which is negative if a signal killed the rank.
    let is_killed_rank = || {
        headline.ends_with("Scalars are not equal!")
            && message.contains("Expected exit code 0 but got -")
    };
    // deqp-runner writes `Crash` and `Timeout`.
    if let Some(ours) = Kind::named(kind) {
        ours
    } else if kind == "Timeout" || kind.starts_with("test timeout") || TIMEOUT.is_match(headline) {
        Kind::Timeout
    } else if kind == "Crash"
        || kind.starts_with("test abort")
        || CRASH.is_match(headline)
        || is_killed_rank()
    {
        Kind::Crash
    } else if kind == "execution failure" {
        Kind::NotStarted
    } else {
        default_kind
    }
}

/// PyTorch skips the rest of a class once one of its long-lived ranks has failed.
pub fn skip_outcome(reason: &str) -> Outcome {
    if reason.starts_with("Previous test failed") {
        Outcome::Blocked
    } else {
        Outcome::Skipped(reason.into())
    }
}

/// pytest sums up failed subtests as one more failure.
pub fn is_subtest_summary(message: &str) -> bool {
    message.starts_with("contains ") && message.trim_end_matches('s').ends_with(" failed subtest")
}

/// Whether the tool writes each failed attempt before the last one as a passed `<testcase>`.
pub fn writes_retries_as_passes(producer: &Producer) -> bool {
    *producer == tools::PYTEST
}

fn is_internal_error(classname: &str, name: &str) -> bool {
    (classname, name) == ("pytest", "internal")
}

/// Whether the case is a class's or module's set-up. If that fails, the report lacks its tests.
pub fn is_shared_setup(producer: &Producer, classname: &str, name: &str) -> bool {
    *producer == tools::SUREFIRE && classname == name
        || name == "initializationError"
        || name.starts_with("setUpClass (")
        || name.starts_with("setUpModule (")
}

/// A test's log without the lines that Bazel puts before it.
pub fn without_bazel_header(output: &str) -> &str {
    static HEADER: LazyLock<Regex> = LazyLock::new(|| {
        let log = r"exec \$\{PAGER.*\nExecuting tests from .*\n-+\n";
        Regex::new(&format!(r"^\s*(Generated test\.log .*\n)?({log})?")).expect("valid")
    });
    HEADER.find(output).map_or(output, |header| &output[header.end()..]).trim_end()
}

impl Child {
    pub fn new(tag: &Tag, element: Element) -> ParseResult<Self> {
        let values = tag.attributes(["type", "message"])?;
        let [kind, message] = values.map(|value| value.unwrap_or_default().into_owned());
        let (passed_later, may_pass_later) = (tag.name.starts_with("flaky"), tag.name == "rerun");
        Ok(Self { element, passed_later, may_pass_later, kind, message, text: String::new() })
    }

    /// Whether the text says only that the test failed, or how its process ended.
    fn lacks_cause(&self) -> bool {
        static GENERIC: LazyLock<Regex> = LazyLock::new(|| {
            let verdict = r"^(the )?(test |command |process )?(failed|failure|error|aborted|crashed|timed out|timeout)\W*$";
            let ending = r"(exit|return|error)(ed)?[ _]?(with )?(code|status|value)|exited with|non-?zero|signal:? (\d|SIG)|see (the )?(\w+ )?(log|output)";
            Regex::new(&format!("(?i-u:{ending})|(?i){verdict}")).expect("valid")
        });
        let text = self.text.trim();
        text.is_empty() || text.lines().nth(1).is_none() && GENERIC.is_match(text)
    }

    /// Whether this is doctest's report of a fatal signal or `std::terminate`.
    fn is_doctest_crash(&self) -> bool {
        let text = self.text.trim();
        self.message == "exception"
            && (text.starts_with("SIG") && text.contains(" - ") && text.ends_with(" signal")
                || text == "Terminate handler called")
    }

    fn failure(&self, output: &str) -> Arc<Failure> {
        let plain = match self.element {
            _ if self.is_doctest_crash() => Kind::Crash,
            Element::Error => Kind::Error,
            _ => Kind::Failure,
        };
        // CTest, Bazel and nextest see only a process, so the cause is in the test's output.
        let text = match self.text.trim() {
            "" => output,
            _ if output.trim().is_empty() || !self.lacks_cause() => &self.text,
            own if own == self.message => output,
            own => &format!("{}\n{own}", output.trim_end()),
        };
        // Jest and Catch2 write no `message`, only text.
        let headline =
            if self.message.is_empty() { first_statement(&self.text) } else { &self.message };
        let mut failure =
            Failure::new(failure_kind(plain, &self.kind, headline), &self.message, text);
        if !output.is_empty() {
            add_output(&mut failure, || output.to_owned());
        }
        let own = Arc::make_mut(&mut failure);
        own.excusable = self.kind != INEXCUSABLE && self.message != COLLECTION_FAILURE;
        own.is_summary = is_subtest_summary(&own.message);
        failure
    }
}

impl Case {
    /// Says why the report lacks later tests, if the tool's whole process ended in this case.
    pub fn why_incomplete(
        &self,
        producer: &Producer,
        id: &TestId,
        outcome: &Outcome,
    ) -> Option<&'static str> {
        match outcome {
            _ if matches!(producer, Producer::Harness { .. }) => None,
            Outcome::Failed(failure)
                if failure.kind == Kind::Crash && *producer == tools::CATCH2 =>
            {
                Some("Catch2 crashed, and the tests after that are missing")
            }
            Outcome::Failed(_) if self.children.iter().any(Child::is_doctest_crash) => {
                Some("doctest crashed, and the tests after that are missing")
            }
            _ => is_internal_error(&id.classname, &id.name)
                .then_some("pytest stopped with an internal error"),
        }
    }

    pub fn read(&self, classname: &str, name: &str) -> CaseResult {
        if self.children.is_empty() && self.status == Status::Passed {
            return CaseResult::Final(Outcome::Passed);
        }
        // deqp-runner's status for a test that gave no result.
        if matches!(&self.children[..], [only] if only.kind == "Missing" && classname.is_empty()) {
            return CaseResult::Final(Outcome::NotRun);
        }
        let is_failure =
            |child: &&Child| matches!(child.element, Element::Failure | Element::Error);
        let mut failures =
            self.children.iter().filter(is_failure).map(|child| child.failure(&self.output));
        if let Some(mut failure) = failures.next() {
            let first = Arc::make_mut(&mut failure);
            failures.for_each(|later| first.merge_from(later));
            first.excusable &= !name.is_empty()
                && !is_internal_error(classname, name)
                && classname != JEST_SUITE_ERROR;
            return CaseResult::Final(Outcome::Failed(failure));
        }
        let first = |element| self.children.iter().find(|child| child.element == element);
        CaseResult::Final(match (&self.status, first(Element::Retry), first(Element::Skipped)) {
            (Status::Failed(kind), None, _) => {
                Outcome::Failed(Failure::new(*kind, "Failed", &self.output))
            }
            // Failing and then skipping is not passing.
            (Status::Failed(_), Some(retry), _) | (_, Some(retry), Some(_)) => {
                Outcome::Failed(retry.failure(""))
            }
            (_, None, Some(skip)) => self.read_skip(skip, classname == name),
            (Status::Unknown(word), ..) => return CaseResult::Unknown(word.clone()),
            (_, Some(retry), None) if retry.passed_later => Outcome::Flaky(retry.failure("")),
            (_, Some(retry), None) => {
                let (failure, may_have_passed) = (retry.failure(""), retry.may_pass_later);
                return CaseResult::Attempt(Attempt { failure, may_have_passed });
            }
            (Status::Skipped | Status::NotRun, ..) => Outcome::Skipped("disabled".into()),
            (Status::NeverReached, ..) => Outcome::NotRun,
            (Status::Flaky, ..) => Outcome::after_unreported_failure(),
            (Status::Passed, ..) => Outcome::Passed,
        })
    }

    fn read_skip(&self, skip: &Child, is_ctest: bool) -> Outcome {
        let reason = if skip.message.is_empty() { skip.text.trim() } else { &skip.message };
        match skip.kind.as_str() {
            NOT_RUN => Outcome::NotRun,
            BLOCKED => Outcome::Blocked,
            // CTest fails a test that could not start, yet writes it as skipped.
            _ if is_ctest
                && self.status == Status::NotRun
                && !reason.starts_with("SKIP_")
                && reason != "Disabled" =>
            {
                Outcome::Failed(Failure::new(Kind::NotStarted, reason, &self.output))
            }
            _ => skip_outcome(&harness_triage::secrets::mask(reason)),
        }
    }
}

/// Parses a duration, which may have a decimal comma or thousands separators.
pub fn seconds(text: &str) -> f64 {
    let without_commas = || text.replace(',', if text.contains('.') { "" } else { "." }).parse();
    let seconds: f64 = text.parse().or_else(|_| without_commas()).unwrap_or(0.0);
    if seconds.is_finite() && seconds >= 0.0 { seconds } else { 0.0 }
}
