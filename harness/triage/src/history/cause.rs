//! What the history keeps of a failure, and how outdated signatures compare with current ones.

use indexmap::IndexSet;

use crate::model::{Failure, Kind, TestId};
use crate::signature::{Errors, Signature};
use crate::text::words;

/// Terminates each stored signature. Outdated signatures lack it, and no failure contains it.
const END: char = '\u{1e}';
/// The most further failures, such as of subtests, that are stored for one test.
const MAX_FURTHER: usize = 50;
/// Separates the errors of one signature.
const SEPARATOR: &str = " | ";
/// The start of the signature of a test that printed no error, under CTest and under cargo.
const EXIT_CODES: [&str; 2] = ["Failed with exit code ", "the process exited with code "];

regexes! {
    PLACEHOLDER = "<[a-z]+>";
    EXCEPTION = r"^[\w.]+(?:Error|Exception)\b";
    /// An exception that any check raises, or that only passes on another process's failure.
    GENERIC = "(?i-u)are not|exit|terminated|process|child|peer|connection|abort|pipe|remote\
        |watchdog|time[d ]*out|signal|recv|barrier";
}

#[derive(PartialEq, Eq, Hash)]
pub struct Cause {
    pub signature: Signature,
    /// The signatures of the test's further failures, such as in teardown.
    pub further: Vec<Signature>,
    /// Stored by an older release, which may have taken a banner or launcher output for the error.
    pub is_outdated: bool,
}

impl Cause {
    pub fn of(id: &TestId, failure: &Failure) -> Self {
        let further = failure.further.iter().take(MAX_FURTHER).map(|part| Signature::of(id, part));
        Self {
            signature: Signature::of(id, failure),
            further: further.collect::<IndexSet<_>>().into_iter().collect(),
            is_outdated: false,
        }
    }

    /// The value of the history's `text` column.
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
        let masked = (!stored.ends_with(END)).then(|| crate::secrets::mask(stored));
        let mut texts = masked.as_deref().unwrap_or(stored).split_terminator(END);
        Some(Self {
            signature: signature((kind, texts.next().unwrap_or_default()))?,
            further: texts.map(|text| signature(text.split_once(' ')?)).collect::<Option<_>>()?,
            is_outdated: !stored.ends_with(END),
        })
    }

    /// The kind and the cause of each error, in all the test's failures.
    pub fn errors(&self) -> impl Iterator<Item = (Kind, &str)> {
        self.signatures().flat_map(|own| own.text.split(SEPARATOR).map(|cause| (own.kind, cause)))
    }

    /// Whether both are the same failure. `None` if an outdated signature leaves that undecided.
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
        let (old_words, new_words) = (stable_words(&was[class.len()..]), stable_words(is));
        let kept = old_words.iter().filter(|word| new_words.contains(word)).count();
        let is_shortened = || new_words.iter().all(|word| was.contains(word));
        let is_other_error = !class.is_empty()
            && !GENERIC.is_match(was)
            && new.errors().any(|(_, cause)| EXCEPTION.is_match(cause))
            && (!is.contains(class) || kept * 2 < old_words.len() && !is_shortened());
        match is_other_error {
            true => Some(false),
            false => (kept > 0 && kept == old_words.len()).then_some(true),
        }
    }

    /// Like [`is_same_as`](Self::is_same_as), for a failure whose text is available. If it is the
    /// same failure, that text contains the words of the outdated signature.
    pub fn is_of(&self, id: &TestId, failure: &Failure) -> Option<bool> {
        let now = Signature::of(id, failure);
        let is_alike = are_alike(&now, &self.signature);
        if !self.is_outdated || is_alike || now.kind != self.signature.kind {
            return Some(is_alike);
        }
        let words = stable_words(&self.signature.text);
        let is_there =
            |word: &&&str| failure.message.contains(**word) || failure.text.contains(**word);
        match words.iter().filter(is_there).count() {
            found if found * 2 < words.len() => Some(false),
            found => (found > 0 && found == words.len()).then_some(true),
        }
    }

    /// Whether this has every error of `failure`, so that no new error hides beside an old one.
    /// `None` if an outdated signature leaves that undecided.
    pub fn covers(&self, id: &TestId, failure: &Failure) -> Option<bool> {
        let covers_part = |part: &Failure| {
            let (errors, known) = (Errors::of(part).all, Vec::from_iter(self.errors()));
            let is_known = |error| {
                let own = Signature::of_errors(id, part.kind, [error]);
                own.text.split(SEPARATOR).all(|cause| known.contains(&(part.kind, cause)))
            };
            let (whole, stored) = (Signature::of(id, part), self.signatures());
            let is_alike = || stored.clone().any(|own| are_alike(own, &whole));
            match errors.len() {
                // The signature is then of the whole failure, which may only add an exit code.
                0 | 1 if is_alike() => true,
                count => count > 0 && errors.iter().all(is_known),
            }
        };
        match failure.parts().all(covers_part) {
            false if self.is_outdated => self.is_of(id, failure).filter(|is_same| !is_same),
            covers => Some(covers),
        }
    }

    fn signatures(&self) -> impl Iterator<Item = &Signature> + Clone {
        std::iter::once(&self.signature).chain(&self.further)
    }
}

/// Whether two signatures are equal, or only one of them has the exit code.
pub fn are_alike(a: &Signature, b: &Signature) -> bool {
    a == b || adds_exit_code(a, b) || adds_exit_code(b, a)
}

/// Whether `with` equals `without` plus an exit code. CTest's XML and the run directories of older
/// releases have no exit codes.
pub fn adds_exit_code(with: &Signature, without: &Signature) -> bool {
    let mut rests = EXIT_CODES.iter().filter_map(|words| with.text.strip_prefix(words));
    let Some(rest) = rests.next() else { return false };
    // Without an exit code, a log of only generic lines has its first line as its signature.
    let says_nothing = || {
        let failure = Failure::new(without.kind, "Failed", &without.text);
        Errors::of(&failure).all.iter().all(|error| error.is_generic)
    };
    with.kind == without.kind
        && match rest.split_once("; ") {
            Some((_, log_tail)) => log_tail == without.text,
            None => says_nothing(),
        }
}

/// The words of `text` without placeholders or numbers. Older releases masked fewer numbers.
fn stable_words(text: &str) -> Vec<&str> {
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
