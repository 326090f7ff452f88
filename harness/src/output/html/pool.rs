//! A deduplicated set of texts, with a size limit for each text and for the total.

use indexmap::IndexSet;
use serde::{Serialize, Serializer};

use super::escape;
use harness_triage::text::counted;

/// `None` if the pool was full.
pub type PoolIndex = Option<usize>;

#[derive(Default)]
pub struct Pool {
    noun: &'static str,
    max_text: usize,
    capacity: usize,
    used: usize,
    texts: IndexSet<String, foldhash::fast::RandomState>,
    cut: usize,
    dropped: usize,
}

impl Pool {
    pub fn new(noun: &'static str, max_text: usize, capacity: usize) -> Self {
        Self { noun, max_text, capacity, ..Self::default() }
    }

    /// How many bytes of a long text's start and end are kept. The cause is usually at the end.
    pub fn ends(&self) -> (usize, usize) {
        (self.max_text / 4, self.max_text - self.max_text / 4)
    }

    pub fn is_full(&self) -> bool {
        self.used >= self.capacity
    }

    pub fn add(&mut self, text: &str) -> PoolIndex {
        if text.len() <= self.max_text {
            return self.insert(text, false);
        }
        let ((head, tail), bytes) = (self.ends(), text.as_bytes());
        let [start, end] =
            [&bytes[..head], &bytes[bytes.len() - tail..]].map(String::from_utf8_lossy);
        self.add_ends(&start, (bytes.len() - self.max_text) as u64, &end)
    }

    /// `head` and `tail` were cut at byte offsets, so each may have a partial character at the cut.
    pub fn add_ends(&mut self, head: &str, between: u64, tail: &str) -> PoolIndex {
        let head = head.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let tail = tail.trim_start_matches(char::REPLACEMENT_CHARACTER);
        self.insert(
            &format!("{head}\n[... {between} bytes are not in this page ...]\n{tail}"),
            true,
        )
    }

    /// Adds a text without shortening it. The caller has limited its size.
    pub fn add_whole(&mut self, text: &str) -> PoolIndex {
        self.insert(text, false)
    }

    pub fn omit(&mut self) -> PoolIndex {
        self.dropped += 1;
        None
    }

    fn insert(&mut self, text: &str, is_cut: bool) -> PoolIndex {
        if let Some(index) = self.texts.get_index_of(text) {
            return Some(index);
        } else if self.is_full() {
            return self.omit();
        }
        // Count the escaped size, which can be several times the text's length.
        self.used += escape::json(&text).len();
        self.cut += usize::from(is_cut);
        Some(self.texts.insert_full(text.to_owned()).0)
    }

    /// Describes what was shortened or dropped.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let (cut, dropped) = (counted(self.cut, self.noun), counted(self.dropped, self.noun));
        let (max_text, capacity) = (self.max_text >> 10, self.capacity >> 20);
        let cut = format!("The middle of {cut} of over {max_text} KiB.");
        let dropped = format!("{dropped}, beyond the page's {capacity} MiB for them.");
        (self.cut > 0).then_some(cut).into_iter().chain((self.dropped > 0).then_some(dropped))
    }
}

impl Serialize for Pool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.texts.serialize(serializer)
    }
}
