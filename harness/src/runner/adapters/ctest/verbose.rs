//! Takes a test's own output out of what `ctest --verbose` prints.

use crate::supervisor::Watcher;

/// The last of the lines in which CTest describes a test.
const HEADER_END: &[u8] = b"Test timeout computed to be";
/// The most of a line that is buffered before it is forwarded.
const MAX_LINE: usize = 1 << 12;

#[derive(Default)]
pub struct VerboseFilter {
    start_of_line: Vec<u8>,
    /// For a long line, whether the rest of it is the test's.
    forwards_rest: Option<bool>,
    is_past_header: bool,
}

impl VerboseFilter {
    pub fn forward(&mut self, output: &[u8], to: &mut impl Watcher) {
        for piece in output.split_inclusive(|byte| *byte == b'\n') {
            match self.forwards_rest {
                Some(true) => to.see(piece),
                Some(false) => {}
                None => self.start_of_line.extend_from_slice(piece),
            }
            let ends_line = piece.ends_with(b"\n");
            if self.forwards_rest.is_none() && (ends_line || self.start_of_line.len() > MAX_LINE) {
                self.forwards_rest = Some(self.take_line(to));
            }
            self.forwards_rest.take_if(|_| ends_line);
        }
    }

    /// Returns whether the line is the test's. Such lines start with the test's number and a colon.
    fn take_line(&mut self, to: &mut impl Watcher) -> bool {
        let line = std::mem::take(&mut self.start_of_line);
        let digits = line.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let text = line[digits..].strip_prefix(b": ").filter(|_| digits > 0);
        let is_from_test = text.is_some() && self.is_past_header;
        match text {
            Some(text) if self.is_past_header => to.see(text),
            Some(text) => self.is_past_header = text.starts_with(HEADER_END),
            None => self.is_past_header &= !line.trim_ascii().starts_with(b"Start "),
        }
        is_from_test
    }
}
