//! Masks a line of a record. It goes through every string, so that no new field can be forgotten.

use std::borrow::Cow;

use serde_json::Value;

use super::{Scope, Spans, known, mask, mask_name, mask_value, patterns, sources};

/// Fields that name a test or a suite.
const NAME_FIELDS: [&str; 6] = ["name", "classname", "suite", "variant", "tests", "log"];
/// Fields that hold only the harness's own words and hashes.
const OWN_FIELDS: [&str; 7] =
    ["event", "kind", "time", "commit", "content", "digest", "fingerprint"];

/// Invalid JSON is returned unchanged, for its reader to reject.
pub fn mask_in_json(line: &[u8]) -> Cow<'_, [u8]> {
    let mut spans = Spans::new();
    known().find(line, Scope::Text, &mut spans);
    if (!spans.is_empty() || patterns::triggered(line) != 0)
        && let Ok(mut value) = serde_json::from_slice(line)
        && visit("", &mut value)
    {
        return value.to_string().into_bytes().into();
    }
    line.into()
}

/// Masks every string in `value`. Returns whether anything changed.
fn visit(key: &str, value: &mut Value) -> bool {
    let put = |text: &mut String, masked: String| std::mem::replace(text, masked) != *text;
    match value {
        Value::String(_) if OWN_FIELDS.contains(&key) => false,
        Value::String(text) if NAME_FIELDS.contains(&key) => {
            put(text, mask_name(text).into_owned())
        }
        Value::String(text) => put(text, mask(text)),
        Value::Array(items) => match &mut items[..] {
            [Value::String(name), Value::String(text)] if key == "properties" => {
                put(text, mask_value(name, text)) | put(name, mask(name))
            }
            items => items.iter_mut().fold(false, |any, item| visit(key, item) | any),
        },
        Value::Object(fields) => fields.iter_mut().fold(false, |any, (name, field)| {
            if let ("facts", Value::String(text)) = (key, &field) {
                sources::learn_fact(name, text);
            }
            visit(name, field) | any
        }),
        _ => false,
    }
}
