//! How a key spells a test: its name, alone or joined to a trailing part of its classname.

use crate::model::{TestId, mask_id};
use crate::text;

pub const JOINERS: [&str; 2] = [".", "::"];

/// Each way to read `text` as a class and a name. Names contain joiners too.
pub fn splits(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let at = move |(start, _): (usize, &str)| {
        let joiner = JOINERS.into_iter().find(|joiner| text[start..].starts_with(joiner));
        Some((&text[..start], &text[start + joiner?.len()..]))
    };
    text.match_indices(['.', ':']).filter_map(at)
}

/// The classname, and each suffix of it that follows a joiner, the longest first.
pub fn trailing_parts(classname: &str) -> impl Iterator<Item = &str> {
    std::iter::once(classname)
        .chain(splits(classname).map(|(_, rest)| rest))
        .filter(|part| !part.is_empty())
}

/// pytest's `tests/test_a.py::Class::test[a::b]` as the key `tests.test_a.Class.test[a::b]`.
pub fn from_node_id(text: &str) -> Option<String> {
    let (address, parameters) = text.split_at(text.find('[').unwrap_or(text.len()));
    let (file, rest) = address.split_once(".py::")?;
    let module = file.trim_start_matches("./").replace('/', ".");
    Some(format!("{module}.{}{parameters}", rest.replace("::", ".")))
}

/// The file `tests/test_a.py` as `tests.test_a`, the name of its import error.
pub fn from_file(text: &str) -> Option<String> {
    Some(text.strip_suffix(".py")?.trim_start_matches("./").replace('/', "."))
}

/// Whether the literal `key` matches `id`.
pub fn matches_name(key: &str, id: &TestId) -> bool {
    key.ends_with(&*id.name)
        && (is_spelling(key, id) || from_node_id(key).is_some_and(|key| is_spelling(&key, id)))
        || id.classname.is_empty() && from_file(key).is_some_and(|module| *module == *id.name)
}

/// The name without pytest's `[parameters]` or GoogleTest's `/index`.
pub fn bare_name(name: &str) -> &str {
    name.split(['[', '/']).next().unwrap_or(name)
}

/// Whether a name that a user typed means `id`. Unlike a key, it may leave out the parameters.
pub fn selects(typed: &str, id: &TestId) -> bool {
    let bare = bare_name(&id.name);
    let bare_id = || TestId { classname: id.classname.clone(), name: bare.into() };
    matches_name(typed, id)
        || !bare.is_empty() && typed.ends_with(bare) && matches_name(typed, &bare_id())
}

/// The test that `typed` is most likely a typo of, as a whole or in part.
fn nearest<'a>(typed: &str, tests: impl Iterator<Item = &'a TestId>) -> Option<&'a TestId> {
    let typed = from_node_id(typed).unwrap_or_else(|| typed.replace("::", "."));
    let typed = typed.trim_matches('*').to_lowercase();
    let word_count = typed.split('_').count();
    let likeness = |id: &TestId| {
        let like = |form: &str| text::likeness(&typed, &form.to_lowercase());
        let (bare, parameters) = id.name.split_at(bare_name(&id.name).len());
        let ignored = if typed.contains(['[', '/']) { 0 } else { parameters.len() };
        let whole = each_spelling(id, ".").map(|form| like(&form[..form.len() - ignored]));
        let words: Vec<_> = bare.split('_').collect();
        // A whole name wins over an equally near part of a longer one.
        let parts = words.windows(word_count).map(|part| like(&part.join("_")) * 0.99);
        whole.chain(parts).fold(0.0, f64::max)
    };
    let near = tests.map(|id| (likeness(id), id)).filter(|(score, _)| *score >= text::NEAR);
    near.min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, id)| id)
}

/// A "did you mean" suffix for a message, or nothing if no test is near.
pub fn hint<'a>(typed: &str, tests: impl Iterator<Item = &'a TestId>) -> String {
    let suggest = |id| format!("; did you mean {:?}?", mask_id(id).to_string());
    nearest(typed, tests).map(suggest).unwrap_or_default()
}

fn is_spelling(key: &str, id: &TestId) -> bool {
    key.strip_suffix(&*id.name).is_some_and(|rest| {
        let mut classes = JOINERS.iter().filter_map(|joiner| rest.strip_suffix(joiner));
        rest.is_empty()
            || classes.any(|class| trailing_parts(&id.classname).any(|part| part == class))
    })
}

/// The keys of `id` with this joiner, the shortest first.
pub fn spellings(id: &TestId, joiner: &str) -> Vec<String> {
    each_spelling(id, joiner).collect()
}

pub fn each_spelling(id: &TestId, joiner: &str) -> impl Iterator<Item = String> {
    let classes = || Vec::from_iter(trailing_parts(&id.classname)).into_iter().rev();
    let qualified = std::iter::once_with(classes).flatten();
    std::iter::once(id.name.to_string())
        .chain(qualified.map(move |class| [class, joiner, &id.name].concat()))
}
