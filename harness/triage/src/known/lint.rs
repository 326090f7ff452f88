//! Finds a list's faults, and compiles it if none makes it unusable.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use chrono::NaiveDate;

use super::condition::Condition;
use super::format::{Category, Entries, Entry, ListFile, Matching};
use super::omissions::{self, Omission};
use super::overbroad::{Shadow, shadows};
use super::pattern::{Expression, KeyPattern};
use super::source::{Source, pointer};
use super::{Fault, List, Rule, schema};
use crate::duration::Time;
use crate::model::Kind;
use crate::text::{nearest, printable};

/// Limits "did you mean" hints, since each compares a name with all others.
const MAX_HINTS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// No command can use the list.
    Broken,
    /// `lint` fails, and other commands warn.
    Untidy,
    Warning,
}

pub struct Diagnostic {
    pub line: usize,
    pub column: usize,
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

impl Diagnostic {
    pub fn show(&self, file: &str) -> String {
        let Self { line, column, problem, fix, .. } = self;
        let level = if self.severity == Severity::Warning { "warning" } else { "error" };
        let [file, problem, fix] = [file, problem, fix].map(printable);
        format!("{file}:{line}:{column}: {level}: {problem}\n  fix: {fix}")
    }
}

/// Given `today`, it also warns about expired entries.
pub fn lint(
    text: &str,
    today: Option<NaiveDate>,
    denied: &[Omission],
) -> (Option<List>, Vec<Diagnostic>) {
    let (mut source, value) = Source::parse(text);
    let list = value.and_then(|value| {
        let before = source.diagnostics.len();
        schema::validate(&value, &mut source);
        let file = serde_json::from_value(value).inspect_err(|error| {
            if source.diagnostics.len() == before {
                let fix = "write counts as whole numbers that fit in 32 bits";
                source.reject("", &error.to_string(), fix);
            }
        });
        Some(compile(file.ok()?, today, denied, &mut source))
    });
    let list = list.filter(|_| source.is_usable());
    let mut diagnostics = source.diagnostics;
    diagnostics.sort_by_key(|diagnostic| (diagnostic.line, diagnostic.column));
    (list, diagnostics)
}

fn compile(
    file: ListFile,
    today: Option<NaiveDate>,
    denied: &[Omission],
    source: &mut Source,
) -> List {
    let (mut rules, mut paths, mut messages) = (Vec::new(), Vec::new(), HashMap::new());
    let mut used = HashSet::new();
    for (key, entries) in file.tests {
        let key_path = pointer("/tests", &key);
        let is_shorthand = matches!(entries, Entries::Category(_));
        let is_array = matches!(entries, Entries::Several(_));
        let entries = match entries {
            Entries::Category(category) => vec![Entry { category, ..Entry::default() }],
            Entries::One(entry) => vec![entry],
            Entries::Several(all) => all,
        };
        for (position, entry) in entries.into_iter().enumerate() {
            let path = if is_array { format!("{key_path}/{position}") } else { key_path.clone() };
            let category = &entry.category;
            if !file.categories.contains_key(category) {
                let defined = file.categories.keys().map(String::as_str);
                let may_hint = source.diagnostics.len() < MAX_HINTS;
                let fix = match may_hint.then(|| nearest(category, defined)).flatten() {
                    Some(name) => format!("did you mean {name:?}?"),
                    None => "describe it under \"categories\"".into(),
                };
                let path = if is_shorthand { path.clone() } else { format!("{path}/category") };
                source.reject(&path, &format!("the category {category:?} is not defined"), &fix);
            }
            used.insert(category.clone());
            if let Some(day) = entry.expires.filter(|day| today.is_some_and(|today| today > *day)) {
                let problem = format!("the entry for {key:?} expired after {day}");
                let reason = entry.issue.as_ref().unwrap_or(category);
                let fix = format!("see whether {reason} still holds, then renew or remove it");
                let offset = source.value_offset(&format!("{path}/expires"));
                source.report(Severity::Warning, offset, &problem, &fix);
            }
            let category = file.categories.get(category);
            let rule = compile_rule(&key, entry, category, &path, &mut messages, source);
            rules.push(Rule { position, ..rule });
            paths.push(path);
        }
    }
    let categories: Vec<_> = file.categories.into_keys().collect();
    let orphan_categories: Vec<_> =
        categories.iter().filter(|name| !used.contains(*name)).cloned().collect();
    for name in &orphan_categories {
        let problem = format!("no entry uses the category {name:?}");
        let offset = source.name_offset(&pointer("/categories", name));
        source.report(Severity::Untidy, offset, &problem, "remove it");
    }
    // An entry with a broken field would look broader than it is.
    let faults =
        if source.is_usable() { report_overbroad(&rules, &paths, source) } else { Vec::new() };
    if source.is_usable() {
        omissions::report(&rules, &paths, denied, source);
    }
    List { rules, categories, orphan_categories, faults }
}

fn report_overbroad(rules: &[Rule], paths: &[String], source: &mut Source) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut report = |is_fault: bool, path: &str, about: &[&Rule], problem: String, fix: &str| {
        if is_fault {
            let keys = about.iter().map(|rule| rule.key.clone()).collect();
            faults.push(Fault { problem: problem.clone(), keys });
        }
        let severity = if is_fault { Severity::Untidy } else { Severity::Warning };
        source.report(severity, source.name_offset(path), &problem, fix);
    };
    for (rule, path) in rules.iter().zip(paths) {
        let (key, any_message) = (&rule.key, rule.matches_any_message());
        if rule.matches_any_test() {
            let is_bounded = !any_message && !rule.entry.skip
                || rule.entry.suite.is_some()
                || !rule.conditions.is_empty();
            let fix = if is_bounded {
                "name the tests, unless the other fields alone are meant to decide"
            } else if rule.entry.skip {
                "name the tests to skip"
            } else {
                "name the tests, or give a \"message\""
            };
            report(!is_bounded, path, &[rule], format!("the key {key:?} matches any test"), fix);
        }
        let Some(message) = &rule.entry.message else { continue };
        if any_message {
            let problem = format!("the message /{message}/ of {key:?} matches any failure");
            report(true, &format!("{path}/message"), &[rule], problem, "quote the error");
        } else if rule.has_generic_message() {
            let problem = format!(
                "the message /{message}/ of {key:?} has only generic test framework text, which also matches unrelated failures"
            );
            let fix = "remove the entry, and let `update --add` write one for the cause";
            report(true, &format!("{path}/message"), &[rule], problem, fix);
        }
    }
    for Shadow { broad, narrow, is_certain } in shadows(rules) {
        let (path, broad, narrow) = (&paths[narrow], &rules[broad], &rules[narrow]);
        let other = match broad.key == narrow.key {
            true => format!("its entry {}", broad.position + 1),
            false => format!("{:?}", broad.key),
        };
        let problem = format!(
            "this entry for {:?} {} shadowed by {other}, which excuses all that it does",
            narrow.key,
            if is_certain { "is" } else { "may be" }
        );
        report(is_certain, path, &[narrow, broad], problem, "remove it, or narrow the other");
    }
    faults
}

