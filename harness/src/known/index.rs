//! Finds the entries whose keys name a test, without trying every key.

use std::collections::HashMap;

use super::List;
use crate::model::TestId;

const JOINERS: [&str; 2] = [".", "::"];

pub struct Index<'a> {
    list: &'a List,
    /// Names contain joiners too, so a literal key stands under each name that it could end in,
    /// with the class that would leave.
    by_name: HashMap<&'a str, Vec<(Option<&'a str>, usize)>>,
    patterns: Vec<usize>,
}

impl<'a> Index<'a> {
    pub fn new(list: &'a List) -> Self {
        let mut index = Self { list, by_name: HashMap::new(), patterns: Vec::new() };
        for (number, rule) in list.rules.iter().enumerate() {
            if rule.pattern.is_some() {
                index.patterns.push(number);
                continue;
            }
            index.by_name.entry(&rule.key).or_default().push((None, number));
            for (class, name) in splits(&rule.key) {
                index.by_name.entry(name).or_default().push((Some(class), number));
            }
        }
        index
    }

    /// The numbers of the rules that name `id`: literal keys first, each kind in the list's order.
    pub fn rules_for(&self, id: &TestId) -> Vec<usize> {
        let literal = self.by_name.get(&*id.name).into_iter().flatten();
        let in_class = |class: &str| trailing_parts(&id.classname).any(|part| part == class);
        let mut found: Vec<_> = literal
            .filter(|(class, _)| class.is_none_or(in_class))
            .map(|(_, number)| *number)
            .collect();
        if !self.patterns.is_empty() {
            let joined = trailing_parts(&id.classname)
                .flat_map(|part| JOINERS.map(|joiner| format!("{part}{joiner}{}", id.name)));
            let forms: Vec<_> = joined.collect();
            found.extend(self.patterns.iter().filter(|number| {
                let rule = &self.list.rules[**number];
                // `test_a*` is about names, and must not take in every test of a module `test_a`.
                let names_class = JOINERS.iter().any(|joiner| rule.spells(joiner));
                let pattern = rule.pattern.as_ref().expect("listed as a pattern");
                pattern.is_match(&id.name)
                    || names_class && forms.iter().any(|form| pattern.is_match(form))
            }));
        }
        found
    }
}

impl super::Rule {
    /// Whether the key holds `joiner` as plain text.
    fn spells(&self, joiner: &str) -> bool {
        match self.entry.matching {
            super::format::Matching::Regex => self.key.contains(&regex::escape(joiner)),
            _ => self.key.contains(joiner),
        }
    }
}

fn splits(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let at = move |joiner: &'static str| {
        text.match_indices(joiner)
            .map(move |(start, _)| (&text[..start], &text[start + joiner.len()..]))
    };
    JOINERS.into_iter().flat_map(at)
}

fn trailing_parts(classname: &str) -> impl Iterator<Item = &str> {
    std::iter::once(classname)
        .chain(splits(classname).map(|(_, rest)| rest))
        .filter(|part| !part.is_empty())
}
