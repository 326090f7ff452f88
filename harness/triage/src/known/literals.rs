//! Finds the few patterns that may match a text, by the fixed texts that their matches hold.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::HashMap;
use indexmap::IndexMap;
use regex_syntax::hir::{Class, Hir, HirKind};

/// A table is faster than a tree, and takes some hundred bytes for each of these.
const LITERAL_BYTES_IN_A_TABLE: usize = 64 << 10;
const MOST_CHOICES: usize = 64;

/// Texts in lower case, of which every match holds one.
pub type Choice = Vec<String>;

pub struct Prefilter {
    /// Finds the rarest choice of each pattern.
    literals: AhoCorasick,
    by_literal: Vec<Vec<usize>>,
    without_literal: Vec<usize>,
}

impl Prefilter {
    /// Each pattern is a number and its choices.
    pub fn new(patterns: Vec<(usize, Vec<Choice>)>) -> Self {
        let mut uses: HashMap<&str, usize> = HashMap::default();
        for literal in patterns.iter().flat_map(|(_, choices)| choices).flatten() {
            *uses.entry(literal).or_default() += 1;
        }
        let (mut by_literal, mut without_literal) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
        let rarity = |choice: &&Choice| {
            let shortest = choice.iter().map(String::len).min().unwrap_or(0);
            let most_uses = choice.iter().map(|literal| uses[literal.as_str()]).max();
            (shortest < 2, most_uses, usize::MAX - shortest)
        };
        for (number, choices) in &patterns {
            match choices.iter().min_by_key(rarity) {
                Some(choice) => {
                    choice.iter().for_each(|text| by_literal.entry(text).or_default().push(*number))
                }
                None => without_literal.push(*number),
            }
        }
        let is_small = by_literal.keys().map(|literal| literal.len()).sum::<usize>()
            <= LITERAL_BYTES_IN_A_TABLE;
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

    /// In order.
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
fn all_texts(pattern: &Hir) -> Option<Choice> {
    let mut texts: Choice = match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => {
            vec![std::str::from_utf8(&literal.0).ok()?.to_ascii_lowercase()]
        }
        HirKind::Class(Class::Unicode(class)) => {
            let members = class.iter().flat_map(|range| range.start()..=range.end());
            // Under `(?i)`, `k` and `s` take in the Kelvin sign and the long s.
            let members = members.filter(|c| !matches!(c, '\u{212a}' | '\u{17f}'));
            let members: Vec<_> = members.take(21).map(|c| c.to_ascii_lowercase().into()).collect();
            (1..=20).contains(&members.len()).then_some(members)?
        }
        HirKind::Capture(group) => all_texts(&group.sub)?,
        HirKind::Repetition(times) if (times.min, times.max) == (0, Some(1)) => {
            all_texts(&times.sub)?.into_iter().chain([String::new()]).collect()
        }
        HirKind::Alternation(parts) => {
            parts.iter().map(all_texts).collect::<Option<Vec<_>>>()?.concat()
        }
        HirKind::Concat(parts) => parts
            .iter()
            .try_fold(vec![String::new()], |so_far, part| joined(&so_far, &all_texts(part)?))?,
        HirKind::Class(_) | HirKind::Repetition(_) => return None,
    };
    texts.sort();
    texts.dedup();
    (texts.len() <= MOST_CHOICES && !texts.iter().any(|text| text.contains('\n'))).then_some(texts)
}

fn joined(starts: &Choice, ends: &Choice) -> Option<Choice> {
    let all = starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
    (starts.len() * ends.len() <= MOST_CHOICES).then(|| all.collect())
}

pub fn choices(pattern: &Hir) -> Vec<Choice> {
    let mut found = match (all_texts(pattern), pattern.kind()) {
        (Some(texts), _) => vec![texts],
        (None, HirKind::Literal(literal)) => {
            let text = std::str::from_utf8(&literal.0).unwrap_or_default();
            text.lines().map(|line| vec![line.to_ascii_lowercase()]).collect()
        }
        (None, HirKind::Capture(group)) => choices(&group.sub),
        (None, HirKind::Repetition(times)) if times.min > 0 => choices(&times.sub),
        (None, HirKind::Alternation(parts)) => {
            let longest = |part| {
                choices(part).into_iter().max_by_key(|choice| choice.iter().map(String::len).min())
            };
            let each: Option<Vec<_>> = parts.iter().map(longest).collect();
            Vec::from_iter(each.map(|each| each.concat()))
        }
        (None, HirKind::Concat(parts)) => {
            let (mut found, mut run) = (Vec::new(), vec![String::new()]);
            for part in parts {
                let texts = all_texts(part);
                let longer = texts.as_ref().and_then(|texts| joined(&run, texts));
                if longer.is_none() {
                    found.push(run);
                    found.extend(if texts.is_none() { choices(part) } else { Vec::new() });
                }
                run = longer.or(texts).unwrap_or_else(|| vec![String::new()]);
            }
            found.push(run);
            found
        }
        _ => Vec::new(),
    };
    found.retain(|choice| !choice.iter().any(String::is_empty));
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
            let filter = Prefilter::new(vec![(7, choices(&regex_syntax::parse(&pattern).unwrap()))]);
            if regex::Regex::new(&pattern).unwrap().is_match(&text) {
                prop_assert_eq!(filter.candidates(&[&text]), [7]);
            }
        }
    }
}
