//! Edits a list's text, and preserves every byte that an edit does not touch.
//!
//! jsonc-parser's `cst` does not fit: it reformats an object to which a property is added, and each
//! of its edits takes time in proportion to the whole list.

use std::ops::Range;

use indexmap::IndexMap;
use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use serde_json::{Value, json};

pub struct Document {
    root: Node,
    style: Style,
}

/// The file's layout, which additions follow.
struct Style {
    /// Like `indent`, it is empty in a file of one line.
    line_break: &'static str,
    indent: String,
    entries_on_one_line: bool,
}

static ONE_LINE: Style = Style { line_break: "", indent: String::new(), entries_on_one_line: true };

/// A JSON value as it is written.
#[derive(Default)]
struct Node {
    /// The opening bracket, or all of a scalar.
    open: String,
    /// By name, or by original index in an array.
    members: IndexMap<String, Member>,
    /// The closing bracket, with the white space before it.
    close: String,
}

#[derive(Default)]
struct Member {
    /// The comma and white space since the previous member.
    separator: String,
    name: String,
    colon: String,
    value: Node,
    /// A removed member is only marked, so that later edits can use the original indices.
    is_removed: bool,
}

impl Document {
    /// `text` must be a usable list.
    pub fn parse(text: &str) -> Self {
        let parsed = super::source::syntax_tree(text).expect("linted");
        let mut root = Node::parse(text, &parsed);
        root.open.insert_str(0, &text[..parsed.start()]);
        root.close.push_str(&text[parsed.end()..]);
        let line_break = ["\r\n", "\n"].into_iter().find(|end| text.trim().contains(end));
        let indent = root.members[0].separator.rsplit_once('\n').map_or("  ", |(_, rest)| rest);
        let mut entries = root.members["tests"].value.members.values().map(|key| &key.value);
        let entry = entries.find(|entry| entry.open == "{");
        let style = Style {
            line_break: line_break.unwrap_or(""),
            indent: line_break.map_or("", |_| indent).to_owned(),
            entries_on_one_line: entry.is_some_and(|entry| !entry.to_text().contains('\n')),
        };
        Self { root, style }
    }

    pub fn to_text(&self) -> String {
        self.root.to_text()
    }

    pub fn rename_key(&mut self, key: &str, to: &str) {
        let tests = &mut self.root.get("tests").members;
        let index = tests.get_index_of(key).expect("listed");
        tests[index].name = json!(to).to_string();
        tests.replace_index(index, to.to_owned()).expect("a rename is to a new key");
    }

    pub fn remove_key(&mut self, key: &str) {
        self.root.get("tests").members[key].is_removed = true;
    }

    /// Removes the key too, if this was its last entry.
    pub fn remove_entry(&mut self, key: &str, position: usize) {
        let entries = self.root.get("tests").get(key);
        if entries.is_array() {
            entries.members[position].is_removed = true;
        }
        if !entries.is_array() || entries.members.values().all(|entry| entry.is_removed) {
            self.remove_key(key);
        }
    }

    pub fn add_entry(&mut self, key: &str, entry: &Value) {
        let (tests, style) = (self.root.get("tests"), &self.style);
        let Some(Member { value: entries, is_removed, .. }) = tests.members.get_mut(key) else {
            return tests.add(key, entry, 1, style, true);
        };
        if std::mem::take(is_removed) {
            *entries = Node::build(entry, 2, style);
            return;
        }
        if !entries.is_array() {
            entries.expand_shorthand();
            let value = std::mem::replace(entries, Node::new("[", "]"));
            entries.members.insert("0".into(), Member { value, ..Member::default() });
        }
        // After `[{`, the entries have their key's indentation.
        let depth = 1 + usize::from(entries.members[0].separator.contains('\n'));
        entries.add(&entries.members.len().to_string(), entry, depth, style, false);
    }

    /// Gives the entry those of `fields` that it lacks.
    pub fn add_fields(&mut self, key: &str, position: usize, fields: &Value) {
        let entry = self.entry(key, position);
        for (name, value) in fields.as_object().into_iter().flatten() {
            match entry.members.get_mut(name) {
                Some(member) if member.value.open == "null" => {
                    member.value = Node::build(value, 0, &ONE_LINE)
                }
                Some(_) => {}
                None => entry.add(name, value, 0, &ONE_LINE, false),
            }
        }
    }

