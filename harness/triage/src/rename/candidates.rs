//! Finds the names that sort next to each key (sorted-neighbourhood blocking), without a full sort.

use std::cmp::Ordering;

use rayon::prelude::*;

use crate::repeats::PARALLEL_BATCH;

pub type Order = fn(&str, &str) -> Ordering;

/// A name that changed at its start still sorts close by its end.
pub const ORDERS: [Order; 2] = [str::cmp, from_the_end];

/// A name with its index.
pub type Named<'a> = (&'a str, usize);

fn from_the_end(a: &str, b: &str) -> Ordering {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let words = a.as_rchunks::<8>().1.iter().rev().zip(b.as_rchunks().1.iter().rev());
    let same = 8 * words.take_while(|(a, b)| a == b).count();
    a[..a.len() - same].iter().rev().cmp(b[..b.len() - same].iter().rev())
}

/// The names that are at most `window` distinct names away from a key, sorted.
pub fn near<'a>(keys: &[&str], names: &[&'a str], order: Order, window: usize) -> Vec<Named<'a>> {
    let mut keys = keys.to_vec();
    keys.sort_unstable_by(|a, b| order(a, b));
    let gap_of = |name: &&str| keys.partition_point(|key| order(key, name).is_le());
    let gap_numbers: Vec<_> = names.par_iter().with_min_len(PARALLEL_BATCH).map(gap_of).collect();
    // For each gap between two keys: its names, and how many were left when it was last thinned.
    let mut gaps = vec![(Vec::new(), 2 * window); keys.len() + 1];
    for (index, (name, number)) in names.iter().zip(gap_numbers).enumerate() {
        let (gap, thinned) = &mut gaps[number];
        gap.push((*name, index));
        if gap.len() > 2 * *thinned {
            keep_ends(gap, order, window);
            *thinned = gap.len();
        }
    }
    gaps.iter_mut().for_each(|(gap, _)| keep_ends(gap, order, window));
    gaps.into_iter().flat_map(|(gap, _)| gap).collect()
}

fn keep_ends(gap: &mut Vec<Named>, order: Order, window: usize) {
    gap.sort_by(|a, b| order(a.0, b.0));
    let sizes = || gap.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
    let (head, tail): (usize, usize) =
        (sizes().take(window).sum(), sizes().rev().take(window).sum());
    gap.drain(head..head.max(gap.len() - tail));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn every_neighbour_is_kept(keys in prop::collection::vec("[ab]{0,12}", 1..4), names in prop::collection::vec("[ab]{0,12}", 0..60), backwards: bool) {
            let [keys, names] = [&keys, &names].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
            let plain = |text: &str| if backwards { text.chars().rev().collect() } else { text.to_owned() };
            let kept = near(&keys, &names, ORDERS[usize::from(backwards)], 2);
            prop_assert!(kept.is_sorted_by_key(|(name, _)| plain(name)));
            let sorted: std::collections::BTreeSet<_> = names.iter().map(|name| plain(name)).collect();
            for key in keys {
                for name in sorted.range(..plain(key)).rev().take(2).chain(sorted.range(plain(key)..).take(2)) {
                    prop_assert!(kept.iter().any(|(kept, _)| plain(kept) == *name));
                }
            }
        }
    }
}
