//! Decides which new entries the list needs and can take, so that `lint` still passes.
//!
//! `lint` itself is the judge. It gets a draft with one entry on each line, so the line of a
//! diagnostic identifies an entry.

use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::line::NewEntry;
use harness_triage::known::{self, List, Severity};
use harness_triage::model::TestId;

/// The one category of a draft.
const CATEGORY: &str = "c";
/// The fields that do not change what an entry excuses.
const REMARKS: [&str; 3] = ["category", "issue", "owner"];

#[derive(Clone, PartialEq)]
pub enum Fate {
    Added,
    /// The list has this very entry.
    Listed,
    Covered(String),
    Refused(String),
}

struct DraftEntry<'a> {
    key: &'a str,
    fields: Map<String, Value>,
    /// The index among the new entries, or `None` for an entry of the list.
    new: Option<usize>,
}

struct Finding<'a> {
    entry: &'a DraftEntry<'a>,
    problem: String,
    /// The key of the entry that shadows this one.
    shadowed_by: Option<String>,
}

/// The fate of each of `new`, given the usable list `old`.
pub fn fates(old: &Value, new: &[&NewEntry]) -> Vec<Fate> {
    let (mut draft, mut fates) = (old_entries(old), vec![Fate::Added; new.len()]);
    let mut seen: HashMap<_, _> = draft.iter().map(|entry| (entry.identity(), None)).collect();
    let mut repeats = Vec::new();
    for (index, entry) in new.iter().enumerate() {
        let fields = entry.fields(CATEGORY, None);
        let entry = DraftEntry { key: &entry.key, fields, new: Some(index) };
        match *seen.entry(entry.identity()).or_insert(entry.new) {
            None => fates[index] = Fate::Listed,
            Some(first) if first != index => repeats.push((index, first)),
            Some(_) => draft.push(entry),
        }
    }
    // An entry that is refused covers nothing, so the others are judged again without it.
    loop {
        let is_in = |entry: &&DraftEntry| entry.new.is_none_or(|at| fates[at] == Fate::Added);
        let judged = judge(&draft.iter().filter(is_in).collect::<Vec<_>>(), new);
        let (refused, covered): (Vec<_>, _) =
            judged.into_iter().partition(|(_, fate)| matches!(fate, Fate::Refused(_)));
        let is_settled = refused.is_empty();
        for (index, fate) in if is_settled { covered } else { refused } {
            fates[index] = fate;
        }
        if is_settled {
            break;
        }
    }
    for (index, first) in repeats {
        fates[index] = match &fates[first] {
            Fate::Added => Fate::Covered("an earlier line gives the same entry".into()),
            fate => fate.clone(),
        };
    }
    fates
}

/// The new entries of `draft` that cannot simply be added.
fn judge(draft: &[&DraftEntry], new: &[&NewEntry]) -> HashMap<usize, Fate> {
    let mut judged = HashMap::default();
    if draft.iter().all(|entry| entry.new.is_none()) {
        return judged;
    }
    let (list, findings) = lint(draft);
    let (rules, entries) = (list.as_ref().map(List::by_key).unwrap_or_default(), by_key(draft));
    for Finding { entry, problem, shadowed_by } in findings {
        match (entry.new, shadowed_by.as_deref()) {
            (Some(index), None) => drop(judged.insert(index, Fate::Refused(problem))),
            (Some(index), Some(broad)) => {
                // `lint` takes `A.b` for the test `b` of a class, which deqp-runner's tests lack.
                let id = TestId::new("", entry.key);
                let is_covered =
                    !new[index].is_whole_name || rules[broad].iter().any(|rule| rule.names(&id));
                judged.entry(index).or_insert(match is_covered {
                    true => Fate::Covered(format!("the entry for {broad:?} covers it")),
                    false => Fate::Refused(format!(
                        "`lint` would call it shadowed by {broad:?}; narrow or remove that entry"
                    )),
                });
            }
            (None, Some(broad)) => {
                for other in &entries[broad] {
                    let Some(index) = other.new else { continue };
                    if !matches!(judged.get(&index), Some(Fate::Refused(_)))
                        && shadows(other, entry)
                    {
                        let why = format!(
                            "it would shadow the list's entry for {:?}; remove that entry first",
                            entry.key
                        );
                        judged.insert(index, Fate::Refused(why));
                    }
                }
            }
            // The list had this fault before.
            (None, None) => {}
        }
    }
    judged
}

fn shadows(broad: &DraftEntry, narrow: &DraftEntry) -> bool {
    let is_it = |found: &Finding| found.shadowed_by.is_some() && std::ptr::eq(found.entry, narrow);
    lint(&[narrow, broad]).1.iter().any(is_it)
}

/// What `lint` would fail on in a list of these entries.
fn lint<'a>(draft: &[&'a DraftEntry<'a>]) -> (Option<List>, Vec<Finding<'a>>) {
    let grouped = by_key(draft);
    let keys = grouped.iter().map(|(key, entries)| {
        let lines: Vec<_> = entries.iter().map(|entry| json!(entry.fields).to_string()).collect();
        format!("{}: [{}]", json!(key), lines.join(",\n"))
    });
    let tests = keys.collect::<Vec<_>>().join(",\n");
    let text = format!(r#"{{"categories": {{"{CATEGORY}": "."}}, "tests": {{{tests}}}}}"#);
    let (list, diagnostics) = known::lint(&text, None, &[]);
    let faults = list.iter().flat_map(|list| &list.faults);
    let broad_keys: HashMap<_, _> =
        faults.filter_map(|fault| Some((&fault.problem, fault.keys.get(1)?))).collect();
    let by_line: Vec<_> = grouped.values().flatten().collect();
    let findings = diagnostics.into_iter().filter(|found| found.severity != Severity::Warning);
    let findings = findings.map(|found| Finding {
        entry: by_line[found.line - 1],
        shadowed_by: broad_keys.get(&found.problem).map(|key| (*key).clone()),
        problem: found.problem,
    });
    let findings = findings.collect();
    (list, findings)
}

fn by_key<'a>(draft: &[&'a DraftEntry<'a>]) -> IndexMap<&'a str, Vec<&'a DraftEntry<'a>>> {
    let mut grouped = IndexMap::<_, Vec<_>>::new();
    draft.iter().for_each(|entry| grouped.entry(entry.key).or_default().push(*entry));
    grouped
}

fn old_entries(list: &Value) -> Vec<DraftEntry<'_>> {
    let mut all = Vec::new();
    for (key, entries) in list["tests"].as_object().into_iter().flatten() {
        for entry in entries.as_array().map_or(std::slice::from_ref(entries), Vec::as_slice) {
            let mut fields = entry.as_object().cloned().unwrap_or_default();
            fields.retain(|name, _| !REMARKS.contains(&name.as_str()));
            fields.insert("category".into(), CATEGORY.into());
            all.push(DraftEntry { key, fields, new: None });
        }
    }
    all
}

impl<'a> DraftEntry<'a> {
    /// Equal for entries that differ only in their remarks and in the order of their fields.
    fn identity(&self) -> (&'a str, String) {
        let mut fields = Value::Object(self.fields.clone());
        fields.sort_all_objects();
        (self.key, fields.to_string())
    }
}
