//! Finds the items of a long list that are there more than once.

use std::hash::{BuildHasher, Hash};

use rayon::prelude::*;

/// Fewer tests than this are not worth handing to another thread.
pub const PARALLEL_BATCH: usize = 2048;

/// The index of each repeat, in order, with the index of its key's first occurrence. This sorts
/// hashes, since a hash table of a million tests misses the cache at every step.
pub fn find<'a, T: Sync, K: Hash + Eq>(
    items: &'a [T],
    key: impl Fn(&'a T) -> K + Sync,
) -> Vec<(usize, usize)> {
    let hasher = foldhash::quality::RandomState::default();
    let hashed = items.par_iter().with_min_len(PARALLEL_BATCH).enumerate();
    // Each word holds the item's index in its low bits and the hash in the rest.
    let low = items.len().next_power_of_two() - 1;
    let mut hashes: Vec<_> =
        hashed.map(|(index, item)| hasher.hash_one(key(item)) as usize & !low | index).collect();
    hashes.sort_unstable();
    let mut repeats = Vec::new();
    for alike in hashes.chunk_by(|a, b| a & !low == b & !low).filter(|alike| alike.len() > 1) {
        let mut firsts: Vec<usize> = Vec::new();
        for index in alike.iter().map(|word| word & low) {
            match firsts.iter().find(|first| key(&items[**first]) == key(&items[index])) {
                Some(first) => repeats.push((index, *first)),
                None => firsts.push(index),
            }
        }
    }
    repeats.sort_unstable();
    repeats
}

/// Removes the repeats that `find` found in `items[start..]`.
pub fn remove<T>(items: &mut Vec<T>, start: usize, repeats: &[(usize, usize)]) {
    let Some((first, _)) = repeats.first() else { return };
    let (mut unwanted, mut indices) =
        (repeats.iter().map(|(later, _)| *later).peekable(), *first..);
    items
        .extract_if(start + first.., |_| {
            unwanted.next_if_eq(&indices.next().unwrap_or(0)).is_some()
        })
        .for_each(drop);
}
