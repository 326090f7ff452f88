//! Finds the entries that may speak of a test and its failure, without trying every entry.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::Rule;
use super::key::{JOINERS, splits, trailing_parts};
use super::literals::Prefilter;
use crate::model::{Failure, TestId};

/// Up to so many entries of one key are simply all tried.
const FEW: usize = 8;

pub struct Index<'a> {
    pub(crate) rules: &'a [Rule],
    /// Keys are known by the number of their first rule.
    several: HashMap<usize, Entries>,
    /// A literal key stands under each name that it could end in.
    by_name: HashMap<&'a str, Classes<'a>>,
    patterns: Prefilter,
    any_spells_class: bool,
}

/// The rules of a key that has several, and that read it in the same way.
struct Entries {
    all: Vec<usize>,
    /// One for each way to judge a test that has not failed.
    kinds: Vec<usize>,
    by_message: Option<Prefilter>,
}

#[derive(Default)]
struct Classes<'a> {
    any: Vec<usize>,
    named: HashMap<&'a str, Vec<usize>>,
}

impl Entries {
    fn new(all: Vec<usize>, rules: &[Rule]) -> Self {
        if all.len() <= FEW {
            return Self { kinds: all.clone(), all, by_message: None };
        }
        let mut kinds = IndexMap::new();
        for number in &all {
            let (rule, entry) = (&rules[*number], &rules[*number].entry);
            let reach = rule.reach.as_ref().map(std::sync::Arc::as_ptr);
            kinds.entry((&entry.suite, &entry.when, entry.flaky, reach)).or_insert(*number);
        }
        let choices = |number: &usize| {
            (*number, rules[*number].message.as_ref().map_or(Vec::new(), |wanted| wanted.choices()))
        };
        let by_message = Some(Prefilter::new(all.iter().map(choices).collect()));
        Self { kinds: kinds.into_values().collect(), all, by_message }
    }
}

impl<'a> Index<'a> {
    pub fn new(rules: &'a [Rule]) -> Self {
        let (mut by_name, mut several) = (HashMap::<_, Classes>::default(), HashMap::default());
        let (mut patterns, mut start) = (Vec::new(), 0);
        for run in rules.chunk_by(|a, b| a.key == b.key && a.entry.matching == b.entry.matching) {
            let (number, rule) = (start, &run[0]);
            start += run.len();
            if run.len() > 1 {
                several.insert(number, Entries::new((number..start).collect(), rules));
            }
            if let Some(pattern) = &rule.pattern {
                patterns.push((number, pattern.choices()));
                continue;
            }
            for key in std::iter::once(&rule.key).chain(&rule.recorded_key) {
                by_name.entry(key.as_str()).or_default().any.push(number);
                for (class, name) in splits(key) {
                    by_name.entry(name).or_default().named.entry(class).or_default().push(number);
                }
            }
        }
        let any_spells_class = rules.iter().any(Rule::pattern_spells_class);
        Self { rules, several, by_name, patterns: Prefilter::new(patterns), any_spells_class }
    }

    /// The numbers of the rules that name `id`: literal keys first, each kind in the list's order.
    pub fn rules_for(&self, id: &TestId) -> Vec<usize> {
        self.pick(id, |entries| entries.all.clone())
    }

    /// Of those, enough to judge a test that has not failed.
    pub fn rules_for_pass(&self, id: &TestId) -> Vec<usize> {
        self.pick(id, |entries| entries.kinds.clone())
    }

    /// Of those, all that may excuse an error of `failure`.
    pub fn rules_for_failure(&self, id: &TestId, failure: &Failure) -> Vec<usize> {
        self.pick(id, |Entries { all, by_message, .. }| match by_message {
            Some(filter) => {
                let texts = failure.parts().flat_map(|part| [&*part.message, &*part.text]);
                filter.candidates(&texts.collect::<Vec<_>>())
            }
            None => all.clone(),
        })
    }

    pub fn rules_at(&self, numbers: Vec<usize>) -> Vec<&'a Rule> {
        numbers.into_iter().map(|number| &self.rules[number]).collect()
    }

    fn pick(&self, id: &TestId, of_several: impl Fn(&Entries) -> Vec<usize>) -> Vec<usize> {
        let keys = self.keys_for(id);
        if !keys.iter().any(|key| self.several.contains_key(key)) {
            return keys;
        }
        keys.into_iter()
            .flat_map(|key| self.several.get(&key).map_or(vec![key], &of_several))
            .collect()
    }

    fn keys_for(&self, id: &TestId) -> Vec<usize> {
        let mut found = Vec::new();
        if let Some(Classes { any, named }) = self.by_name.get(&*id.name) {
            found.extend(any);
            found
                .extend(trailing_parts(&id.classname).filter_map(|part| named.get(part)).flatten());
            found.sort_unstable();
            found.dedup();
        }
        if !self.patterns.is_empty() {
            let candidates = match self.any_spells_class {
                true => {
                    let [a, b] = JOINERS.map(|joiner| [&id.classname, joiner, &id.name].concat());
                    self.patterns.candidates(&[&a, &b])
                }
                false => self.patterns.candidates(&[&id.name]),
            };
            found.extend(candidates.into_iter().filter(|number| self.rules[*number].names(id)));
        }
        found
    }
}
