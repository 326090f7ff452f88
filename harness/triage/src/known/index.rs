//! Finds the entries that may match a test and its failure, without trying every entry.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::key::{JOINERS, splits, trailing_parts};
use super::prefilter::Prefilter;
use super::{Expression, Rule};
use crate::model::{Failure, TestId};

/// A key with at most this many entries gets no prefilter.
const MAX_UNFILTERED: usize = 8;

pub struct Index<'a> {
    pub(crate) rules: &'a [Rule],
    /// The keys with several entries. A key is identified by the index of its first rule.
    multi_entry: HashMap<usize, KeyRules>,
    /// A literal key is indexed under each test name that it could end in.
    by_name: HashMap<&'a str, Classes<'a>>,
    patterns: Prefilter,
    any_includes_class: bool,
}

/// The rules that share a key and a `match` mode.
struct KeyRules {
    all: Vec<usize>,
    /// One rule for each distinct way to classify a test that has not failed.
    representatives: Vec<usize>,
    by_message: Option<Prefilter>,
}

#[derive(Default)]
struct Classes<'a> {
    any: Vec<usize>,
    classless: Vec<usize>,
    named: HashMap<&'a str, Vec<usize>>,
}

impl KeyRules {
    fn new(all: Vec<usize>, rules: &[Rule]) -> Self {
        if all.len() <= MAX_UNFILTERED {
            return Self { representatives: all.clone(), all, by_message: None };
        }
        let mut representatives = IndexMap::new();
        for number in &all {
            let (rule, entry) = (&rules[*number], &rules[*number].entry);
            let fields = (&entry.suite, &entry.when, entry.flaky, rule.scope_id());
            representatives.entry(fields).or_insert(*number);
        }
        let literals = |&number: &usize| {
            let message = rules[number].message.as_deref();
            (number, message.map_or(Vec::new(), Expression::required_literals))
        };
        let by_message = Some(Prefilter::new(all.iter().map(literals).collect()));
        Self { representatives: representatives.into_values().collect(), all, by_message }
    }
}

impl<'a> Index<'a> {
    pub fn new(rules: &'a [Rule]) -> Self {
        let (mut by_name, mut multi_entry) = (HashMap::<_, Classes>::default(), HashMap::default());
        let (mut patterns, mut start) = (Vec::new(), 0);
        for run in rules.chunk_by(|a, b| a.key == b.key && a.entry.matching == b.entry.matching) {
            let (number, rule) = (start, &run[0]);
            start += run.len();
            if run.len() > 1 {
                multi_entry.insert(number, KeyRules::new((number..start).collect(), rules));
            }
            if let Some(pattern) = &rule.pattern {
                patterns.push((number, pattern.required_literals()));
                continue;
            }
            if let Some(module) = &rule.module {
                by_name.entry(module.as_str()).or_default().classless.push(number);
            }
            for key in std::iter::once(&rule.key).chain(&rule.recorded_key) {
                by_name.entry(key.as_str()).or_default().any.push(number);
                for (class, name) in splits(key) {
                    by_name.entry(name).or_default().named.entry(class).or_default().push(number);
                }
            }
        }
        let any_includes_class = rules.iter().any(Rule::pattern_includes_class);
        Self { rules, multi_entry, by_name, patterns: Prefilter::new(patterns), any_includes_class }
    }

    /// The indices of the rules that match `id`: literal keys, then patterns, each in list order.
    pub fn rules_for(&self, id: &TestId) -> Vec<usize> {
        self.pick(id, |entries| entries.all.clone())
    }

    /// The subset of `rules_for` that is enough to classify a test that has not failed.
    pub fn rules_for_pass(&self, id: &TestId) -> Vec<usize> {
        self.pick(id, |entries| entries.representatives.clone())
    }

    /// The subset of `rules_for` that may excuse an error of `failure`.
    pub fn rules_for_failure(&self, id: &TestId, failure: &Failure) -> Vec<usize> {
        self.pick(id, |KeyRules { all, by_message, .. }| match by_message {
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

    fn pick(&self, id: &TestId, select: impl Fn(&KeyRules) -> Vec<usize>) -> Vec<usize> {
        let keys = self.keys_for(id);
        if !keys.iter().any(|key| self.multi_entry.contains_key(key)) {
            return keys;
        }
        let rules = |key| self.multi_entry.get(&key).map_or(vec![key], &select);
        keys.into_iter().flat_map(rules).collect()
    }

    fn keys_for(&self, id: &TestId) -> Vec<usize> {
        let mut found = Vec::new();
        if let Some(Classes { any, classless, named }) = self.by_name.get(&*id.name) {
            found.extend(any.iter().chain(classless.iter().filter(|_| id.classname.is_empty())));
            found
                .extend(trailing_parts(&id.classname).filter_map(|part| named.get(part)).flatten());
            found.sort_unstable();
            found.dedup();
        }
        if !self.patterns.is_empty() {
            let candidates = match self.any_includes_class {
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
