//! Tells from its output whether a GoogleTest binary ran a test. After a skip in a global set-up it
//! runs none, and yet counts them all as passed.

use crate::supervisor::Watcher;

/// The rest of a longer line is ignored.
const MAX_LINE: usize = 1 << 12;
const TEST_MARKS: [&str; 3] = ["[ RUN      ]", "[       OK ]", "[  SKIPPED ]"];

#[derive(Default)]
pub struct GoogleTestOutput {
    line: Vec<u8>,
    /// The number of passed tests over all summaries, if there was a summary.
    passed: Option<u64>,
    has_set_up: bool,
    /// Whether the output names a test or a suite as started, or counts one as skipped.
    has_reached_test: bool,
    /// The line after the first skip's location.
    skip_reason: Option<String>,
    is_after_skip: bool,
}

impl GoogleTestOutput {
    /// The reason, if a global set-up kept all tests from running.
    pub fn global_skip(&self) -> Option<String> {
        // With --gtest_brief only the skip is printed, and in release 1.10 only the set-up.
        let is_skipped = self.passed > Some(0)
            && !self.has_reached_test
            && (self.has_set_up || self.skip_reason.is_some());
        is_skipped.then(|| self.with_reason("GoogleTest's global set-up skipped all tests"))
    }

    /// The reason, if the binary printed its summary and no test really passed.
    pub fn lack_of_proof(&self) -> Option<String> {
        let has_no_pass = self.passed == Some(0);
        self.global_skip().or(has_no_pass.then(|| self.with_reason("GoogleTest passed no test")))
    }

    fn with_reason(&self, what: &str) -> String {
        match self.skip_reason.as_deref() {
            None | Some("") => what.to_owned(),
            Some(reason) => format!("{what}: {reason}"),
        }
    }

    fn buffer(&mut self, part: &[u8]) {
        self.line.extend_from_slice(&part[..part.len().min(MAX_LINE - self.line.len())]);
    }

    fn take_line(&mut self) {
        let bytes = std::mem::take(&mut self.line);
        let is_reason = std::mem::take(&mut self.is_after_skip);
        if !is_reason && !bytes.contains(&b']') && !bytes.trim_ascii().ends_with(b": Skipped") {
            return;
        }
        let text = String::from_utf8_lossy(&bytes);
        let text = harness_triage::text::plain(text.trim());
        // A launcher may put a rank's label first.
        let after = |mark: &str| Some(text.split_once(mark)?.1);
        if let Some(count) = after("[  PASSED  ] ").and_then(|rest| rest.split_once(" test")) {
            let count = count.0.parse::<u64>().ok();
            self.passed =
                count.map(|own| own.saturating_add(self.passed.unwrap_or(0))).or(self.passed);
        } else if let Some(heading) = after("[----------] ") {
            self.has_set_up |= heading.starts_with("Global test environment set-up");
            self.has_reached_test |= heading.starts_with(|first: char| first.is_ascii_digit());
        } else if TEST_MARKS.iter().any(|mark| text.contains(mark)) {
            self.has_reached_test = true;
        } else if is_skip_location(&text) && self.skip_reason.is_none() {
            (self.skip_reason, self.is_after_skip) = (Some(String::new()), true);
        } else if is_reason && !text.contains("[==========]") {
            self.skip_reason = Some(text.into_owned());
        }
    }
}

/// Like `ring.cc:12: Skipped`.
fn is_skip_location(line: &str) -> bool {
    let location = line.strip_suffix(": Skipped").and_then(|location| location.rsplit_once(':'));
    location.is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

impl Watcher for GoogleTestOutput {
    fn see(&mut self, output: &[u8]) {
        // Without a marker in `output`, only its first line matters, which may have begun earlier.
        let is_plain = memchr::memchr(b']', output).is_none()
            && memchr::memmem::find(output, b"Skipped").is_none();
        let mut rest = output;
        while let Some(end) = memchr::memchr(b'\n', rest) {
            self.buffer(&rest[..end]);
            self.take_line();
            let last = (is_plain && !self.is_after_skip).then(|| memchr::memrchr(b'\n', rest));
            rest = &rest[last.flatten().unwrap_or(end) + 1..];
        }
        self.buffer(rest);
    }
}
