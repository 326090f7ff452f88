//! Finds the entries whose keys name a test, without trying every key.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::HashMap;
use indexmap::IndexMap;

use super::Rule;
use super::key::{JOINERS, splits, trailing_parts};
use crate::model::TestId;

/// A table is faster than a tree, and takes some hundred bytes for each of these.
const LITERAL_BYTES_IN_A_TABLE: usize = 64 << 10;

pub struct Index<'a> {
    rules: &'a [Rule],
    /// A literal key stands under each name that it could end in.
    by_name: HashMap<&'a str, Classes<'a>>,
    /// Finds the rarest fixed text of each pattern.
    literals: AhoCorasick,
    by_literal: Vec<Vec<usize>>,
    without_literal: Vec<usize>,
    any_spells_class: bool,
}

#[derive(Default)]
struct Classes<'a> {
    any: Vec<usize>,
    named: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Index<'a> {
    pub fn new(rules: &'a [Rule]) -> Self {
        let mut uses: HashMap<&str, usize> = HashMap::default();
        for literal in rules.iter().flat_map(|rule| &rule.pattern).flat_map(|key| key.literals()) {
            *uses.entry(literal).or_default() += 1;
        }
        let mut by_name: HashMap<_, Classes> = HashMap::default();
        let (mut by_literal, mut without_literal) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
        for (number, rule) in rules.iter().enumerate() {
            let Some(pattern) = &rule.pattern else {
                by_name.entry(rule.key.as_str()).or_default().any.push(number);
                for (class, name) in splits(&rule.key) {
                    by_name.entry(name).or_default().named.entry(class).or_default().push(number);
                }
                continue;
            };
            let rarity = |literal: &&String| (uses[literal.as_str()], usize::MAX - literal.len());
            match pattern.literals().iter().min_by_key(rarity) {
                Some(literal) => by_literal.entry(literal).or_default().push(number),
                None => without_literal.push(number),
            }
        }
        let is_small = by_literal.keys().map(|literal| literal.len()).sum::<usize>()
            <= LITERAL_BYTES_IN_A_TABLE;
        let literals = AhoCorasick::builder()
            .kind(is_small.then_some(AhoCorasickKind::DFA))
            .build(by_literal.keys());
        Self {
            rules,
            by_name,
            literals: literals.expect("lists are of limited size"),
            by_literal: by_literal.into_values().collect(),
            without_literal,
            any_spells_class: rules.iter().any(Rule::pattern_spells_class),
        }
    }

    /// The numbers of the rules that name `id`: literal keys first, each kind in the list's order.
    pub fn rules_for(&self, id: &TestId) -> Vec<usize> {
        let mut found = Vec::new();
        if let Some(Classes { any, named }) = self.by_name.get(&*id.name) {
            found.extend(any);
            found
                .extend(trailing_parts(&id.classname).filter_map(|part| named.get(part)).flatten());
            found.sort_unstable();
        }
        if !self.by_literal.is_empty() || !self.without_literal.is_empty() {
            found.extend(self.patterns_for(id));
        }
        found
    }

    fn patterns_for(&self, id: &TestId) -> Vec<usize> {
        let mut candidates = self.without_literal.clone();
        let mut search = |text: &str| {
            let found = self.literals.find_overlapping_iter(text);
            candidates.extend(found.flat_map(|found| &self.by_literal[found.pattern()]));
        };
        match self.any_spells_class {
            true => JOINERS
                .iter()
                .for_each(|joiner| search(&[&id.classname, *joiner, &id.name].concat())),
            false => search(&id.name),
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates.retain(|number| self.rules[*number].names(id));
        candidates
    }
}
