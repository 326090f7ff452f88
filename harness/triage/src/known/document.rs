//! A list's text as a tree that can be edited, and that gives back every untouched byte.

use indexmap::IndexMap;
use jsonc_parser::ast::Value as Parsed;
use jsonc_parser::common::Ranged;
use serde_json::{Value, json};

pub struct Document {
    before: String,
    root: Node,
    after: String,
    style: Style,
}

/// How the file is laid out, for what is added to it.
struct Style {
    /// Empty in a file of one line.
    line_break: &'static str,
    indent: String,
    entries_on_one_line: bool,
}

static ONE_LINE: Style = Style { line_break: "", indent: String::new(), entries_on_one_line: true };

#[derive(Clone)]
enum Node {
    Plain(String),
    Nested(Nested),
}

#[derive(Clone)]
struct Nested {
    is_array: bool,
    /// By name, or by place in an array.
    members: IndexMap<String, Member>,
    /// The space before the closing bracket.
    tail: String,
}

#[derive(Clone)]
struct Member {
    /// Everything since the member before: the comma and the space.
    lead: String,
    /// The name as it is written, and everything from there to the value.
    name: String,
    colon: String,
    value: Node,
    is_removed: bool,
}

impl Document {
    /// `text` must be a usable list.
    pub fn parse(text: &str) -> Self {
        let parsed = jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default());
        let parsed = parsed.ok().and_then(|parsed| parsed.value).expect("linted");
        let mut root = Node::parse(text, &parsed);
        let first_lead = root.nested().members[0].lead.clone();
        let mut entries =
            root.member("tests").nested().members.values().map(|entry| entry.value.to_text());
        let style = Style {
            line_break: ["\r\n", "\n"]
                .into_iter()
                .find(|end| text.trim().contains(end))
                .unwrap_or(""),
            indent: first_lead.rsplit_once('\n').map_or("  ", |(_, indent)| indent).to_owned(),
            entries_on_one_line: entries
                .find(|entry| entry.starts_with('{'))
                .is_some_and(|entry| !entry.contains('\n')),
        };
        Self {
            before: text[..parsed.start()].into(),
            root,
            after: text[parsed.end()..].into(),
            style,
        }
    }

    pub fn to_text(&self) -> String {
        [&*self.before, &self.root.to_text(), &self.after].concat()
    }

    fn key(&mut self, key: &str) -> &mut Member {
        &mut self.root.member("tests").nested().members[key]
    }

    pub fn rename_key(&mut self, key: &str, to: &str) {
        self.key(key).name = json!(to).to_string();
        let tests = &mut self.root.member("tests").nested().members;
        let place = tests.get_index_of(key).expect("listed");
        tests.replace_index(place, to.to_owned()).expect("a rename is to a new key");
    }

    pub fn remove_key(&mut self, key: &str) {
        self.key(key).is_removed = true;
    }

    /// The key goes with its last entry.
    pub fn remove_entry(&mut self, key: &str, position: usize) {
        let key = self.key(key);
        key.is_removed = match &mut key.value {
            Node::Nested(entries) if entries.is_array => {
                entries.members[position].is_removed = true;
                entries.members.values().all(|entry| entry.is_removed)
            }
            _ => true,
        };
    }

    pub fn add_entry(&mut self, key: &str, entry: &Value) {
        let (tests, style) = (self.root.member("tests").nested(), &self.style);
        let Some(listed) = tests.members.get_mut(key) else {
            return tests.add(key, entry, 1, style, true);
        };
        if std::mem::take(&mut listed.is_removed) {
            listed.value = Node::build(entry, 2, style);
            return;
        }
        if !matches!(&listed.value, Node::Nested(entries) if entries.is_array) {
            listed.value.spell_out();
            let first = Member::new(String::new(), "", listed.value.clone());
            listed.value = Node::Nested(Nested {
                is_array: true,
                members: [("0".into(), first)].into(),
                tail: String::new(),
            });
        }
        let entries = listed.value.nested();
        // In `[{` the entries are as far in as their key.
        let depth = 1 + usize::from(entries.members[0].lead.contains('\n'));
        entries.add(&entries.members.len().to_string(), entry, depth, style, false);
    }

    pub fn add_condition(&mut self, key: &str, position: usize, fact: &str, wanted: &str) {
        let mut entry = self.root.member("tests").member(key);
        if matches!(entry, Node::Nested(entries) if entries.is_array) {
            entry = entry.member(&position.to_string());
        }
        entry.spell_out();
        let entry = entry.nested();
        match entry.members.get_mut("when") {
            Some(when) => when.value.nested().add(fact, &json!(wanted), 0, &ONE_LINE, false),
            None => entry.add("when", &json!({fact: wanted}), 0, &ONE_LINE, false),
        }
    }

    pub fn remove_category(&mut self, name: &str) {
        self.root.member("categories").nested().members[name].is_removed = true;
    }

    pub fn add_category(&mut self, name: &str, description: &str) {
        self.root.member("categories").nested().add(
            name,
            &json!(description),
            1,
            &self.style,
            true,
        );
    }
}

