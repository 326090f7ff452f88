//! Finds the few patterns that may match a text, by the literals that their matches must contain.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::HashMap;
use indexmap::IndexMap;
use regex_syntax::hir::{Class, Hir, HirKind};

/// Limits the literals' total length for a DFA, which is faster but takes hundreds of bytes each.
const MAX_DFA_BYTES: usize = 64 << 10;
const MAX_SET_SIZE: usize = 64;

/// Lower-case literals, of which every match contains at least one.
pub type LiteralSet = Vec<String>;

pub struct Prefilter {
    /// Searches for the rarest literal set of each pattern.
    literals: AhoCorasick,
    by_literal: Vec<Vec<usize>>,
    without_literal: Vec<usize>,
}

impl Prefilter {
    /// Each pattern is given as its number and its required literal sets.
    pub fn new(patterns: Vec<(usize, Vec<LiteralSet>)>) -> Self {
        let mut uses: HashMap<&str, usize> = HashMap::default();
        for literal in
            patterns.iter().flat_map(|(_, required_literals)| required_literals).flatten()
        {
            *uses.entry(literal).or_default() += 1;
        }
        let (mut by_literal, mut without_literal) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
        let rarity = |set: &&LiteralSet| {
            let shortest = set.iter().map(String::len).min().unwrap_or(0);
            let most_uses = set.iter().map(|literal| uses[literal.as_str()]).max();
            (shortest < 2, most_uses, usize::MAX - shortest)
        };
        for (number, required_literals) in &patterns {
            match required_literals.iter().min_by_key(rarity) {
                Some(set) => {
                    set.iter().for_each(|text| by_literal.entry(text).or_default().push(*number))
                }
                None => without_literal.push(*number),
            }
        }
        let is_small =
            by_literal.keys().map(|literal| literal.len()).sum::<usize>() <= MAX_DFA_BYTES;
        let literals = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .kind(is_small.then_some(AhoCorasickKind::DFA))
            .build(by_literal.keys());
        let literals = literals.expect("lists are of limited size");
        Self { literals, by_literal: by_literal.into_values().collect(), without_literal }
    }

    pub fn is_empty(&self) -> bool {
        self.by_literal.is_empty() && self.without_literal.is_empty()
    }

    /// The numbers of the patterns that may match any of `texts`, in ascending order.
    pub fn candidates(&self, texts: &[&str]) -> Vec<usize> {
        let found = texts.iter().flat_map(|text| self.literals.find_overlapping_iter(text));
        let mut literals: Vec<_> = found.map(|found| found.pattern()).collect();
        literals.sort_unstable();
        literals.dedup();
        let mut candidates = self.without_literal.clone();
        candidates.extend(literals.into_iter().flat_map(|literal| &self.by_literal[literal]));
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}

/// All the texts that `pattern` matches, if they are few and in one line.
fn exact_matches(pattern: &Hir) -> Option<LiteralSet> {
    let mut texts: LiteralSet = match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => {
            vec![std::str::from_utf8(&literal.0).ok()?.to_ascii_lowercase()]
        }
        HirKind::Class(Class::Unicode(class)) => {
            let members = class.iter().flat_map(|range| range.start()..=range.end());
            // Under `(?i)`, `k` and `s` also match the Kelvin sign and the long s.
            let members = members.filter(|c| !matches!(c, '\u{212a}' | '\u{17f}'));
            let members: Vec<_> = members.take(21).map(|c| c.to_ascii_lowercase().into()).collect();
            (1..=20).contains(&members.len()).then_some(members)?
        }
        HirKind::Capture(group) => exact_matches(&group.sub)?,
        HirKind::Repetition(times) if (times.min, times.max) == (0, Some(1)) => {
            exact_matches(&times.sub)?.into_iter().chain([String::new()]).collect()
        }
        HirKind::Alternation(parts) => {
            parts.iter().map(exact_matches).collect::<Option<Vec<_>>>()?.concat()
        }
        HirKind::Concat(parts) => parts.iter().try_fold(vec![String::new()], |so_far, part| {
            cross_product(&so_far, &exact_matches(part)?)
        })?,
        HirKind::Class(_) | HirKind::Repetition(_) => return None,
    };
    texts.sort();
    texts.dedup();
    (texts.len() <= MAX_SET_SIZE && !texts.iter().any(|text| text.contains('\n'))).then_some(texts)
}

fn cross_product(starts: &LiteralSet, ends: &LiteralSet) -> Option<LiteralSet> {
    let all = starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
    (starts.len() * ends.len() <= MAX_SET_SIZE).then(|| all.collect())
}

pub fn required_literals(pattern: &Hir) -> Vec<LiteralSet> {
    let mut found = match (exact_matches(pattern), pattern.kind()) {
        (Some(texts), _) => vec![texts],
        (None, HirKind::Literal(literal)) => {
            let text = std::str::from_utf8(&literal.0).unwrap_or_default();
            text.lines().map(|line| vec![line.to_ascii_lowercase()]).collect()
        }
        (None, HirKind::Capture(group)) => required_literals(&group.sub),
        (None, HirKind::Repetition(times)) if times.min > 0 => required_literals(&times.sub),
        (None, HirKind::Alternation(parts)) => {
            let shortest = |set: &LiteralSet| set.iter().map(String::len).min();
            let longest = |part| required_literals(part).into_iter().max_by_key(shortest);
            let each: Option<Vec<_>> = parts.iter().map(longest).collect();
            Vec::from_iter(each.map(|each| each.concat()))
        }
        (None, HirKind::Concat(parts)) => {
            let (mut found, mut run) = (Vec::new(), vec![String::new()]);
            for part in parts {
                let texts = exact_matches(part);
                let longer = texts.as_ref().and_then(|texts| cross_product(&run, texts));
                if longer.is_none() {
                    found.push(run);
                    found.extend(if texts.is_none() {
                        required_literals(part)
                    } else {
                        Vec::new()
                    });
                }
                run = longer.or(texts).unwrap_or_else(|| vec![String::new()]);
            }
            found.push(run);
            found
        }
        _ => Vec::new(),
    };
    found.retain(|set| !set.iter().any(String::is_empty));
    found
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn no_pattern_that_matches_is_left_out(
            pattern in r"(\(\?i\))?(a|B|ab|\\n|\.|\[ab\]|\(a\|bb\)|\(ab\+\|c\.\)|c\?|b\*|\(ab\)\+){1,5}",
            text in "[abcAB\n]{0,8}",
        ) {
            let filter = Prefilter::new(vec![(7, required_literals(&regex_syntax::parse(&pattern).unwrap()))]);
            if regex::Regex::new(&pattern).unwrap().is_match(&text) {
                prop_assert_eq!(filter.candidates(&[&text]), [7]);
            }
        }
    }
}
