//! What each runner means by what it writes in a `<testcase>`.

use std::sync::{Arc, LazyLock};

use regex::Regex;

use super::xml::{Stop, Tag};
use crate::model::{Failure, Kind, Outcome, Producer};
use crate::signature::first_statement;

/// Jest's class for a file that it could not load, or whose worker died.
const JEST_SUITE_ERROR: &str = "Test suite failed to run";
/// The `type`s by which our own XML says what JUnit has no word for.
pub const NOT_RUN: &str = "not_run";
pub const BLOCKED: &str = "blocked";
pub const INEXCUSABLE: &str = "runner_error";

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
    pub element: Element,
    /// A `<flakyFailure>` or `<flakyError>` says that a later attempt passed.
    pub passed_later: bool,
    pub kind: String,
    pub message: String,
    pub text: String,
}

#[derive(Default)]
pub struct Case {
    pub status: String,
    pub children: Vec<Child>,
    pub output: String,
    pub output_bytes: u64,
}

/// What one `<testcase>` says.
pub enum Reading {
    Final(Outcome),
    /// A failed attempt. The last is in a later `<testcase>`, unless the report was cut short.
    Attempt(Arc<Failure>),
}

/// The runner that a `<testsuites>` or `<testsuite>` gives away.
pub fn producer(tag: &Tag) -> Result<Producer, Stop> {
    let [name, schema, uuid, file, disabled, host] = tag.attributes([
        "name",
        "xsi:noNamespaceSchemaLocation",
        "uuid",
        "file",
        "disabled",
        "hostname",
    ])?;
    Ok(match name.as_deref() {
        Some("pytest" | "pytest tests") => Producer::Pytest,
        Some("AllTests") => Producer::GoogleTest,
        Some("jest tests") => Producer::Jest,
        Some("nextest-run") => Producer::Nextest,
        _ if schema.is_some_and(|schema| schema.contains("surefire")) => Producer::Surefire,
        _ if uuid.is_some() => Producer::Nextest,
        _ if host.as_deref() == Some("tbd") => Producer::Catch2,
        _ if file.is_some_and(|file| file.ends_with(".py")) => Producer::Unittest,
        _ if disabled.is_some() && host.is_some() => Producer::Ctest,
        _ => Producer::Unknown,
    })
}

pub fn failure_kind(plain: Kind, kind: &str, message: &str) -> Kind {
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
    // PyTorch checks a rank's exit code with an assertion, and a signal's is negative.
    let is_killed_rank = || {
        headline.ends_with("Scalars are not equal!")
            && message.contains("Expected exit code 0 but got -")
    };
    if let Some(ours) = Kind::named(kind) {
        ours
    } else if kind.starts_with("test timeout") || TIMEOUT.is_match(headline) {
        Kind::Timeout
    } else if kind.starts_with("test abort") || CRASH.is_match(headline) || is_killed_rank() {
        Kind::Crash
    } else if kind == "execution failure" {
        Kind::NotStarted
    } else {
        plain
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

pub fn is_internal_error(classname: &str, name: &str) -> bool {
    (classname, name) == ("pytest", "internal")
}

/// Whether a failure is that of a class's or module's set-up, whose tests the report then lacks.
pub fn is_shared_setup(producer: &Producer, classname: &str, name: &str) -> bool {
    *producer == Producer::Surefire && classname == name
        || name == "initializationError"
        || name.starts_with("setUpClass (")
        || name.starts_with("setUpModule (")
}

impl Child {
    fn failure(&self, output: &str) -> Arc<Failure> {
        let plain = if self.element == Element::Error { Kind::Error } else { Kind::Failure };
        // CTest's only account of a failure is the test's output.
        let text = if self.text.trim().is_empty() { output } else { &self.text };
        // Jest and Catch2 say it in the text.
        let headline =
            if self.message.is_empty() { first_statement(&self.text) } else { &self.message };
        let mut failure =
            Failure::new(failure_kind(plain, &self.kind, headline), &self.message, text);
        Arc::make_mut(&mut failure).excusable =
            self.kind != INEXCUSABLE && self.message != "collection failure";
        failure
    }
}

impl Case {
    pub fn read(&self, classname: &str, name: &str) -> Reading {
        if self.children.is_empty() && self.status.is_empty() {
            return Reading::Final(Outcome::Passed);
        }
        let all = |element| self.children.iter().filter(move |child| child.element == element);
        let failed = self
            .children
            .iter()
            .filter(|child| matches!(child.element, Element::Failure | Element::Error));
        let mut failures = failed.map(|child| child.failure(&self.output));
        if let Some(mut failure) = failures.next() {
            let first = Arc::make_mut(&mut failure);
            failures.for_each(|later| first.absorb(later));
            first.excusable &= !name.is_empty()
                && !is_internal_error(classname, name)
                && classname != JEST_SUITE_ERROR;
            return Reading::Final(Outcome::Failed(failure));
        }
        if let Some(skip) = all(Element::Skipped).next() {
            return Reading::Final(self.read_skip(skip, classname == name));
        }
        match (all(Element::Retry).next(), self.status.as_str()) {
            (Some(retry), _) if retry.passed_later => {
                Reading::Final(Outcome::Flaky(retry.failure("")))
            }
            (Some(retry), _) => Reading::Attempt(retry.failure("")),
            (None, "notrun" | "disabled" | "skipped") => {
                Reading::Final(Outcome::Skipped("disabled".into()))
            }
            (None, "fail" | "failed" | "failure" | "error") => {
                Reading::Final(Outcome::Failed(Failure::new(Kind::Failure, "Failed", &self.output)))
            }
            (None, _) => Reading::Final(Outcome::Passed),
        }
    }

    fn read_skip(&self, skip: &Child, is_ctest: bool) -> Outcome {
        let reason = if skip.message.is_empty() { skip.text.trim() } else { &skip.message };
        match skip.kind.as_str() {
            NOT_RUN => Outcome::NotRun,
            BLOCKED => Outcome::Blocked,
            // CTest fails a test that could not start, yet writes it as skipped.
            _ if is_ctest
                && self.status == "notrun"
                && !reason.starts_with("SKIP_")
                && reason != "Disabled" =>
            {
                Outcome::Failed(Failure::new(Kind::NotStarted, reason, &self.output))
            }
            _ => skip_outcome(reason),
        }
    }
}

/// Seconds, with a decimal comma or commas between thousands too.
pub fn seconds(text: &str) -> f64 {
    let without_commas = || text.replace(',', if text.contains('.') { "" } else { "." }).parse();
    text.parse()
        .or_else(|_| without_commas())
        .ok()
        .filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0)
        .unwrap_or(0.0)
}
