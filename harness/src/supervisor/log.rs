//! A command's output, capped on disk and in memory. The head is written as it arrives, and the
//! tail at the end. Each part is searched for secrets together with the bytes around it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use super::cancel;
use crate::files;
use harness_triage::error::Error;
use harness_triage::{secrets, signature, text};

pub const DEFAULT_SIZE: u64 = 1 << 20;
/// The longest tail, which is held in memory until the command ends.
const MAX_TAIL: u64 = 512 << 10;
/// How much output a failure quotes.
const QUOTED_BYTES: usize = 32 << 10;
/// The bytes on each side of a part that are searched with it, unless a private key is near.
const CONTEXT: u64 = 256;
/// An unfinished line may hold half a secret, so it is held back until it grows longer than this.
const MAX_PENDING_LINE: u64 = secrets::LONGEST as u64;

#[derive(Default)]
pub struct Log {
    pub path: PathBuf,
    /// Opened on the first byte, since most tests print nothing.
    file: Option<File>,
    head_size: u64,
    tail_size: usize,
    /// The size of all output, kept or not.
    pub bytes: u64,
    /// How many of those bytes have been written or dropped.
    flushed: u64,
    /// The latest bytes.
    recent: Vec<u8>,
    /// The output before `recent`, shortened to its errors, and not yet masked.
    earlier: String,
    /// The offset of the latest first or last line of a private key.
    last_key: Option<u64>,
}

impl Log {
    pub fn new(path: PathBuf) -> Self {
        Self::of_size(path, DEFAULT_SIZE)
    }

    /// Appends to the file at `path`, about `size` bytes at most.
    pub fn of_size(path: PathBuf, size: u64) -> Self {
        let (mut log, tail_size) = (Self::default(), (size / 2).min(MAX_TAIL));
        (log.path, log.head_size, log.tail_size) = (path, size - tail_size, tail_size as usize);
        log
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.recent.extend_from_slice(bytes);
        if !bytes.is_empty() && (self.flushed < self.head_size || self.file.is_none()) {
            let after_break = memchr::memrchr(b'\n', bytes).map(|at| (bytes.len() - at - 1) as u64);
            let waiting = after_break.unwrap_or(u64::MAX).min(MAX_PENDING_LINE);
            self.write_head(self.bytes.saturating_sub(waiting));
        }
        let needed = self.tail_size.max(QUOTED_BYTES) + 2 * secrets::LONGEST;
        if self.recent.len() > 2 * needed {
            let count = self.recent.len() - needed;
            let leaving = String::from_utf8_lossy(&self.recent[..count]);
            signature::append(&mut self.earlier, &leaving, 0, QUOTED_BYTES);
            self.recent.drain(..count);
        }
    }

    /// Writes the tail, and then a message from the harness, which does not count as output.
    pub fn note(&mut self, words: &str) {
        self.flush();
        self.write(format!("\n[harness] {}\n", secrets::mask(words.trim_end())).as_bytes());
    }

    /// Masks the secrets in `part`, a range of all output. `context` earlier bytes are searched
    /// too.
    fn masked(&self, part: Range<u64>, context: u64) -> Vec<u8> {
        let first = self.bytes - self.recent.len() as u64;
        let from = part.start.saturating_sub(context).max(first);
        let to = self.bytes.min(part.end + CONTEXT);
        let searched = &self.recent[(from - first) as usize..(to - first) as usize];
        secrets::mask_part(searched, (part.start - from) as usize..(part.end - from) as usize)
    }

    fn write_head(&mut self, until: u64) {
        let part = self.flushed..until.min(self.head_size).max(self.flushed);
        if part.is_empty() {
            return self.write(b"");
        }
        let since_key = self.last_key.map(|start| part.start - start);
        let context =
            since_key.filter(|since| *since < 2 * MAX_PENDING_LINE).unwrap_or(0) + CONTEXT;
        let masked = self.masked(part.clone(), context);
        if let Some(at) = memchr::memmem::rfind(&masked, secrets::KEY_MARK.as_bytes()) {
            self.last_key =
                Some(part.end.saturating_sub((masked.len() - at) as u64).max(part.start));
        }
        self.flushed = part.end;
        self.write(&masked);
    }

