//! JSON that is safe in a CI log.

use std::io::{Result, Write};

use harness_triage::text::ends_in_ci_marker;

/// The length of `##teamcity`.
const LONGEST_MARKER: usize = 10;

/// Escapes the bracket in `##[` and similar markers, which CI services run as commands. JSON has
/// `#` only inside strings, so the value is unchanged.
pub struct CiSafeWriter<W> {
    out: W,
    /// The last bytes written, since a marker can span two writes.
    recent: [u8; LONGEST_MARKER],
}

impl<W> CiSafeWriter<W> {
    pub fn new(out: W) -> Self {
        Self { out, recent: [0; LONGEST_MARKER] }
    }

    fn remember(&mut self, bytes: &[u8]) {
        let new = &bytes[bytes.len().saturating_sub(LONGEST_MARKER)..];
        self.recent.copy_within(new.len().., 0);
        self.recent[LONGEST_MARKER - new.len()..].copy_from_slice(new);
    }
}

impl<W: Write> Write for CiSafeWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let (mut seen, mut written) = (0, 0);
        for bracket in memchr::memchr_iter(b'[', bytes) {
            self.remember(&bytes[seen..bracket]);
            seen = bracket;
            if ends_in_ci_marker(&self.recent) {
                self.out.write_all(&bytes[written..bracket])?;
                self.out.write_all(br"\u005b")?;
                written = bracket + 1;
            }
        }
        self.remember(&bytes[seen..]);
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
            let mut writer = CiSafeWriter::new(Vec::new());
            for bytes in serde_json::to_vec(&[&text]).unwrap().chunks(part) {
                writer.write_all(bytes).unwrap();
            }
            let json = String::from_utf8(writer.out).unwrap();
            prop_assert!(["##[", "##vso[", "##teamcity["].iter().all(|mark| !json.contains(mark)));
            prop_assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [text]);
        }
    }
}
