//! Parses a list's JSON, and reports diagnostics at the line and column of a JSON pointer.

use foldhash::{HashMap, HashMapExt};
use jsonc_parser::ast::Value as Node;
use jsonc_parser::common::Ranged;
use serde_json::Value;

use super::lint::{Diagnostic, Severity};
use crate::error::Result;
use crate::text::Positions;

pub struct Source<'a> {
    positions: Positions<'a>,
    /// By JSON pointer, the offsets of a member's name and of its value.
    offsets: HashMap<String, (usize, usize)>,
    pub diagnostics: Vec<Diagnostic>,
}

pub fn pointer(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}

pub fn syntax_tree(text: &str) -> Option<Node<'_>> {
    jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default()).ok()?.value
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str) -> (Self, Option<Value>) {
        let mut source = Self {
            positions: Positions::new(text),
            offsets: HashMap::new(),
            diagnostics: Vec::new(),
        };
        // serde_json checks the syntax strictly, and limits the nesting. jsonc-parser has offsets.
        let value =
            serde_json::from_str(text).inspect_err(|error| source.report_syntax(text, error)).ok();
        if let Some(root) = value.as_ref().and_then(|_| syntax_tree(text)) {
            source.walk(String::new(), root.start(), &root);
        }
        (source, value)
    }

    fn report_syntax(&mut self, text: &str, error: &serde_json::Error) {
        let lines_before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
        let line_start: usize = lines_before.map(str::len).sum();
        let offset = (line_start + error.column().saturating_sub(1)).min(text.len());
        let offset = (0..=offset).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0);
        let (before, after) = (text[..offset].trim_end(), &text[offset..]);
        let is_marker = |marker| text[line_start..].starts_with(marker);
        let closes_without_comma = || {
            let parse = |start| serde_json::from_str::<Value>(&[start, &after[..1]].concat());
            let parsed = before.strip_suffix(',').map(parse);
            parsed.is_some_and(|parsed| parsed.err().is_none_or(|error| error.is_eof()))
        };
        let description = error.to_string();
        let (offset, problem, fix) = if ["<<<<<<<", "=======", ">>>>>>>"].into_iter().any(is_marker)
        {
            (offset, "a merge conflict marker", "resolve the conflict")
        } else if after.starts_with(['/', '#']) {
            (offset, "JSON has no comments", "move the text to \"_comment\" or to a category")
        } else if error.is_syntax() && after.starts_with([']', '}']) && closes_without_comma() {
            (before.len() - 1, "trailing comma", "remove it")
        } else if text.trim().is_empty() {
            (offset, "the file is empty", "start with {\"tests\": {}, \"categories\": {}}")
        } else {
            let problem = description.split(" at line ").next().unwrap_or_default();
            (offset, problem, "correct the JSON here, or just before")
        };
        self.report(Severity::Broken, offset, problem, fix);
    }

    fn walk(&mut self, path: String, name_offset: usize, node: &Node) {
        match node {
            Node::Object(object) => {
                let mut seen = HashMap::new();
                for member in &object.properties {
                    let (name, offset) = (member.name.as_str(), member.start());
                    if let Some(earlier) = seen.insert(name, offset) {
                        let problem =
                            format!("{name:?} is already on line {}", self.positions.of(earlier).0);
                        let fix = match path.as_str() {
                            "/tests" => "remove one, or put both entries in one array",
                            _ => "remove one",
                        };
                        self.report(Severity::Broken, offset, &problem, fix);
                    }
                    self.walk(pointer(&path, name), offset, &member.value);
                }
            }
            Node::Array(array) => {
                for (index, element) in array.elements.iter().enumerate() {
                    self.walk(format!("{path}/{index}"), element.start(), element);
                }
            }
            _ => {}
        }
        self.offsets.insert(path, (name_offset, node.start()));
    }

    pub fn is_usable(&self) -> bool {
        self.diagnostics.iter().all(|diagnostic| diagnostic.severity != Severity::Broken)
    }

    pub fn name_offset(&self, path: &str) -> usize {
        self.offsets.get(path).map_or(0, |offsets| offsets.0)
    }

    pub fn value_offset(&self, path: &str) -> usize {
        self.offsets.get(path).map_or(0, |offsets| offsets.1)
    }

    pub fn report(&mut self, severity: Severity, offset: usize, problem: &str, fix: &str) {
        let (line, column) = self.positions.of(offset);
        let (problem, fix) = (problem.to_owned(), fix.to_owned());
        self.diagnostics.push(Diagnostic { line, column, severity, problem, fix });
    }

    /// Reports that the value at `path` makes the list unusable.
    pub fn reject(&mut self, path: &str, problem: &str, fix: &str) {
        self.report(Severity::Broken, self.value_offset(path), problem, fix);
    }

    /// Rejects the value at `path` if it could not be parsed.
    pub fn check<T>(&mut self, parsed: Result<T>, path: &str, fix: &str) -> Option<T> {
        parsed.inspect_err(|error| self.reject(path, &error.to_string(), fix)).ok()
    }
}