impl Style {
    fn new_line(&self, depth: usize) -> String {
        if self.line_break.is_empty() {
            String::new()
        } else {
            self.line_break.to_owned() + &self.indent.repeat(depth)
        }
    }
}

impl Member {
    fn new(lead: String, name: &str, value: Node) -> Self {
        let (name, colon) =
            if name.is_empty() { (String::new(), "") } else { (json!(name).to_string(), ": ") };
        Self { lead, name, colon: colon.into(), value, is_removed: false }
    }
}

impl Nested {
    /// `depth` is this container's. With `may_break`, an empty one opens into lines.
    fn add(&mut self, name: &str, value: &Value, depth: usize, style: &Style, may_break: bool) {
        let lead = match self.members.last().map(|(_, last)| &last.lead) {
            None if may_break => {
                self.tail = style.new_line(depth);
                style.new_line(depth + 1)
            }
            None => String::new(),
            Some(lead) => match lead.rsplit_once('\n') {
                Some((_, indent)) if indent.contains(',') => lead.clone(),
                Some((end, indent)) => {
                    format!(",{}\n{indent}", if end.ends_with('\r') { "\r" } else { "" })
                }
                None => ", ".into(),
            },
        };
        let value = Node::build(value, depth + 1, style);
        let member = Member::new(lead, if self.is_array { "" } else { name }, value);
        self.members.insert(name.to_owned(), member);
    }
}

impl Node {
    fn parse(text: &str, parsed: &Parsed) -> Self {
        // Each member's name, the range of that as it is written, and its value.
        let (is_array, parts): (_, Vec<_>) = match parsed {
            Parsed::Object(object) => {
                let parts = object.properties.iter();
                (
                    false,
                    parts
                        .map(|part| {
                            (
                                part.name.as_str().to_owned(),
                                part.start()..part.name.end(),
                                &part.value,
                            )
                        })
                        .collect(),
                )
            }
            Parsed::Array(array) => {
                let parts = array.elements.iter().enumerate();
                (
                    true,
                    parts
                        .map(|(place, part)| (place.to_string(), part.start()..part.start(), part))
                        .collect(),
                )
            }
            _ => return Self::Plain(parsed.text(text).to_owned()),
        };
        let (mut members, mut done) = (IndexMap::new(), parsed.start() + 1);
        for (name, written, value) in parts {
            let member = Member {
                lead: text[done..written.start].into(),
                colon: text[written.end..value.start()].into(),
                name: text[written].into(),
                value: Self::parse(text, value),
                is_removed: false,
            };
            members.insert(name, member);
            done = value.end();
        }
        Self::Nested(Nested { is_array, members, tail: text[done..parsed.end() - 1].into() })
    }

    fn build(value: &Value, depth: usize, style: &Style) -> Self {
        let Value::Object(fields) = value else { return Self::Plain(value.to_string()) };
        let mut object = Nested { is_array: false, members: IndexMap::new(), tail: String::new() };
        for (name, field) in fields {
            object.add(name, field, depth, style, !style.entries_on_one_line);
        }
        Self::Nested(object)
    }

    /// Turns a category's name into a whole entry.
    fn spell_out(&mut self) {
        if let Self::Plain(written) = self {
            let category: Value = serde_json::from_str(written).expect("linted");
            *self = Self::build(&json!({"category": category}), 0, &ONE_LINE);
        }
    }

    fn nested(&mut self) -> &mut Nested {
        match self {
            Self::Nested(nested) => nested,
            Self::Plain(_) => unreachable!("the list fits its schema"),
        }
    }

    fn member(&mut self, name: &str) -> &mut Self {
        &mut self.nested().members[name].value
    }

    fn to_text(&self) -> String {
        let Nested { is_array, members, tail } = match self {
            Self::Plain(text) => return text.clone(),
            Self::Nested(nested) => nested,
        };
        let lines = |lead: &&str| lead.matches('\n').count();
        let (mut inside, mut lead) = (String::new(), None);
        for member in members.values() {
            // A blank line between groups outlives the member that followed it.
            let own = member.lead.as_str();
            lead = Some(match lead {
                Some(first) if inside.is_empty() => first,
                Some(earlier) => std::cmp::max_by_key(earlier, own, lines),
                None => own,
            });
            if !member.is_removed {
                inside.extend([
                    lead.take().unwrap_or(own),
                    &member.name,
                    &member.colon,
                    &member.value.to_text(),
                ]);
            }
        }
        let tail = if inside.is_empty() && !members.is_empty() { "" } else { tail };
        if *is_array { format!("[{inside}{tail}]") } else { format!("{{{inside}{tail}}}") }
    }
}
