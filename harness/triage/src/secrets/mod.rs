//! Masks credentials where output is first recorded, so that no later reader can leak one.
//!
//! `values` finds the secrets that this process has seen, also in pieces. `patterns` finds text
//! that looks like a secret, since a replay does not have the run's environment.

mod heuristics;
mod json;
mod patterns;
mod sources;
mod values;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock, RwLock, RwLockReadGuard};

pub use json::mask_in_json;
pub use sources::{learn, learn_config};

use crate::text;
use values::Values;

pub const HIDDEN: &str = "***";
/// The longest secret in bytes, and so the context that a cut needs. Only a private key is as long.
pub const LONGEST: usize = 8 << 10;
/// Appears in the first and last lines of a private key.
pub const KEY_MARK: &str = "PRIVATE KEY";

static KNOWN: LazyLock<RwLock<Values>> = LazyLock::new(RwLock::default);

/// Tells a path from a secret that has a slash. Until the program sets it, more is masked.
pub static PATH_EXISTS: OnceLock<fn(&str) -> bool> = OnceLock::new();

type Spans = Vec<Range<usize>>;

/// A test's name must stay the same throughout a run, and suites are full of made-up passwords. So
/// less is masked in a name.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Text,
    Name,
}

fn known() -> RwLockReadGuard<'static, Values> {
    KNOWN.read().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// The spans of the secrets in `text`, sorted and disjoint.
fn find(text: &[u8], scope: Scope, known: &Values) -> Spans {
    let mut spans = Spans::new();
    known.find(text, scope, &mut spans);
    patterns::find(text, scope, &mut spans);
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|later, first| {
        let touches = later.start <= first.end;
        if touches {
            first.end = first.end.max(later.end);
        }
        touches
    });
    spans
}

fn replace(text: &[u8], part: Range<usize>, spans: Spans, scope: Scope) -> Vec<u8> {
    let (mut masked, mut done) = (Vec::with_capacity(part.len()), part.start);
    for span in spans.into_iter().filter(|span| span.end > part.start && span.start < part.end) {
        masked.extend(&text[done..span.start.max(done)]);
        masked.extend(HIDDEN.as_bytes());
        if scope == Scope::Name {
            masked.extend(format!("-{:.8}", text::digest([&text[span.clone()]])).bytes());
        }
        done = span.end.min(part.end);
    }
    masked.extend(&text[done..part.end]);
    masked
}

fn mask_as<'a>(text: &'a str, scope: Scope, known: &Values) -> Cow<'a, str> {
    match find(text.as_bytes(), scope, known) {
        spans if spans.is_empty() => text.into(),
        spans => {
            let masked = replace(text.as_bytes(), 0..text.len(), spans, scope);
            String::from_utf8_lossy(&masked).into_owned().into()
        }
    }
}

/// Replaces each secret with `***`.
pub fn mask(text: &str) -> String {
    mask_as(text, Scope::Text, &known()).into_owned()
}

/// Like [`mask`] for a part of `output`. The rest is context, to find secrets that the part cuts.
pub fn mask_part(output: &[u8], part: Range<usize>) -> Vec<u8> {
    replace(output, part, find(output, Scope::Text, &known()), Scope::Text)
}

/// Like [`mask`] for the value of a fact or a property, whose name may say that it is a secret.
pub fn mask_value(name: &str, value: &str) -> String {
    if heuristics::is_assigned_secret(name, value) { HIDDEN.into() } else { mask(value) }
}

/// Replaces each secret with `***` and a short hash, so that names stay distinct.
pub fn mask_name(name: &str) -> Cow<'_, str> {
    mask_as(name, Scope::Name, &known())
}

/// Like [`mask_name`] for many names, under one lock.
pub fn mask_each_name<'a>(names: impl Iterator<Item = &'a mut Box<str>>) {
    let known = known();
    for name in names {
        if let Cow::Owned(masked) = mask_as(name, Scope::Name, &known) {
            *name = masked.into();
        }
    }
}

#[cfg(test)]
mod tests;
