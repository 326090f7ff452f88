//! What the history keeps of a failure, and how outdated signatures compare with current ones.

use indexmap::IndexSet;

use crate::model::{Failure, Kind, TestId};
use crate::signature::{Errors, Signature};
use crate::text::words;

/// Ends each stored signature. The outdated ones lack it, and no failure's text can hold it.
const END: char = '\u{1e}';
/// Of one test, as in its subtests.
const MOST_FURTHER: usize = 50;
/// Between the errors of one signature.
const SEPARATOR: &str = " | ";
/// How the signature of a test starts that names no error, under CTest and under cargo.
const EXIT_CODES: [&str; 2] = ["Failed with exit code ", "the process exited with code "];

regexes! {
    PLACEHOLDER = "<[a-z]+>";
    EXCEPTION = r"^[\w.]+(?:Error|Exception)\b";
    /// An exception that any check raises, or that only passes on another process's failure.
    SAYS_LITTLE = "(?i-u)are not|exit|terminated|process|child|peer|connection|abort|pipe|remote\
        |watchdog|time[d ]*out|signal|recv|barrier";
}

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
        // An outdated signature may hold a secret.
        let masked = (!stored.ends_with(END)).then(|| crate::secrets::hide(stored));
        let mut texts = masked.as_deref().unwrap_or(stored).split_terminator(END);
        Some(Self {
            signature: signature((kind, texts.next().unwrap_or_default()))?,
            further: texts.map(|text| signature(text.split_once(' ')?)).collect::<Option<_>>()?,
            is_outdated: !stored.ends_with(END),
        })
    }

    /// The kind and the cause of each error, in all the test's failures.
    pub fn errors(&self) -> impl Iterator<Item = (Kind, &str)> {
        let signatures = std::iter::once(&self.signature).chain(&self.further);
        signatures.flat_map(|own| own.text.split(SEPARATOR).map(|cause| (own.kind, cause)))
    }

    /// Whether the two are one failure. `None` if one is outdated, and that cannot be told.
    pub fn is_same_as(&self, other: &Self) -> Option<bool> {
        let (old, new) = match (self.is_outdated, other.is_outdated) {
            _ if are_alike(&self.signature, &other.signature) => return Some(true),
            (true, false) => (self, other),
            (false, true) => (other, self),
            _ => return Some(false),
        };
        if old.signature.kind != new.signature.kind {
            return Some(false);
        }
        // An outdated signature has one error, perhaps cut short, and other masks.
        let (was, is) = (&*old.signature.text, &*new.signature.text);
        let class = EXCEPTION.find(was).map_or("", |class| class.as_str());
        let (old_words, new_words) = (steady_words(&was[class.len()..]), steady_words(is));
        let kept = old_words.iter().filter(|word| new_words.contains(word)).count();
        let is_shortened = || new_words.iter().all(|word| was.contains(word));
        let is_other_error = !class.is_empty()
            && !SAYS_LITTLE.is_match(was)
            && new.errors().any(|(_, cause)| EXCEPTION.is_match(cause))
            && (!is.contains(class) || kept * 2 < old_words.len() && !is_shortened());
        match is_other_error {
            true => Some(false),
            false => (kept > 0 && kept == old_words.len()).then_some(true),
        }
    }

    /// Like [`is_same_as`](Self::is_same_as), for a failure whose text is at hand. Whatever an
    /// earlier harness took for the error, its words are in that text.
    pub fn is_of(&self, id: &TestId, failure: &Failure) -> Option<bool> {
        let now = Signature::of(id, failure);
        let is_alike = are_alike(&now, &self.signature);
        if !self.is_outdated || is_alike || now.kind != self.signature.kind {
            return Some(is_alike);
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

/// Whether two signatures are equal, or only one of them has the exit code.
pub fn are_alike(a: &Signature, b: &Signature) -> bool {
    a == b || adds_exit_code(a, b) || adds_exit_code(b, a)
}

/// Whether `with` is `without` and an exit code. CTest's XML and the run folders of an earlier
/// harness have none.
pub fn adds_exit_code(with: &Signature, without: &Signature) -> bool {
    let mut rests = EXIT_CODES.iter().filter_map(|words| with.text.strip_prefix(words));
    let Some(rest) = rests.next() else { return false };
    // With no exit code, a log of nothing but a framework's usual lines is signed with the first.
    let says_nothing = || {
        let failure = Failure::new(without.kind, "Failed", &without.text);
        Errors::of(&failure).all.iter().all(|error| error.is_generic)
    };
    with.kind == without.kind
        && match rest.split_once("; ") {
            Some((_, last_words)) => last_words == without.text,
            None => says_nothing(),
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
