//! What the list says of the run's tests: their entries, and the renames that are proposed.

use chrono::NaiveDate;
use foldhash::HashMap;
use indexmap::IndexSet;
use serde::Serialize;

use harness_triage::evaluate::{Rename, Status, TriagedTest};
use harness_triage::known::{Rule, key};

type Set<T> = IndexSet<T, foldhash::fast::RandomState>;

/// Each text is stored once, since thousands of entries may share a category or an owner.
#[derive(Default, Serialize)]
pub struct Entries<'a> {
    entries: Set<Entry<'a>>,
    categories: Set<Category<'a>>,
    /// Owners and tickets.
    contacts: Set<&'a str>,
    renames: &'a [Rename],
    /// Indices in `renames`, by each test name that the new key may spell.
    #[serde(skip)]
    renames_by_name: HashMap<&'a str, Vec<usize>>,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
struct Entry<'a> {
    key: &'a str,
    category: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    issue: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<NaiveDate>,
    /// Whether the entry kept the test from starting.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    skips: bool,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
struct Category<'a> {
    name: &'a str,
    description: &'a str,
}

impl<'a> Entries<'a> {
    pub fn new(renames: &'a [Rename]) -> Self {
        let mut renames_by_name: HashMap<_, Vec<_>> = HashMap::default();
        for (index, Rename { to, .. }) in renames.iter().enumerate() {
            for name in key::splits(to).map(|(_, name)| name).chain([&**to]) {
                renames_by_name.entry(name).or_default().push(index);
            }
        }
        Self { renames, renames_by_name, ..Self::default() }
    }

    /// Adds the entry that applies to `test`, if any, and returns its index.
    pub fn add(&mut self, test: &TriagedTest<'a>) -> Option<usize> {
        let Rule { key, entry, description, owner, issue, .. } = test.rule?;
        let category = Category { name: &entry.category, description };
        let [owner, issue] =
            [owner, issue].map(|text| Some(self.contacts.insert_full(text.as_deref()?).0));
        let shown = Entry {
            key,
            category: self.categories.insert_full(category).0,
            owner,
            issue,
            expires: entry.expires,
            skips: test.is_skipped_by_list(),
        };
        Some(self.entries.insert_full(shown).0)
    }

    /// The index of the rename that would excuse `test`.
    pub fn rename_of(&self, test: &TriagedTest) -> Option<usize> {
        let near = self.renames_by_name.get(&*test.id.name)?;
        let fits = |index: &usize| key::matches_name(&self.renames[*index].to, test.id);
        near.iter().copied().find(fits).filter(|_| test.status == Status::Unexpected)
    }
}
