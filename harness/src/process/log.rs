//! A command's output, capped on disk and in memory: its head is written as it comes, and its tail
//! at the end.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use super::halt;
use crate::error::Error;
use crate::text;

pub const USUAL_SIZE: u64 = 1 << 20;
/// The most that waits in memory for the end.
const LONGEST_TAIL: u64 = 512 << 10;
/// What a failure quotes.
const QUOTED: usize = 32 << 10;

pub struct Log {
    pub path: PathBuf,
    /// Opened on the first byte, since most tests print nothing.
    file: Option<File>,
    head_size: u64,
    tail_size: usize,
    /// All that was printed, kept or not.
    pub bytes: u64,
    /// Of those, how many are on disk or given up.
    settled: u64,
    /// The latest bytes.
    recent: Vec<u8>,
}

impl Log {
    pub fn new(path: PathBuf) -> Self {
        Self::of_size(path, USUAL_SIZE)
    }

    /// Adds to the file at `path`, about `size` bytes at most.
    pub fn of_size(path: PathBuf, size: u64) -> Self {
        let tail_size = (size / 2).min(LONGEST_TAIL);
        let (head_size, tail_size) = (size - tail_size, tail_size as usize);
        Self { path, file: None, head_size, tail_size, bytes: 0, settled: 0, recent: Vec::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        let for_head = self.head_size.saturating_sub(self.bytes).min(bytes.len() as u64);
        self.write(&bytes[..for_head as usize]);
        self.settled += for_head;
        self.bytes += bytes.len() as u64;
        self.recent.extend_from_slice(bytes);
        let needed = self.tail_size.max(QUOTED);
        if self.recent.len() > 2 * needed {
            self.recent.drain(..self.recent.len() - needed);
        }
    }

    /// Writes the tail, and then our own words, which count as no output.
    pub fn note(&mut self, words: &str) {
        self.settle();
        self.write(format!("\n[harness] {}\n", words.trim_end()).as_bytes());
    }

    fn settle(&mut self) {
        let waiting = self.bytes - std::mem::replace(&mut self.settled, self.bytes);
        let kept = waiting.min(self.tail_size as u64) as usize;
        if waiting > kept as u64 {
            let gap = format!("\n[harness] {} bytes are left out here\n", waiting - kept as u64);
            self.write(gap.as_bytes());
        }
        let recent = std::mem::take(&mut self.recent);
        self.write(&recent[recent.len() - kept..]);
        self.recent = recent;
    }

    /// A run that cannot keep its logs stops.
    fn write(&mut self, bytes: &[u8]) {
        let mut write = || {
            if self.file.is_none() {
                let open = || File::options().create(true).append(true).open(&self.path);
                self.file = Some(open().or_else(|_| {
                    std::fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
                    open()
                })?);
            }
            self.file.as_ref().expect("just opened").write_all(bytes)
        };
        if !bytes.is_empty()
            && let Err(error) = write()
        {
            halt::request(format!("{} cannot be written: {error}", text::shown(&self.path)));
        }
    }

    pub fn exists(&self) -> bool {
        self.file.is_some()
    }

    pub fn tail(&self) -> String {
        String::from_utf8_lossy(&self.recent[self.recent.len().saturating_sub(QUOTED)..]).into()
    }

    /// An error with the log's place and the last lines of `text`.
    pub fn quote(&self, what: &str, text: &str) -> Error {
        match self.exists() {
            true => Error(format!(
                "{what}; the log is {}\n{}",
                text::shown(&self.path),
                text::last_lines(text, 20).join("\n")
            )),
            false => Error(what.to_owned()),
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.settle();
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
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("new/a.log");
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
    }
}
