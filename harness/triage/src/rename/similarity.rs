//! How one name differs from another.

use rapidfuzz::distance::indel;

use crate::text::words;

/// The share of two names' characters that they must have in common.
const MIN_SIMILARITY: f64 = 0.7;
/// Longer names are generated, and comparing them takes quadratic time.
const MAX_NAME_BYTES: usize = 1024;
const PARAMETER_VALUES: &str = "true false none on off cpu cuda hip xpu gloo nccl rccl mpi ucc \
    sum prod min max avg send recv int uint long half float double eager lazy small large";
/// Before a word, these make its opposite or its variant: `async`, `isend`, `nonblocking`.
const VARIANT_PREFIXES: [&str; 8] = ["a", "i", "u", "in", "un", "no", "non", "not"];

/// Each row is the spellings of one parameter value.
const SYNONYMS: [&[&str]; 16] = [
    &["float16", "fp16", "f16", "half"],
    &["bfloat16", "bf16"],
    &["float32", "fp32", "f32", "float"],
    &["float64", "fp64", "f64", "double"],
    &["float8", "fp8", "f8"],
    &["int8", "i8"],
    &["int16", "i16"],
    &["int32", "i32", "int"],
    &["int64", "i64", "long"],
    &["uint8", "u8"],
    &["uint16", "u16"],
    &["uint32", "u32"],
    &["uint64", "u64"],
    &["bool", "boolean"],
    &["avg", "average"],
    &["prod", "product"],
];
/// Before a type, these only say where it is from: `torch.float16`.
const TYPE_MODULES: [&str; 4] = ["torch", "np", "numpy", "dtype"];

/// The likeliest rename first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// Words are added, dropped or spelled another way.
    Respelled,
    /// Some words are replaced by different words.
    OtherWord,
    /// A parameter has another value, as among siblings.
    OtherValue,
}

#[derive(Clone, Copy, Debug)]
pub struct Similarity {
    pub change: Change,
    /// Characters added and dropped.
    pub distance: usize,
    /// The lengths in bytes of the common prefix and suffix, in whole words.
    pub shared: (usize, usize),
}

fn distance(a: &str, b: &str) -> usize {
    indel::distance(a.bytes(), b.bytes())
}

fn is_close(distance: usize, a: &str, b: &str) -> bool {
    distance as f64 <= (1.0 - MIN_SIMILARITY) * (a.len() + b.len()) as f64
}

fn is_boundary(name: &str, at: usize) -> bool {
    let Some((before, after)) = name.split_at_checked(at) else { return false };
    match (before.chars().next_back(), after.chars().next()) {
        (Some(last), Some(next)) if last.is_alphanumeric() && next.is_alphanumeric() => {
            next.is_uppercase() && !last.is_uppercase()
        }
        _ => true,
    }
}

fn without_prefix(name: &str) -> &str {
    name.strip_prefix("test_").unwrap_or(name)
}

/// Whether two texts differ only in case, in what joins their words, and in synonyms.
fn is_respelling(old: &str, new: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        let is_among =
            |word: &str, row: &[&str]| row.iter().any(|own| own.eq_ignore_ascii_case(word));
        words(text).filter(move |word| !is_among(word, &TYPE_MODULES)).flat_map(move |word| {
            let usual = SYNONYMS.iter().find(|row| is_among(word, row)).map_or(word, |row| row[0]);
            // `1-23` is not `12-3`.
            let end = usual.ends_with(|c: char| c.is_ascii_digit()).then_some(b' ');
            usual.bytes().map(|byte| byte.to_ascii_lowercase()).chain(end)
        })
    }
    // Most names that are compared differ in a number, which is quicker to see.
    let number = |text| words(text).find(|word| word.bytes().all(|byte| byte.is_ascii_digit()));
    number(old).zip(number(new)).is_none_or(|(a, b)| a == b)
        && letters(old).eq(letters(new))
        && letters(old).next().is_some()
}