    fn flush(&mut self) {
        if self.flushed == self.bytes {
            return;
        }
        self.write_head(self.bytes);
        let waiting = self.bytes - std::mem::replace(&mut self.flushed, self.bytes);
        let kept = waiting.min(self.tail_size as u64);
        if waiting > kept {
            let gap = format!("\n[harness] {} bytes are left out here\n", waiting - kept);
            self.write(gap.as_bytes());
        }
        self.write(&self.masked(self.bytes - kept..self.bytes, secrets::LONGEST as u64));
    }

    /// A run that cannot keep its logs is cancelled.
    fn write(&mut self, bytes: &[u8]) {
        if let Err(error) = self.open().and_then(|mut file| file.write_all(bytes)) {
            let path = files::display_path(&self.path);
            cancel::request(format!("{path} cannot be written: {error}"));
        }
    }

    fn open(&mut self) -> std::io::Result<&File> {
        let open = || File::options().create(true).append(true).open(&self.path);
        let create_dir = || std::fs::create_dir_all(self.path.parent().unwrap_or(&self.path));
        let file = self.file.take().map_or_else(open, Ok);
        Ok(self.file.insert(file.or_else(|_| create_dir().and_then(|()| open()))?))
    }

    /// The end of the output, preceded by the errors in the earlier output.
    pub fn tail(&self) -> String {
        let mut text =
            secrets::mask(&(self.earlier.clone() + &String::from_utf8_lossy(&self.recent)));
        signature::shorten(&mut text, 0, QUOTED_BYTES);
        text
    }

    pub fn quote(&self, what: &str, text: &str) -> Error {
        let (log, tail) = (files::display_path(&self.path), text::last_lines(text, 20).join("\n"));
        if self.file.is_none() {
            return error!(Runner, "{what}");
        }
        error!(Runner, "{what}; the log is {log}\n{tail}").caused_by(CommandOutput(tail))
    }
}

/// The last lines that a failed command printed, as the source of its error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CommandOutput(pub String);

impl Drop for Log {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn a_log_keeps_its_head_and_tail(size in 2..300usize, chunks in prop::collection::vec("[a-z]{0,90}", 0..9)) {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("new/a.log");
            let mut log = Log::of_size(path.clone(), size as u64);
            chunks.iter().for_each(|chunk| log.add(chunk.as_bytes()));
            let all = chunks.concat();
            prop_assert_eq!((log.tail(), log.bytes), (all.clone(), all.len() as u64));
            drop(log);
            let expected = match all.len().checked_sub(size) {
                None | Some(0) => all.clone(),
                Some(lost) => {
                    let head = size - size / 2;
                    format!("{}\n[harness] {lost} bytes are left out here\n{}", &all[..head], &all[head + lost..])
                }
            };
            prop_assert_eq!(std::fs::read_to_string(path).unwrap_or_default(), expected);
        }

        #[test]
        fn no_read_and_no_cut_lets_a_secret_through(size in 2..600u64, piece in 1..90usize) {
            let body = "Qm7xKd2PvR9sLw4TzY8bNc3HfJ6gVa5EuX";
            let key = format!("-----BEGIN PRIVATE KEY-----\n{}", format!("{body}\n").repeat(12));
            let output = format!("one ghp_{body} two\n{key}-----END PRIVATE KEY-----\nghp_{body}");
            let dir = tempfile::tempdir().unwrap();
            let mut log = Log::of_size(dir.path().join("a.log"), size);
            output.as_bytes().chunks(piece).for_each(|piece| log.add(piece));
            log.note("ended");
            let kept = std::fs::read_to_string(&log.path).unwrap() + &log.tail();
            prop_assert!((4..=body.len()).all(|end| !kept.contains(&body[end - 4..end])), "{}", kept);
        }
    }
}
