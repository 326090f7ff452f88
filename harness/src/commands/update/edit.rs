//! Applies edits to the list, except those that would add a lint fault.

use foldhash::{HashMap, HashSet};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use harness_triage::error::Result;
use harness_triage::known::{Document, List};
use harness_triage::model::Kind;

#[derive(Clone, Serialize, JsonSchema)]
pub struct Edit {
    #[serde(flatten)]
    pub action: Action,
    /// The list's key, or the category's name for `drop_category`.
    pub key: String,
    pub reason: String,
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Rename {
        to: String,
    },
    /// Removes the key's entry at `position`, counted from 0, or all its entries if that is null.
    Retire {
        position: Option<usize>,
    },
    Prune,
    Narrow {
        position: usize,
        fact: String,
        wanted: String,
    },
    /// Replaces the key's entry at `position` with a copy for each of `errors`.
    Tighten {
        position: usize,
        errors: Vec<NamedError>,
    },
    Add {
        entry: Value,
        /// The description of the entry's category, if the category is new.
        #[serde(skip)]
        description: String,
    },
    DropCategory,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct NamedError {
    pub kind: Kind,
    pub message: String,
}

impl Action {
    /// As in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rename { .. } => "rename",
            Self::Retire { .. } => "retire",
            Self::Prune => "prune",
            Self::Narrow { .. } => "narrow",
            Self::Tighten { .. } => "tighten",
            Self::Add { .. } => "add",
            Self::DropCategory => "drop_category",
        }
    }
}

impl std::fmt::Display for Edit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { key, reason, action } = self;
        match action {
            Action::Rename { to } => write!(f, "Rename {key} to {to}"),
            Action::Retire { position: None } => write!(f, "Retire {key}"),
            Action::Retire { position: Some(at) } => write!(f, "Retire entry {} of {key}", at + 1),
            Action::Prune => write!(f, "Prune {key}"),
            Action::Narrow { fact, wanted, .. } => write!(f, "Narrow {key} to {fact} {wanted}"),
            Action::Tighten { .. } => write!(f, "Tighten {key}"),
            Action::Add { .. } => write!(f, "Add {key}"),
            Action::DropCategory => write!(f, "Drop the category {key}"),
        }?;
        write!(f, ": {reason}")
    }
}

impl Edit {
    /// The key that this edit writes. `None` for a removal.
    fn written_key(&self) -> Option<&String> {
        match &self.action {
            Action::Rename { to } => Some(to),
            Action::Narrow { .. } | Action::Tighten { .. } | Action::Add { .. } => Some(&self.key),
            Action::Retire { .. } | Action::Prune | Action::DropCategory => None,
        }
    }
}

pub struct Edited {
    pub text: String,
    pub list: List,
    pub edits: Vec<Edit>,
    /// Why edits were not made.
    pub notes: Vec<String>,
}

/// Also removes the categories that the edits leave unused, or with `all_orphans` every unused one.
pub fn apply(text: &str, list: &List, mut edits: Vec<Edit>, all_orphans: bool) -> Result<Edited> {
    let mut notes = Vec::new();
    let parse = |text: &str| List::parse(text, "the updated list");
    loop {
        let mut document = edited(text, list, &edits);
        let mut new = parse(&document.to_text())?;
        let (faults, before) = (new_faults(list, &new, &edits), edits.len());
        edits.retain(|edit| {
            let fault = edit.written_key().and_then(|key| faults.get(key));
            notes.extend(fault.map(|fault| {
                format!("Not applied, because it would cause a problem: {fault}. {edit}")
            }));
            fault.is_none()
        });
        if edits.len() < before {
            continue;
        }
        let were_unused: HashSet<_> = list.orphan_categories.iter().collect();
        let is_dropped = |name: &mut String| all_orphans || !were_unused.contains(name);
        for key in new.orphan_categories.extract_if(.., is_dropped) {
            document.remove_category(&key);
            let reason = "no entry uses it".into();
            edits.push(Edit { action: Action::DropCategory, key, reason });
        }
        return Ok(Edited { text: document.to_text(), list: new, edits, notes });
    }
}

fn edited(text: &str, list: &List, edits: &[Edit]) -> Document {
    let mut document = Document::parse(text);
    let mut categories: HashSet<_> = list.categories.iter().map(String::as_str).collect();
    for Edit { key, action, .. } in edits {
        match action {
            Action::Rename { to } => document.rename_key(key, to),
            Action::Retire { position: Some(position) } => document.remove_entry(key, *position),
            Action::Retire { position: None } | Action::Prune => document.remove_key(key),
            Action::Narrow { position, fact, wanted } => {
                document.add_condition(key, *position, fact, wanted)
            }
            Action::Tighten { position, errors } => {
                let mut copies = errors.iter().map(|error| json!(error));
                let first = copies.next().expect("at least one error");
                copies.for_each(|fields| document.copy_entry(key, *position, &fields));
                document.add_fields(key, *position, &first);
            }
            Action::Add { entry, description } => {
                document.add_entry(key, entry);
                let category = entry["category"].as_str();
                if let Some(name) = category.filter(|name| categories.insert(name)) {
                    document.add_category(name, description);
                }
            }
            Action::DropCategory => document.remove_category(key),
        }
    }
    document
}

/// Maps each key of a fault that is in `new` and not in `old` to that fault.
fn new_faults(old: &List, new: &List, edits: &[Edit]) -> HashMap<String, String> {
    let renames: HashMap<_, _> =
        edits.iter().filter_map(|edit| Some((&edit.key, edit.written_key()?))).collect();
    let mut allowed: HashMap<&String, isize> = HashMap::default();
    for key in old.faults.iter().map(|fault| &fault.keys[0]) {
        *allowed.entry(renames.get(key).unwrap_or(&key)).or_default() += 1;
    }
    new.faults.iter().for_each(|fault| *allowed.entry(&fault.keys[0]).or_default() -= 1);
    let added = new.faults.iter().filter(|fault| allowed[&fault.keys[0]] < 0);
    let keys = added.flat_map(|fault| fault.keys.iter().map(move |key| (key, fault)));
    keys.map(|(key, fault)| (key.clone(), fault.problem.clone())).collect()
}
