//! Finds the items of a long list that are there more than once.

use std::hash::{BuildHasher, Hash};

use rayon::prelude::*;

/// Fewer tests than this are not worth handing to another thread.
pub const PARALLEL_BATCH: usize = 2048;

/// In order, each place whose key an earlier place has, with the first such place. This sorts
/// hashes, since a hash table of a million tests misses the cache at every step.
pub fn find<'a, T: Sync, K: Hash + Eq>(
    items: &'a [T],
    key: impl Fn(&'a T) -> K + Sync,
) -> Vec<(usize, usize)> {
    let hasher = foldhash::quality::RandomState::default();
    let hashed = items.par_iter().with_min_len(PARALLEL_BATCH).enumerate();
    // A word holds the place in its low bits and the hash in the rest.
    let low = items.len().next_power_of_two() - 1;
    let mut hashes: Vec<_> =
        hashed.map(|(place, item)| hasher.hash_one(key(item)) as usize & !low | place).collect();
    hashes.sort_unstable();
    let mut repeats = Vec::new();
    for alike in hashes.chunk_by(|a, b| a & !low == b & !low).filter(|alike| alike.len() > 1) {
        let mut firsts: Vec<usize> = Vec::new();
        for place in alike.iter().map(|word| word & low) {
            match firsts.iter().find(|first| key(&items[**first]) == key(&items[place])) {
                Some(first) => repeats.push((place, *first)),
                None => firsts.push(place),
            }
        }
    }
    repeats.sort_unstable();
    repeats
}

/// The places of `repeats` count from `start`.
pub fn remove<T>(items: &mut Vec<T>, start: usize, repeats: &[(usize, usize)]) {
    let Some((first, _)) = repeats.first() else { return };
    let (mut unwanted, mut places) = (repeats.iter().map(|(later, _)| *later).peekable(), *first..);
    items
        .extract_if(start + first.., |_| unwanted.next_if_eq(&places.next().unwrap_or(0)).is_some())
        .for_each(drop);
}
