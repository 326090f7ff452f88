//! Pairs test names that have disappeared with new names that may have replaced them.

mod candidates;
mod similarity;

use foldhash::HashMap;
use rayon::prelude::*;

pub use similarity::Change;

use crate::known::key;
use crate::model::TestId;
use crate::text::words;
use similarity::{Similarity, similarity};

/// Names are compared with their neighbours in sorted order, so that the time grows with the
/// number of names and not with its square. Below this many pairs, all are neighbours.
const COMPARISONS: usize = 100_000;
const MIN_WINDOW: usize = 6;
/// Limits on how many tests with the same name, or the same prefix, are compared.
const MAX_SAME_NAME: usize = 4;
const MAX_SAME_PREFIX: usize = 256;

pub struct Pair {
    /// Indices into the keys and into the tests.
    pub old: usize,
    pub new: usize,
    /// The test's key, in the old key's form.
    pub to: String,
    similarity: Similarity,
    is_in_class: bool,
}

impl Pair {
    pub fn change(&self) -> Change {
        self.similarity.change
    }
}

/// The part before the last joiner, that joiner, and the rest. Parameters are not split.
fn split_leaf(text: &str) -> (&str, &str, &str) {
    let bytes = text.as_bytes();
    let plain = &bytes[..memchr::memchr2(b'[', b' ', bytes).unwrap_or(bytes.len())];
    match memchr::memrchr2(b'.', b':', plain).map(|at| (at, bytes[at])) {
        Some((at, b'.')) => (&text[..at], ".", &text[at + 1..]),
        Some((at, _)) if text[..at].ends_with(':') => (&text[..at - 1], "::", &text[at + 1..]),
        _ => ("", ".", text),
    }
}

fn leaf(text: &str) -> &str {
    split_leaf(text).2
}

/// The shortest key that has a class, if the test has one.
pub fn short_key(id: &TestId) -> String {
    match id.classname.is_empty() || *id.classname == *id.name {
        true => id.name.to_string(),
        false => format!("{}::{}", leaf(&id.classname), id.name),
    }
}

fn compare(old: usize, key: &str, new: usize, id: &TestId) -> Option<Pair> {
    let (old_class, joiner, old_leaf) = split_leaf(key);
    let of_leaves = similarity(old_leaf, leaf(&id.name))?;
    let depth = |class: &str| if class.is_empty() { 0 } else { 1 + key::splits(class).count() };
    let wanted = depth(old_class);
    let gap = |form: &String| depth(split_leaf(form).0).abs_diff(wanted);
    let forms = || key::each_spelling(id, joiner);
    let to = forms().find(|form| gap(form) == 0).or_else(|| forms().min_by_key(gap))?;
    let (new_class, _, new_leaf) = split_leaf(&to);
    let is_in_class = old_class != new_class;
    let similarity = match is_in_class {
        true if old_leaf == new_leaf => similarity(old_class, new_class)?,
        true => return None,
        false => of_leaves,
    };
    Some(Pair { old, new, to, similarity, is_in_class })
}

/// Each key with the tests whose names are close to it.
pub fn close_pairs(keys: &[&str], tests: &[&TestId]) -> Vec<Pair> {
    if keys.is_empty() {
        return Vec::new();
    }
    let class = |test: usize| leaf(&tests[test].classname);
    let old_leaves: Vec<_> = keys.iter().map(|key| leaf(key)).collect();
    let new_leaves: Vec<_> = tests.par_iter().map(|id| leaf(&id.name)).collect();
    let window = MIN_WINDOW.max(COMPARISONS / keys.len());
    let mut pairs = Vec::new();
    for order in candidates::ORDERS {
        let mut near = candidates::near(&old_leaves, &new_leaves, order, window);
        near.chunk_by_mut(|a, b| a.0 == b.0)
            .for_each(|same_name| same_name.sort_by_key(|(_, test)| class(*test)));
        let names: Vec<_> = near.chunk_by(|a, b| a.0 == b.0).collect();
        pairs.par_extend(keys.par_iter().enumerate().flat_map_iter(|(old, key)| {
            let (old_class, _, old_leaf) = split_leaf(key);
            let at = names.partition_point(|name| order(name[0].0, old_leaf).is_lt());
            let near = around(&names, at, window).iter().flat_map(move |same_name| {
                let at = same_name.partition_point(|(_, test)| class(*test) < leaf(old_class));
                around(same_name, at, MAX_SAME_NAME)
            });
            near.filter_map(move |(_, new)| compare(old, key, *new, tests[*new]))
        }));
    }
    pairs.sort_unstable_by_key(|pair| (pair.old, pair.new));
    pairs.dedup_by_key(|pair| (pair.old, pair.new));
    pairs
}

fn around<T>(items: &[T], at: usize, window: usize) -> &[T] {
    &items[at.saturating_sub(window)..items.len().min(at + window)]
}

/// The pairs that are clearly the best for both their key and their test. Ties are dropped.
pub fn unique_best_matches(mut pairs: Vec<Pair>) -> Vec<Pair> {
    pairs.sort_by(|a, b| (a.old, &a.to).cmp(&(b.old, &b.to)));
    pairs.dedup_by(|a, b| (a.old, &a.to) == (b.old, &b.to));
    pairs.sort_by_key(|pair| (pair.change(), pair.similarity.distance));
    let mut is_kept = vec![true; pairs.len()];
    for side in [|pair: &Pair| pair.old, |pair: &Pair| pair.new] {
        let mut best: HashMap<usize, usize> = HashMap::default();
        for (number, pair) in pairs.iter().enumerate() {
            let first = *best.entry(side(pair)).or_insert(number);
            if first != number {
                let is_tie = pair.change() == pairs[first].change()
                    && pair.similarity.distance <= 2 * pairs[first].similarity.distance;
                (is_kept[number], is_kept[first]) = (false, is_kept[first] && !is_tie);
            }
        }
    }
    let mut is_kept = is_kept.into_iter();
    pairs.retain(|_| is_kept.next() == Some(true));
    pairs.sort_by_key(|pair| pair.old);
    pairs
}

/// All the tests of a run, by name.
pub struct TestsByName<'a>(Vec<(&'a str, &'a TestId)>);

impl<'a> TestsByName<'a> {
    pub fn new(tests: impl Iterator<Item = &'a TestId>) -> Self {
        let mut sorted: Vec<_> = tests.map(|id| (leaf(&id.name), id)).collect();
        sorted.sort_unstable_by_key(|(name, _)| *name);
        Self(sorted)
    }

    /// Whether a third test has yet another word where the pair differs, as a parameter would.
    pub fn has_third_sibling(&self, pair: &Pair, id: &TestId) -> bool {
        let (name, (start, end)) = (leaf(&id.name), pair.similarity.shared);
        let from = |start: &str| {
            let first = self.0.partition_point(|(other, _)| *other < start);
            self.0[first..].iter().take(MAX_SAME_PREFIX)
        };
        if pair.is_in_class {
            return from(name).any(|(other, test)| *other == name && *test != id);
        }
        let (start, own, end) =
            (&name[..start], &name[start..name.len() - end], &name[name.len() - end..]);
        from(start).any(|(other, test)| {
            let word = other.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
            test.classname == id.classname
                && word.is_some_and(|word| word != own && words(word).count() == words(own).count())
        })
    }
}
