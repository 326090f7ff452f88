//! JSON that is safe in a CI log.

use std::io::{Result, Write};

use harness_triage::text::ends_in_ci_marker;

/// The length of `##teamcity`.
const LONGEST_MARKER: usize = 10;

/// Writes the bracket of `##[` and its like, which a CI service takes for a command, as an escape.
/// JSON has a `#` only in strings, so the value stays the same.
pub struct CiSafeWriter<W> {
    out: W,
    /// The last bytes, since a string can come in parts.
    before: [u8; LONGEST_MARKER],
}

impl<W> CiSafeWriter<W> {
    pub fn new(out: W) -> Self {
        Self { out, before: [0; LONGEST_MARKER] }
    }

    fn pass(&mut self, bytes: &[u8]) {
        let new = &bytes[bytes.len().saturating_sub(LONGEST_MARKER)..];
        self.before.copy_within(new.len().., 0);
        self.before[LONGEST_MARKER - new.len()..].copy_from_slice(new);
    }
}

impl<W: Write> Write for CiSafeWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let (mut seen, mut written) = (0, 0);
        for bracket in memchr::memchr_iter(b'[', bytes) {
            self.pass(&bytes[seen..bracket]);
            seen = bracket;
            if ends_in_ci_marker(&self.before) {
                self.out.write_all(&bytes[written..bracket])?;
                self.out.write_all(br"\u005b")?;
                written = bracket + 1;
            }
        }
        self.pass(&bytes[seen..]);
        self.out.write_all(&bytes[written..]).map(|()| bytes.len())
    }

    fn flush(&mut self) -> Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn the_value_stays_however_it_is_split(text in r"([#\[\\a]|##vso|##teamcity){0,20}", part in 1..30usize) {
            let mut inert = CiSafeWriter::new(Vec::new());
            for bytes in serde_json::to_vec(&[&text]).unwrap().chunks(part) {
                inert.write_all(bytes).unwrap();
            }
            let json = String::from_utf8(inert.out).unwrap();
            prop_assert!(["##[", "##vso[", "##teamcity["].iter().all(|mark| !json.contains(mark)));
            prop_assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [text]);
        }
    }
}
