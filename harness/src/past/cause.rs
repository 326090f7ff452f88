//! What the history keeps of a failure, and how outdated signatures compare with current ones.

use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::Regex;

use crate::model::{Failure, Kind, TestId};
use crate::signature::Signature;
use crate::text::words;

/// Ends each stored signature. The outdated ones lack it, and no failure's text can hold it.
const END: char = '\u{1e}';
/// Of one test, as in its subtests.
const MOST_FURTHER: usize = 50;
const FIRST_WORDS: usize = 3;

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new("<[a-z]+>").expect("valid"));
static EXCEPTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[\w.]+(?:Error|Exception)\b").expect("valid"));
/// An exception that any check raises, or that only passes on another process's failure.
static SAYS_LITTLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("(?i)assert|exit|terminated|process|child|peer|connection|abort").expect("valid")
});

#[derive(PartialEq, Eq, Hash)]
pub struct Cause {
    pub signature: Signature,
    /// Of the test's further failures, such as in teardown.
    pub further: Vec<Signature>,
    /// An earlier harness made it, and may have taken a banner or a launcher's words for the error.
    pub is_outdated: bool,
}

impl Cause {
    pub fn of(id: &TestId, failure: &Failure) -> Self {
        let further = failure.further.iter().take(MOST_FURTHER).map(|part| Signature::of(id, part));
        Self {
            signature: Signature::of(id, failure),
            further: further.collect::<IndexSet<_>>().into_iter().collect(),
            is_outdated: false,
        }
    }

    /// The `text` of its row in the history.
    pub fn to_stored(&self) -> String {
        let further = self.further.iter().map(|part| format!("{} {}", part.kind.name(), part.text));
        let texts = std::iter::once(self.signature.text.clone()).chain(further);
        texts.map(|text| format!("{}{END}", text.replace(END, ""))).collect()
    }

    pub fn from_stored(kind: &str, stored: &str) -> Option<Self> {
        let signature = |(kind, text): (&str, &str)| {
            Some(Signature { kind: Kind::named(kind)?, text: text.to_owned() })
        };
        let mut texts = stored.split_terminator(END);
        Some(Self {
            signature: signature((kind, texts.next().unwrap_or_default()))?,
            further: texts.map(|text| signature(text.split_once(' ')?)).collect::<Option<_>>()?,
            is_outdated: !stored.ends_with(END),
        })
    }

    pub fn signatures(&self) -> impl Iterator<Item = &Signature> {
        std::iter::once(&self.signature).chain(&self.further)
    }

    /// Whether the two are one failure. `None` if one is outdated, and that cannot be told.
    pub fn is_same_as(&self, other: &Self) -> Option<bool> {
        let (old, new) = match (self.is_outdated, other.is_outdated) {
            (true, false) => (&self.signature, &other.signature),
            (false, true) => (&other.signature, &self.signature),
            _ => return Some(self.signature == other.signature),
        };
        let first_words = |text| steady_words(text).into_iter().take(FIRST_WORDS);
        let is_other_exception = || {
            let class = EXCEPTION.find(&old.text).filter(|_| !SAYS_LITTLE.is_match(&old.text));
            class.is_some_and(|class| {
                EXCEPTION.is_match(&new.text) && !new.text.contains(class.as_str())
            })
        };
        if old.kind != new.kind || is_other_exception() {
            return Some(false);
        }
        let starts_alike = !old.text.is_empty() && new.text.starts_with(&old.text)
            || first_words(&old.text).count() == FIRST_WORDS
                && first_words(&old.text).eq(first_words(&new.text));
        (old == new || starts_alike).then_some(true)
    }

    /// Like [`is_same_as`](Self::is_same_as), for a failure whose text is at hand. Whatever an
    /// earlier harness took for the error, its words are in that text.
    pub fn is_of(&self, id: &TestId, failure: &Failure) -> Option<bool> {
        let now = Signature::of(id, failure);
        if !self.is_outdated || now == self.signature || now.kind != self.signature.kind {
            return Some(now == self.signature);
        }
        let words = steady_words(&self.signature.text);
        let is_there =
            |word: &&&str| failure.message.contains(**word) || failure.text.contains(**word);
        match words.iter().filter(is_there).count() {
            found if found * 2 < words.len() => Some(false),
            found => (found > 0 && found == words.len()).then_some(true),
        }
    }
}

/// Without placeholders, and without numbers, which an earlier harness did not always mask.
fn steady_words(text: &str) -> Vec<&str> {
    let all = PLACEHOLDER.split(text).flat_map(words);
    all.filter(|word| word.chars().all(char::is_alphabetic)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_stored_cause_reads_back_and_is_not_outdated(texts in prop::collection::vec("[a :;\n]{0,6}", 1..4)) {
            let mut signatures = texts.iter().map(|text| Signature { kind: Kind::Error, text: text.clone() });
            let cause = Cause { signature: signatures.next().unwrap(), further: signatures.collect(), is_outdated: false };
            prop_assert!(Cause::from_stored("error", &cause.to_stored()) == Some(cause));
            prop_assert!(Cause::from_stored("error", &texts[0]).unwrap().is_outdated);
        }
    }
}
