//! How a key spells a test: its name, alone or joined to a trailing part of its classname.

use crate::model::TestId;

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

/// Whether the literal `key` matches `id`.
pub fn matches_name(key: &str, id: &TestId) -> bool {
    key.ends_with(&*id.name)
        && (is_spelling(key, id) || from_node_id(key).is_some_and(|key| is_spelling(&key, id)))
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