    /// Adds to the key a copy of an entry, with `fields` in place of its own.
    pub fn copy_entry(&mut self, key: &str, position: usize, fields: &Value) {
        let mut copy: Value =
            serde_json::from_str(&self.entry(key, position).to_text()).expect("linted");
        fields
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| copy[name] = value.clone());
        self.add_entry(key, &copy);
    }

    /// The entry, as an object.
    fn entry(&mut self, key: &str, position: usize) -> &mut Node {
        let mut entry = self.root.get("tests").get(key);
        if entry.is_array() {
            entry = &mut entry.members[position].value;
        }
        entry.expand_shorthand();
        entry
    }

    pub fn add_condition(&mut self, key: &str, position: usize, fact: &str, wanted: &str) {
        let entry = self.entry(key, position);
        match entry.members.get_mut("when") {
            Some(when) => when.value.add(fact, &json!(wanted), 0, &ONE_LINE, false),
            None => entry.add("when", &json!({fact: wanted}), 0, &ONE_LINE, false),
        }
    }

    pub fn remove_category(&mut self, name: &str) {
        self.root.get("categories").members[name].is_removed = true;
    }

    pub fn add_category(&mut self, name: &str, description: &str) {
        self.root.get("categories").add(name, &json!(description), 1, &self.style, true);
    }
}

impl Node {
    fn new(open: &str, close: &str) -> Self {
        Self { open: open.into(), members: IndexMap::new(), close: close.into() }
    }

    fn parse(text: &str, parsed: &ast::Value) -> Self {
        let (mut members, mut end) = (IndexMap::new(), parsed.start() + 1);
        let mut add = |key: String, name: Range<usize>, value: &ast::Value| {
            let separator = text[end..name.start].into();
            let (colon, name) = (text[name.end..value.start()].into(), text[name].into());
            end = value.end();
            let value = Self::parse(text, value);
            members.insert(key, Member { separator, name, colon, value, is_removed: false });
        };
        match parsed {
            ast::Value::Object(object) => object.properties.iter().for_each(|field| {
                add(field.name.as_str().into(), field.start()..field.name.end(), &field.value)
            }),
            ast::Value::Array(array) => array.elements.iter().enumerate().for_each(|(at, item)| {
                add(at.to_string(), item.start()..item.start(), item);
            }),
            _ => return Self::new(parsed.text(text), ""),
        }
        Self { members, ..Self::new(&parsed.text(text)[..1], &text[end..parsed.end()]) }
    }

    fn build(value: &Value, depth: usize, style: &Style) -> Self {
        let Value::Object(fields) = value else { return Self::new(&value.to_string(), "") };
        let mut object = Self::new("{", "}");
        for (name, field) in fields {
            object.add(name, field, depth, style, !style.entries_on_one_line);
        }
        object
    }

    fn is_array(&self) -> bool {
        self.open == "["
    }

    fn get(&mut self, name: &str) -> &mut Self {
        &mut self.members[name].value
    }

    /// `depth` is this node's. With `may_break`, an empty object is split over several lines.
    fn add(&mut self, name: &str, value: &Value, depth: usize, style: &Style, may_break: bool) {
        let new_line = |depth| style.line_break.to_owned() + &style.indent.repeat(depth);
        let separator = match self.members.last() {
            None if may_break => {
                self.close = new_line(depth) + "}";
                new_line(depth + 1)
            }
            None => String::new(),
            Some((_, last)) => match last.separator.rsplit_once('\n') {
                Some((_, indent)) if indent.contains(',') => last.separator.clone(),
                Some((end, indent)) if end.ends_with('\r') => format!(",\r\n{indent}"),
                Some((_, indent)) => format!(",\n{indent}"),
                None => ", ".into(),
            },
        };
        let value = Self::build(value, depth + 1, style);
        let mut member = Member { separator, value, ..Member::default() };
        if !self.is_array() {
            (member.name, member.colon) = (json!(name).to_string(), ": ".into());
        }
        self.members.insert(name.to_owned(), member);
    }

    /// Turns an entry that is only a category's name into an object.
    fn expand_shorthand(&mut self) {
        if let Ok(category) = serde_json::from_str::<String>(&self.open) {
            *self = Self::build(&json!({"category": category}), 0, &ONE_LINE);
        }
    }

    fn to_text(&self) -> String {
        let lines = |separator: &&str| separator.matches('\n').count();
        let (mut inside, mut pending) = (String::new(), None);
        for Member { separator, name, colon, value, is_removed } in self.members.values() {
            // A blank line between groups stays when the member after it is removed.
            let separator = match pending.take() {
                Some(first) if inside.is_empty() => first,
                Some(earlier) => std::cmp::max_by_key(earlier, separator.as_str(), lines),
                None => separator.as_str(),
            };
            match is_removed {
                true => pending = Some(separator),
                false => inside.extend([separator, name, colon, &value.to_text()]),
            }
        }
        let is_emptied = inside.is_empty() && !self.members.is_empty();
        let close = if is_emptied { self.close.trim_start() } else { &self.close };
        [&self.open, &inside, close].concat()
    }
}