/// `None` unless the names are close.
pub fn similarity(old: &str, new: &str) -> Option<Similarity> {
    if old.len().max(new.len()) > MAX_NAME_BYTES {
        return None;
    }
    let (bare_old, bare_new) = (without_prefix(old), without_prefix(new));
    let apart = distance(bare_old, bare_new);
    let has_parameters =
        |plain, full: &str| full.strip_prefix(plain).is_some_and(|rest| rest.starts_with('['));
    let is_near =
        is_close(apart, bare_old, bare_new) || has_parameters(old, new) || has_parameters(new, old);
    // In a short name, one parameter's spelling can be most of it.
    let has_same_function = || old.ends_with(']') && old.split('[').next() == new.split('[').next();
    if !is_near && !has_same_function() {
        return None;
    }
    let same = |(a, b): &(u8, u8)| a == b;
    let start = old.bytes().zip(new.bytes()).take_while(same).count();
    let start = (0..=start).rfind(|at| is_boundary(old, *at) && is_boundary(new, *at))?;
    let end = old[start..].bytes().rev().zip(new[start..].bytes().rev()).take_while(same).count();
    let end = (0..=end)
        .rfind(|back| is_boundary(old, old.len() - back) && is_boundary(new, new.len() - back))?;
    let (was, is) = (&old[start..old.len() - end], &new[start..new.len() - end]);
    if is_respelling(was, is) {
        return Some(Similarity {
            change: Change::Respelled,
            distance: apart,
            shared: (start, end),
        });
    } else if !is_near {
        return None;
    }

    let digits = |text: &'_ str| text.chars().filter(char::is_ascii_digit).collect::<String>();
    let value = |text| {
        words(text)
            .find(|word| PARAMETER_VALUES.split(' ').any(|value| value.eq_ignore_ascii_case(word)))
    };
    let (old_digits, new_digits) = (digits(was), digits(is));
    let is_one_word = words(was).chain(words(is)).count() == 2;
    let is_variant = |plain: &str, other: &str| {
        let [plain, other] =
            [plain, other].map(|text| words(text).collect::<String>().to_lowercase());
        other.strip_suffix(&plain).is_some_and(|prefix| {
            VARIANT_PREFIXES.contains(&prefix) && prefix.len() + plain.len() > 1
        })
    };
    let change = if is_variant(was, is) || is_variant(is, was) {
        Change::OtherValue
    } else if words(was).next().is_none() || words(is).next().is_none() {
        Change::Respelled
    } else if old[..start].contains(['[', '/'])
        || !old_digits.is_empty()
            && !new_digits.is_empty()
            && (old_digits != new_digits || is_one_word)
        || value(was).zip(value(is)).is_some_and(|(a, b)| !a.eq_ignore_ascii_case(b))
    {
        Change::OtherValue
    } else if is_close(distance(was, is), was, is) {
        Change::Respelled
    } else {
        Change::OtherWord
    };
    Some(Similarity { change, distance: apart, shared: (start, end) })
}

#[cfg(test)]
mod tests {
    use super::Change::*;
    use super::*;

    #[test]
    fn changes_are_told_apart() {
        for (old, new, change) in [
            ("test_timeout_backend_nccl", "test_timeout_backend_nccl-legacy", Some(Respelled)),
            ("test_all_reduce_sum", "test_allreduce_sum", Some(Respelled)),
            ("test_x", "test_x[float32]", Some(Respelled)),
            ("test_ring[nccl]", "test_ring[nccl-old]", Some(Respelled)),
            ("test_sum[fp16]", "test_sum[float16]", Some(Respelled)),
            ("test_x[half-bf16]", "test_x[torch.float16-bfloat16]", Some(Respelled)),
            ("test_reduce_fp32_sum", "test_reduce_float32_sum", Some(Respelled)),
            ("test_op[allreduce]", "test_op[AllReduce]", Some(Respelled)),
            ("test_reduce[fp16]", "test_reduce[bfloat16]", Some(OtherValue)),
            ("test_allreduce[fp16]", "test_allreduce[float32]", Some(OtherValue)),
            ("test_x[fp16]", "test_x[float32]", None),
            ("test_reduce[1-23]", "test_reduce[12-3]", Some(OtherValue)),
            ("test_get_future_result", "test_fetch_future_result", Some(OtherWord)),
            ("GroupInitTest", "GroupStartTest", Some(OtherWord)),
            ("test_ring[tree]", "test_ring[mesh]", Some(OtherValue)),
            ("test_sum_size_1024", "test_sum_size_2048", Some(OtherValue)),
            ("test_sum_size_1", "test_sum_size_10", Some(OtherValue)),
            ("test_reduce_fp16", "test_reduce_bf16", Some(OtherValue)),
            ("test_trace_timing_True", "test_trace_timing_False", Some(OtherValue)),
            ("test_timeout_backend_nccl", "test_timeout_backend_gloo", Some(OtherValue)),
            ("test_allreduce_min", "test_allreduce_max", Some(OtherValue)),
            ("test_init_blocking", "test_init_non_blocking", Some(OtherValue)),
            ("test_nccl_isend", "test_nccl_send", Some(OtherValue)),
            ("IsEven/0", "IsEven/1", Some(OtherValue)),
            ("test_größe_a", "test_grüße_a", Some(Respelled)),
            ("test_nccl_broadcast", "test_nccl_reduce", None),
            ("test_a", "test_b", None),
        ] {
            assert_eq!(similarity(old, new).map(|like| like.change), change, "{old} to {new}");
        }
    }
}
