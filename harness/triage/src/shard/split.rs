//! Partitions work among shards.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Assigns each of `weights` a shard from 1 to `count`: the heaviest first, to the least loaded
/// shard. Equal weights are assigned round-robin.
pub fn split(weights: &[u64], count: usize) -> Vec<usize> {
    let mut heaviest_first: Vec<_> = (0..weights.len()).collect();
    heaviest_first.sort_by_key(|index| Reverse(weights[*index]));
    let mut loads: BinaryHeap<_> = (1..=count).map(|shard| Reverse((0, shard))).collect();
    let mut shards = vec![0; weights.len()];
    for index in heaviest_first {
        let mut lightest = loads.peek_mut().expect("at least one shard");
        let (load, shard) = &mut lightest.0;
        (*load, shards[index]) = (weights[index].max(1).saturating_add(*load), *shard);
    }
    shards
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn no_shard_has_a_whole_test_more_than_another(
            weights in prop::collection::vec(1..5000u64, 0..60),
            count in 1..9usize,
        ) {
            let shards = super::split(&weights, count);
            let of = |shard| shards.iter().zip(&weights).filter(move |(own, _)| **own == shard).map(|(_, weight)| *weight);
            let loads: Vec<u64> = (1..=count).map(|shard| of(shard).sum()).collect();
            prop_assert_eq!(loads.iter().sum::<u64>(), weights.iter().sum::<u64>());
            for (shard, load) in (1..).zip(&loads) {
                prop_assert!(load - of(shard).min().unwrap_or(0) <= *loads.iter().min().unwrap());
            }
        }
    }
}
