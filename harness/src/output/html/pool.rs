//! Texts of one sort, each kept once, within a size for each and a size for all.

use indexmap::IndexSet;
use serde::{Serialize, Serializer};

use super::escape::json_size;
use harness_triage::text::counted;

/// A text's place in its pool, or none if there was no room for it.
pub type PoolIndex = Option<usize>;

pub struct Pool {
    noun: &'static str,
    longest: usize,
    size: usize,
    used: usize,
    texts: IndexSet<String, foldhash::fast::RandomState>,
    cut: usize,
    dropped: usize,
}

impl Pool {
    pub fn new(noun: &'static str, longest: usize, size: usize) -> Self {
        Self { noun, longest, size, used: 0, texts: IndexSet::default(), cut: 0, dropped: 0 }
    }

    /// How much of a long text's start and of its end is kept. The cause is mostly at the end.
    pub fn ends(&self) -> (usize, usize) {
        (self.longest / 4, self.longest - self.longest / 4)
    }

    pub fn is_full(&self) -> bool {
        self.used >= self.size
    }

    pub fn add(&mut self, text: &str) -> PoolIndex {
        if text.len() <= self.longest {
            return self.keep(text, false);
        }
        let ((head, tail), bytes) = (self.ends(), text.as_bytes());
        let [start, end] =
            [&bytes[..head], &bytes[bytes.len() - tail..]].map(String::from_utf8_lossy);
        self.add_ends(&start, (bytes.len() - self.longest) as u64, &end)
    }

    /// The ends were cut by bytes, so each may have the remains of a character at its cut.
    pub fn add_ends(&mut self, head: &str, between: u64, tail: &str) -> PoolIndex {
        let head = head.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let tail = tail.trim_start_matches(char::REPLACEMENT_CHARACTER);
        self.keep(&format!("{head}\n[... {between} bytes are not in this page ...]\n{tail}"), true)
    }

    /// For a text that its reader has bounded.
    pub fn add_whole(&mut self, text: &str) -> PoolIndex {
        self.keep(text, false)
    }

    pub fn refuse(&mut self) -> PoolIndex {
        self.dropped += 1;
        None
    }

    fn keep(&mut self, text: &str, is_cut: bool) -> PoolIndex {
        if let Some(place) = self.texts.get_index_of(text) {
            return Some(place);
        } else if self.is_full() {
            return self.refuse();
        }
        // As written, since escapes can make a text several times as long.
        self.used += json_size(text);
        self.cut += usize::from(is_cut);
        Some(self.texts.insert_full(text.to_owned()).0)
    }

    /// Sentences for the reader.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let (cut, dropped) = (counted(self.cut, self.noun), counted(self.dropped, self.noun));
        let (longest, size) = (self.longest >> 10, self.size >> 20);
        let cut = format!("The middle of {cut} of over {longest} KiB.");
        let dropped = format!("{dropped}, beyond the page's {size} MiB for them.");
        [(self.cut, cut), (self.dropped, dropped)]
            .into_iter()
            .filter_map(|(count, sentence)| (count > 0).then_some(sentence))
    }
}

impl Serialize for Pool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.texts.serialize(serializer)
    }
}
