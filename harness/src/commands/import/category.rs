//! Gives each reason one category, under a name that no other cause has.

use foldhash::{HashMap, HashSet};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::reason::Reason;

#[derive(Serialize, JsonSchema)]
pub struct Category {
    pub name: String,
    pub description: String,
}

#[derive(Default)]
pub struct Categories {
    pub added: Vec<Category>,
    names: HashSet<String>,
    by_description: HashMap<String, String>,
    /// The last number that was appended to each name.
    suffixes: HashMap<String, usize>,
}

impl Categories {
    pub fn of(list: &Value) -> Self {
        let mut categories = Self::default();
        for (name, category) in list["categories"].as_object().into_iter().flatten() {
            let description = category.as_str().or(category["description"].as_str());
            let description = description.unwrap_or_default().to_owned();
            categories.names.insert(name.clone());
            categories.by_description.entry(description).or_insert_with(|| name.clone());
        }
        categories
    }

    pub fn name_for(&mut self, reason: &Reason) -> String {
        if let Some(name) = self.by_description.get(&reason.description) {
            return name.clone();
        }
        let mut name = reason.name.clone();
        while !self.names.insert(name.clone()) {
            let suffix = self.suffixes.entry(reason.name.clone()).or_insert(1);
            *suffix += 1;
            name = format!("{}_{suffix}", reason.name);
        }
        self.by_description.insert(reason.description.clone(), name.clone());
        self.added.push(Category { name: name.clone(), description: reason.description.clone() });
        name
    }
}
