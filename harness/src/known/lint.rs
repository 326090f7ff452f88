//! Finds a list's faults, and compiles it if none makes it unusable.

use std::collections::HashSet;
use std::path::Path;

use chrono::NaiveDate;
use regex::Regex;

use super::condition::Condition;
use super::format::{Entries, Entry, ListFile, Matching};
use super::source::{Source, pointer};
use super::{List, Rule, validate};
use crate::text::{nearest, printable};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// No command can use the list.
    Broken,
    /// `lint` fails, and other commands warn.
    Untidy,
    Warning,
}

pub struct Finding {
    pub line: usize,
    pub column: usize,
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    pub fn show(&self, file: &Path) -> String {
        let Self { line, column, problem, fix, .. } = self;
        let level = if self.severity == Severity::Warning { "warning" } else { "error" };
        let place = printable(&file.display().to_string());
        format!(
            "{place}:{line}:{column}: {level}: {}\n  fix: {}",
            printable(problem),
            printable(fix)
        )
    }
}

/// With `today`, expired entries are pointed out too.
pub fn lint(text: &str, today: Option<NaiveDate>) -> (Option<List>, Vec<Finding>) {
    let (mut source, value) = Source::parse(text);
    let list = value.and_then(|value| {
        let before = source.findings.len();
        validate::against_schema(&value, &mut source);
        match serde_json::from_value(value) {
            Ok(file) => return Some(compile(file, today, &mut source)),
            Err(_) if source.findings.len() > before => {}
            Err(error) => source.report_value(
                Severity::Broken,
                "",
                error.to_string(),
                "write counts as whole numbers that fit in 32 bits",
            ),
        }
        None
    });
    let mut findings = source.findings;
    findings.sort_by_key(|finding| (finding.line, finding.column));
    let usable = findings.iter().all(|finding| finding.severity != Severity::Broken);
    (list.filter(|_| usable), findings)
}

fn compile(file: ListFile, today: Option<NaiveDate>, source: &mut Source) -> List {
    let mut rules = Vec::new();
    let mut used = HashSet::new();
    for (key, entries) in file.tests {
        let key_path = pointer("/tests", &key);
        let is_short = matches!(entries, Entries::Category(_));
        let placed = match entries {
            Entries::Category(category) => {
                vec![(key_path.clone(), Entry { category, ..Entry::default() })]
            }
            Entries::One(entry) => vec![(key_path.clone(), entry)],
            Entries::Several(all) => {
                (0..).map(|index| format!("{key_path}/{index}")).zip(all).collect()
            }
        };
        for (path, entry) in placed {
            let category = &entry.category;
            if !file.categories.contains_key(category) {
                let meant = nearest(category, file.categories.keys().map(String::as_str));
                let fix = meant.map_or("describe it under \"categories\"".into(), |name| {
                    format!("did you mean {name:?}?")
                });
                let place = if is_short { path.clone() } else { format!("{path}/category") };
                source.report_value(
                    Severity::Broken,
                    &place,
                    format!("the category {category:?} is not defined"),
                    fix,
                );
            }
            used.insert(category.clone());
            if let Some(day) = entry.expires.filter(|day| today.is_some_and(|today| today > *day)) {
                let problem = format!("the entry for {key:?} expired after {day}");
                let fix = format!(
                    "see whether {} still holds, then renew or remove it",
                    entry.issue.as_ref().unwrap_or(category)
                );
                source.report_value(Severity::Warning, &format!("{path}/expires"), problem, fix);
            }
            rules.push(compile_rule(&key, entry, (&key_path, &path), source));
        }
    }
    let orphan_categories: Vec<_> =
        file.categories.into_keys().filter(|name| !used.contains(name)).collect();
    for name in &orphan_categories {
        let problem = format!("no entry uses the category {name:?}");
        source.report_name(Severity::Untidy, &pointer("/categories", name), problem, "remove it");
    }
    List { rules, orphan_categories }
}

fn compile_rule(
    key: &str,
    entry: Entry,
    (key_path, path): (&str, &str),
    source: &mut Source,
) -> Rule {
    const ESCAPE: &str = "escape special characters with \\\\";
    let pattern = match entry.matching {
        Matching::Literal => None,
        Matching::Glob => Some(regex(&format!(
            "^(?s:{})$",
            regex::escape(key).replace(r"\*", ".*").replace(r"\?", ".")
        ))),
        // Alone first, so that a stray bracket cannot undo the anchors.
        Matching::Regex => Some(regex(key).and_then(|_| regex(&format!("^(?:{key})$")))),
    };
    let pattern = pattern.and_then(|compiled| {
        compiled
            .map_err(|problem| source.report_name(Severity::Broken, key_path, problem, ESCAPE))
            .ok()
    });
    let message = entry.message.as_ref().and_then(|wanted| {
        regex(wanted)
            .map_err(|problem| {
                source.report_value(Severity::Broken, &format!("{path}/message"), problem, ESCAPE)
            })
            .ok()
    });
    let mut conditions = Vec::new();
    for (fact, wanted) in &entry.when {
        match Condition::new(fact, wanted) {
            Ok(condition) => conditions.push(condition),
            Err(problem) => {
                let fix = "write a value, or comparisons like \">=2.16,<2.17\"";
                source.report_value(
                    Severity::Broken,
                    &pointer(&format!("{path}/when"), fact),
                    problem,
                    fix,
                );
            }
        }
    }
    Rule { key: key.to_owned(), entry, pattern, message, conditions }
}

fn regex(pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("{pattern:?} is not a regular expression: {cause}")
    })
}
