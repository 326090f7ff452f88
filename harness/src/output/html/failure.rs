//! The texts that the page shows of one failure.

use std::borrow::Cow;

use harness_triage::evaluate::TriagedTest;
use harness_triage::model::Failure;
use harness_triage::signature::{self, Errors};

/// A message with more lines than this that its traceback lacks is no copy of the traceback.
const MAX_OWN_LINES: usize = 8;

/// The errors of one of the test's failures, as the test printed them. If entries excuse only
/// some of the errors, those are left out, as they are from the signature.
pub fn errors(test: &TriagedTest, failure: &Failure) -> String {
    let mut errors = Errors::of(failure).all;
    let is_decisive = test.failure.is_some_and(|decisive| std::ptr::eq(decisive, failure));
    let may_be_excused = is_decisive && errors.len() > 1 && !test.objections().is_empty();
    if let Some(open) = may_be_excused.then(|| test.signature()).flatten() {
        errors.retain(|error| open.includes(test.id, error));
    }
    signature::unmasked(&errors)
}

/// The failure's message, without the lines after the first that its traceback repeats.
pub fn message(Failure { message, text, .. }: &Failure) -> Cow<'_, str> {
    let (mut lines, mut rest) = (message.lines(), &**text);
    let mut own = Vec::from_iter(lines.next());
    for line in lines {
        // The traceback may put a prefix before each line, as pytest does.
        match rest.split_once(line.trim()) {
            Some((_, after)) => rest = after,
            None if own.len() > MAX_OWN_LINES => return Cow::Borrowed(message),
            None => own.push(line),
        }
    }
    own.join("\n").into()
}
