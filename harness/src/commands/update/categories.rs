//! Names the categories of added entries.

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use harness_triage::known::{List, key};
use harness_triage::model::{Kind, TestId};
use harness_triage::signature::Signature;

const WORDS: usize = 6;
/// Words that any error may have.
const FILLERS: [&str; 16] = [
    "a",
    "an",
    "the",
    "is",
    "was",
    "be",
    "has",
    "of",
    "to",
    "at",
    "in",
    "for",
    "and",
    "error",
    "exception",
    "failed",
];

/// An error's kind, and the `message` of its entry.
type Cause = (Kind, String);

pub struct Categories {
    by_cause: HashMap<Cause, String>,
    taken: HashSet<String>,
    /// The new categories that are named after tests, by their first choice of a name. The errors
    /// of one test's parameters differ, and share a category.
    by_subject: HashMap<String, String>,
}

impl Categories {
    /// Errors join the categories of the list's entries, except those of `doubtful_keys`.
    pub fn new(list: &List, doubtful_keys: &HashSet<&str>) -> Self {
        let by_cause = list
            .rules
            .iter()
            .filter(|rule| !doubtful_keys.contains(&*rule.key))
            .map(|rule| &rule.entry)
            .filter_map(|entry| {
                Some(((entry.kind?, entry.message.clone()?), entry.category.clone()))
            });
        let taken = list.categories.iter().cloned().collect();
        Self { by_cause: by_cause.collect(), taken, by_subject: HashMap::default() }
    }

    /// The category of an entry with the same cause, or a new one. `tests` all have this error.
    pub fn of(&mut self, signature: &Signature, message: &str, tests: &[&TestId]) -> String {
        let cause = (signature.kind, message.to_owned());
        if let Some(name) = self.by_cause.get(&cause) {
            return name.clone();
        }
        let (words, subject) = (words(signature), subject(tests));
        let name = match (vague_kind(signature, &words), subject) {
            (Some(kind), Some(subject)) => {
                let stem = format!("{subject}_{kind}");
                let name = self
                    .by_subject
                    .get(&stem)
                    .cloned()
                    .unwrap_or_else(|| self.first_free([stem.clone()]));
                self.by_subject.entry(stem).or_insert(name).clone()
            }
            (Some(kind), None) => {
                self.first_free([kind.clone(), format!("{kind}_of_{}", function(tests[0]))])
            }
            (None, subject) => {
                let first = |count: usize| words[..words.len().min(count)].join("_");
                let subject = subject.unwrap_or_else(|| function(tests[0]));
                self.first_free([
                    first(WORDS),
                    first(2 * WORDS),
                    format!("{}_in_{subject}", first(WORDS)),
                ])
            }
        };
        self.by_cause.entry(cause).or_insert(name).clone()
    }

    /// Takes the first free name, or else numbers the last.
    fn first_free<const N: usize>(&mut self, names: [String; N]) -> String {
        let last = names[N - 1].clone();
        // From the size of the set on, a free number is near.
        let numbers = (2..10).chain(self.taken.len()..);
        let mut names = names.into_iter().chain(numbers.map(|number| format!("{last}_{number}")));
        let name = names.find(|name| !self.taken.contains(name)).expect("an endless supply");
        self.taken.insert(name.clone());
        name
    }
}

/// The words of an error, without placeholders. The exception's class counts if little else does.
fn words(signature: &Signature) -> Vec<String> {
    let (class, text) = match signature.text.split_once(": ") {
        Some((class, rest)) if !class.contains(' ') => (class, rest),
        _ if !signature.text.contains(' ') => (&*signature.text, ""),
        _ => ("", &*signature.text),
    };
    let telling = |text: &str| {
        let is_placeholder = |word: &str| word.starts_with('<') && word.ends_with('>');
        let parts = text
            .split_whitespace()
            .filter(|word| !is_placeholder(word.trim_matches([',', '.', ':', ';'])));
        let words =
            parts.flat_map(|part| Vec::from_iter(snake_case(part).split('_').map(str::to_owned)));
        let is_word =
            |word: &String| word.starts_with(char::is_alphabetic) && !FILLERS.contains(&&**word);
        Vec::from_iter(words.filter(is_word).collect::<IndexSet<_>>())
    };
    let words = telling(text);
    match words.len() {
        0..3 => [telling(class.rsplit('.').next().unwrap_or(class)), words].concat(),
        _ => words,
    }
}

/// A word for an error whose own text says less than its test's name.
fn vague_kind(signature: &Signature, words: &[String]) -> Option<String> {
    let text = signature.text.trim_start_matches("AssertionError").trim_start_matches(": ");
    let class = text.split(':').next().filter(|class| !class.is_empty() && !class.contains(' '));
    let is_about_the_process = text.starts_with("the process ")
        || text.starts_with("Failed with exit code") && !text.contains("; ");
    match signature.kind {
        Kind::Timeout => Some("timeout".into()),
        _ if text.starts_with("assert") || text.is_empty() && !signature.text.is_empty() => {
            Some("assertion".into())
        }
        kind if is_about_the_process => Some(kind.name().into()),
        kind => (words.len() < 2).then(|| class.map_or(kind.name().into(), snake_case)),
    }
}

/// The function or the class that all of `tests` share.
fn subject(tests: &[&TestId]) -> Option<String> {
    let class =
        |id: &TestId| without_test(id.classname.rsplit(['.', ':']).next().unwrap_or_default());
    [function, class].into_iter().find_map(|name_of: fn(&TestId) -> String| {
        let mut names: IndexSet<_> = tests.iter().map(|id| name_of(id)).collect();
        names.pop().filter(|name| names.is_empty() && !name.is_empty())
    })
}

fn function(id: &TestId) -> String {
    without_test(key::bare_name(&id.name))
}

fn without_test(name: &str) -> String {
    let name = snake_case(name);
    let words = name.split('_').filter(|word| !["test", "tests"].contains(word));
    Some(words.take(2 * WORDS).collect::<Vec<_>>().join("_"))
        .filter(|rest| !rest.is_empty())
        .unwrap_or(name)
}

fn snake_case(text: &str) -> String {
    heck::ToSnakeCase::to_snake_case(text)
}
