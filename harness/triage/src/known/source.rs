//! A list's text as JSON, with the place of everything in it.

use foldhash::{HashMap, HashMapExt};
use jsonc_parser::ast::Value as Node;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions};
use serde_json::Value;

use super::lint::{Diagnostic, Severity};
use crate::text::Positions;

pub struct Source<'a> {
    positions: Positions<'a>,
    /// By JSON pointer, the offsets of a member's name and of its value.
    offsets: HashMap<String, (usize, usize)>,
    pub findings: Vec<Diagnostic>,
}

pub fn pointer(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str) -> (Self, Option<Value>) {
        let mut source =
            Self { positions: Positions::new(text), offsets: HashMap::new(), findings: Vec::new() };
        // serde_json judges the syntax, and limits the nesting. The second parser keeps places.
        let value =
            serde_json::from_str(text).inspect_err(|error| source.report_syntax(text, error)).ok();
        if value.is_some()
            && let Ok(parsed) = jsonc_parser::parse_to_ast(
                text,
                &CollectOptions::default(),
                &ParseOptions::default(),
            )
            && let Some(root) = parsed.value
        {
            source.walk(String::new(), root.start(), &root);
        }
        (source, value)
    }

    fn report_syntax(&mut self, text: &str, error: &serde_json::Error) {
        let lines_before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
        let line_start: usize = lines_before.map(str::len).sum();
        let mut offset = (line_start + error.column().saturating_sub(1)).min(text.len());
        while !text.is_char_boundary(offset) {
            offset -= 1;
        }
        let description = error.to_string();
        let mut problem = description.split(" at line ").next().unwrap_or_default();
        let is_marker = ["<<<<<<<", "=======", ">>>>>>>"]
            .iter()
            .any(|marker| text[line_start..].starts_with(marker));
        let fix = if is_marker {
            problem = "a merge conflict marker";
            "resolve the conflict"
        } else if text[offset..].starts_with(['/', '#']) {
            problem = "JSON has no comments";
            "move the text to \"_comment\" or to a category"
        } else if problem == "trailing comma" {
            offset = text[..offset].rfind(',').unwrap_or(offset);
            "remove it"
        } else if text.trim().is_empty() {
            problem = "the file is empty";
            "start with {\"tests\": {}, \"categories\": {}}"
        } else {
            "correct the JSON here, or just before"
        };
        self.report(Severity::Broken, offset, problem.to_owned(), fix.to_owned());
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
                        self.report(Severity::Broken, offset, problem, fix.to_owned());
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

    fn report(&mut self, severity: Severity, offset: usize, problem: String, fix: String) {
        let (line, column) = self.positions.of(offset);
        self.findings.push(Diagnostic { line, column, severity, problem, fix });
    }

    pub fn report_name(
        &mut self,
        severity: Severity,
        path: &str,
        problem: impl ToString,
        fix: impl Into<String>,
    ) {
        self.report(
            severity,
            self.offsets.get(path).map_or(0, |offsets| offsets.0),
            problem.to_string(),
            fix.into(),
        );
    }

    pub fn report_value(
        &mut self,
        severity: Severity,
        path: &str,
        problem: impl ToString,
        fix: impl Into<String>,
    ) {
        self.report(
            severity,
            self.offsets.get(path).map_or(0, |offsets| offsets.1),
            problem.to_string(),
            fix.into(),
        );
    }
}
