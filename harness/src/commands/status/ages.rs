//! Finds the day since which each key has been in a list, from the list's versions in git.

use std::collections::BTreeMap;
use std::path::Path;

use chrono::{Days, NaiveDate};
use foldhash::HashMap;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::git::versions::{FileHistory, Version};
use harness_triage::error::Result;

/// Each group's least age in days, and its name.
pub const AGE_GROUPS: [(u64, &str); 6] = [
    (0, "under a week"),
    (7, "1 week to 1 month"),
    (30, "1 to 3 months"),
    (91, "3 to 6 months"),
    (182, "6 to 12 months"),
    (365, "over a year"),
];
pub const UNCOMMITTED: &str = "not committed";
/// Above this many bytes in all, only some of a list's versions are read.
const MOST_BYTES: usize = 48 << 20;

#[derive(Serialize, JsonSchema)]
pub struct ListSize {
    #[schemars(with = "String", extend("format" = "date"))]
    pub day: NaiveDate,
    pub keys: usize,
}

#[derive(Default)]
pub struct Ages {
    /// For each key of the newest version: the day since which it is there, and how many of the
    /// versions that were read have it.
    keys: HashMap<String, (NaiveDate, usize)>,
    /// Newest first.
    sizes: Vec<ListSize>,
    pub caveats: Vec<String>,
}

/// Old versions are not validated, since an entry that is broken was there all the same.
#[derive(Deserialize)]
struct Keys {
    tests: HashMap<String, IgnoredAny>,
}

impl Ages {
    /// `None` outside a checkout.
    pub fn of(list: &Path, today: NaiveDate) -> Result<Option<Self>> {
        let Some(history) = FileHistory::of(list)? else { return Ok(None) };
        let (mut ages, chosen) = (Self::default(), choose(&history.versions, today));
        history.read(&chosen, |version, bytes| {
            // A version that is no JSON, as after a bad merge, says nothing about the keys.
            if let Ok(Keys { tests }) = serde_json::from_str(&files::decode(bytes)) {
                ages.add_older(version.since, tests);
            }
        })?;
        let (read, all) = (chosen.len(), history.versions.len());
        ages.caveats.extend((read < all).then(|| {
            format!("{read} of its {all} daily versions were read, so an entry may be older than stated, within its group")
        }));
        let cut_off =
            "the clone is shallow, so entries may be older; `git fetch --unshallow` gets the rest";
        ages.caveats.extend(history.is_cut_off.then(|| cut_off.into()));
        Ok(Some(ages))
    }

    fn add_older(&mut self, day: NaiveDate, keys: HashMap<String, IgnoredAny>) {
        let newer = self.sizes.len();
        self.sizes.push(ListSize { day, keys: keys.len() });
        for key in keys.into_keys() {
            match self.keys.get_mut(&key) {
                Some(seen) if seen.1 == newer => *seen = (day, newer + 1),
                None if newer == 0 => drop(self.keys.insert(key, (day, 1))),
                // It was removed later. If it is back, it is as old as its return.
                _ => {}
            }
        }
    }

    pub fn added(&self, key: &str) -> Option<NaiveDate> {
        self.keys.get(key).map(|(day, _)| *day)
    }
}

/// All versions, or else evenly spread ones with those at the edges of the age groups, which keep
/// the groups' counts exact.
fn choose(versions: &[Version], today: NaiveDate) -> Vec<&Version> {
    let step =
        versions.iter().map(|version| version.bytes).sum::<usize>().div_ceil(MOST_BYTES).max(1);
    let edges = AGE_GROUPS.map(|(days, _)| {
        let edge = today.checked_sub_days(Days::new(days));
        versions.partition_point(|version| Some(version.since) > edge)
    });
    let is_chosen =
        |at: usize| at.is_multiple_of(step) || at + 1 == versions.len() || edges.contains(&at);
    versions
        .iter()
        .enumerate()
        .filter(|(at, _)| is_chosen(*at))
        .map(|(_, version)| version)
        .collect()
}

/// The size of all lists together, oldest first.
pub fn total_sizes<'a>(lists: impl Iterator<Item = &'a Ages>) -> Vec<ListSize> {
    let mut changes = BTreeMap::<NaiveDate, isize>::new();
    for list in lists {
        list.sizes.iter().rev().fold(0, |before, size| {
            *changes.entry(size.day).or_default() += size.keys as isize - before;
            size.keys as isize
        });
    }
    let sizes = changes.into_iter().scan(0, |keys, (day, change)| {
        *keys += change;
        Some(ListSize { day, keys: *keys as usize })
    });
    sizes.collect()
}
