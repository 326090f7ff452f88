//! The analysis on notes that are written here, and not by the preload library.

use std::time::Instant;

use proptest::prelude::*;

use super::*;
use crate::hang::causes::Diagnosis;
use layout::{Call, Operation, Signature, State, communicator, header};

/// The notes of a rank that made these calls a minute before its end. The first `finished`
/// are known to have finished.
fn notes(
    rank: u32,
    size: u32,
    finished: u64,
    signatures: impl Iterator<Item = Signature>,
) -> Vec<u8> {
    let mut words = Vec::from_iter((0..layout::WORDS as u64).map(|index| layout::seal(index, 0)));
    let (mut counts, mut history) = (foldhash::HashMap::default(), 0);
    for (signature, sequence) in signatures.zip(1..) {
        let is_message = signature.operation.is_message();
        let count = counts.entry(is_message.then_some(signature.operation)).or_insert(0);
        *count += 1;
        let group = if is_message { *count as u16 } else { 0 };
        let (state, number) =
            (if sequence <= finished { State::Finished } else { State::Launched }, *count);
        let call = Call {
            sequence,
            state,
            communicator: 1,
            signature,
            number,
            history,
            stream: 1,
            group,
            time: 0,
        };
        words[layout::call_at(sequence)..][..layout::CALL_WORDS].copy_from_slice(&call.encode());
        history = if is_message { history } else { signature.after(history) };
    }
    let slot = layout::communicator_at(0);
    for (index, value) in [
        (header::HEARTBEAT, 60_000),
        (slot + communicator::SERIAL, 1),
        (slot + communicator::RANK, rank.into()),
        (slot + communicator::SIZE, size.into()),
        (slot + communicator::COLLECTIVES, counts.get(&None).copied().unwrap_or(0)),
    ] {
        words[index] = layout::seal(index as u64, value);
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn sum(count: u64) -> Signature {
    Signature { count, datatype: 7, ..Signature::of(Operation::AllReduce) }
}

fn write(dir: &Path, rank: u32, bytes: &[u8]) {
    std::fs::write(dir.join(format!("0-{rank}-0.{}", layout::SUFFIX)), bytes).unwrap();
}

fn diagnose(dir: &Path) -> Diagnosis {
    Diagnosis::of(&Recording::start(dir).unwrap().read(Moment::AllEnded).job, &Job::default())
}

#[derive(Clone, Debug)]
enum Damage {
    Missing,
    Cut(usize),
    /// Sets this many bytes from an offset.
    Overwritten(usize, usize, u8),
    /// Another process claims the same rank.
    Doubled,
}

fn damage() -> impl Strategy<Value = Damage> {
    // The header, the communicator and the first calls are a small part of the file.
    let first_call = layout::call_at(1) * 8;
    let offset = || prop_oneof![0..260usize, first_call..first_call + 2000, 0..layout::WORDS * 8];
    prop_oneof![
        Just(Damage::Missing),
        Just(Damage::Doubled),
        offset().prop_map(Damage::Cut),
        (offset(), prop_oneof![Just(1), 1..5000usize], any::<u8>())
            .prop_map(|(at, length, byte)| Damage::Overwritten(at, length, byte)),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn damage_gives_less_detail_and_never_another_rank(
        culprit in 0..6u32,
        number in 1..40u64,
        is_absent in any::<bool>(),
        damages in prop::collection::btree_map(0..6u32, damage(), 0..3),
    ) {
        let dir = tempfile::tempdir().unwrap();
        for rank in 0..6 {
            let made = if is_absent && rank == culprit { number - 1 } else { number + u64::from(rank) };
            let calls = (1..=made).map(|at| sum(if (rank, at) == (culprit, number) { 333 } else { 512 }));
            let mut bytes = notes(rank, 6, number - 1, calls);
            match damages.get(&rank) {
                Some(Damage::Missing) => continue,
                Some(Damage::Cut(length)) => bytes.truncate(*length),
                Some(Damage::Overwritten(at, length, byte)) => bytes.iter_mut().skip(*at).take(*length).for_each(|it| *it = *byte),
                Some(Damage::Doubled) => write(dir.path(), 100 + rank, &notes(rank, 6, 0, std::iter::empty())),
                None => {}
            }
            write(dir.path(), rank, &bytes);
        }
        let cause = diagnose(dir.path()).cause().unwrap_or_default();
        let expected = match is_absent {
            true => format!("rank {culprit} never entered all_reduce #{number}; "),
            false => format!("rank {culprit} called all_reduce #{number} with 333 elements, "),
        };
        // Without the culprit's notes, the others' later calls prove nothing against them.
        prop_assert!(cause.starts_with(&expected) || damages.contains_key(&culprit) && !cause.contains("never entered") && !cause.contains("called"), "{}", cause);
    }
}

#[test]
fn a_disagreement_that_the_ring_has_lost_is_not_taken_for_a_later_one() {
    let dir = tempfile::tempdir().unwrap();
    for rank in 0..3 {
        let calls = (1..3000)
            .map(|at| sum(if (rank, at) == (1, 5) || (rank, at) == (2, 2500) { 333 } else { 512 }));
        write(dir.path(), rank, &notes(rank, 3, 0, calls));
    }
    let diagnosis = diagnose(dir.path());
    assert_eq!(
        diagnosis.cause().unwrap(),
        "ranks disagree on a collective that is too old to be in their notes"
    );
    assert!(
        diagnosis.to_string().contains("rank 1 and the others differ before #952"),
        "{diagnosis}"
    );
}

/// Every ring is full, and no call is known to have finished, which is the most work.
#[test]
#[ignore = "a benchmark: ci/bench/recording runs it"]
fn benchmark_of_4096_ranks() {
    const SIZE: u32 = 4096;
    for (name, has_messages, cause) in [
        ("collectives", false, "rank 1234 never entered all_reduce #2048;"),
        ("sends and receives", true, "rank 1233 waits in send #1024 for rank 1234, which has no"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        for rank in 0..SIZE {
            let message =
                |operation, step| Signature { operation, rank: (rank + step) % SIZE, ..sum(512) };
            let pair = if has_messages {
                [message(Operation::Send, 1), message(Operation::Recv, SIZE - 1)]
            } else {
                [sum(512); 2]
            };
            let skipped = usize::from(rank == 1234) * (1 + usize::from(has_messages));
            write(
                dir.path(),
                rank,
                &notes(rank, SIZE, 0, pair.into_iter().cycle().take(layout::MAX_CALLS - skipped)),
            );
        }
        let mut seconds = [0.0; 5].map(|_| {
            let started = Instant::now();
            let found = diagnose(dir.path()).cause().unwrap();
            assert!(found.starts_with(cause), "{found}");
            started.elapsed().as_secs_f64()
        });
        seconds.sort_by(f64::total_cmp);
        println!("The analysis of {SIZE} ranks' {name}: {:.2} s, the median of 5", seconds[2]);
    }
}