fn compile_rule(
    key: &str,
    entry: Entry,
    category: Option<&Category>,
    path: &str,
    messages: &mut HashMap<String, Arc<Expression>>,
    source: &mut Source,
) -> Rule {
    const ESCAPE: &str = "escape special characters with \\\\";
    let dotted = super::key::from_node_id(key);
    let recorded_key = match crate::secrets::mask_name(dotted.as_deref().unwrap_or(key)) {
        std::borrow::Cow::Owned(masked) => Some(masked),
        _ => dotted.clone(),
    };
    let pattern = match entry.matching {
        Matching::Literal => None,
        Matching::Glob => Some(KeyPattern::glob(dotted.as_deref().unwrap_or(key))),
        Matching::Regex => {
            let offset = source.name_offset(&pointer("/tests", key));
            let report =
                |error| source.report(Severity::Broken, offset, &format!("{error}"), ESCAPE);
            KeyPattern::regex(key).map_err(report).ok()
        }
    };
    let message = entry.message.as_ref().and_then(|wanted| {
        if !messages.contains_key(wanted) {
            let parsed =
                source.check(Expression::new(wanted), &format!("{path}/message"), ESCAPE)?;
            messages.insert(wanted.clone(), Arc::new(parsed));
        }
        messages.get(wanted).cloned()
    });
    let mut conditions = Vec::new();
    for (fact, wanted) in &entry.when {
        let path = pointer(&format!("{path}/when"), fact);
        let fix = "write a value, or comparisons like \">=2.16,<2.17\"";
        conditions.extend(source.check(Condition::new(fact, wanted), &path, fix));
    }
    let short_limit = entry.timeout.as_ref().and_then(|written| {
        let path = format!("{path}/timeout");
        if entry.kind != Some(Kind::Timeout) {
            let problem = "only a known hang can have a \"timeout\"";
            source.reject(&path, problem, "add \"kind\": \"timeout\"");
            return None;
        }
        source.check(written.parse(), &path, "give a number and a unit").map(|Time(limit)| limit)
    });
    let (description, owner, issue) = match category {
        Some(Category::Detailed { description, owner, issue }) => {
            (&**description, owner.as_ref(), issue.as_ref())
        }
        Some(Category::Text(description)) => (&**description, None, None),
        None => ("", None, None),
    };
    let first_filled = |own: &Option<String>, shared: Option<&String>| {
        own.iter().chain(shared).find(|text| !text.trim().is_empty()).map(|text| Arc::from(&**text))
    };
    Rule {
        key: key.to_owned(),
        recorded_key,
        module: super::key::from_file(key),
        position: 0,
        description: description.into(),
        owner: first_filled(&entry.owner, owner),
        issue: first_filled(&entry.issue, issue),
        entry,
        short_limit,
        pattern,
        message,
        conditions,
        scope: None,
    }
}
