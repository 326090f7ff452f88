//! What an entry may leave out, and a team may require of it.

use indexmap::IndexMap;
use serde::Deserialize;

use super::lint::Severity;
use super::source::{Source, pointer};
use super::{Rule, UNSTATED_CAUSE};
use crate::text::counted;

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Omission {
    #[serde(rename = "no-cause")]
    Cause,
    #[serde(rename = "no-owner")]
    Owner,
    #[serde(rename = "no-ticket")]
    Ticket,
    #[serde(rename = "no-message")]
    Message,
}

impl Rule {
    pub fn omits(&self, omission: Omission) -> bool {
        match omission {
            Omission::Cause => {
                let description = self.description.trim();
                description.is_empty() || description.starts_with(UNSTATED_CAUSE)
            }
            Omission::Owner => self.owner.is_none(),
            Omission::Ticket => self.issue.is_none(),
            // A test that does not start has no error to name.
            Omission::Message => self.message.is_none() && !self.entry.skip,
        }
    }
}

/// Reports each `denied` omission as a fault, and a missing cause as a warning at least. `paths`
/// has each rule's JSON pointer.
pub fn report(rules: &[Rule], paths: &[String], denied: &[Omission], source: &mut Source) {
    let shared = [
        (Omission::Cause, "no stated cause", "say in its description why the tests fail"),
        (Omission::Owner, "no owner", "give the category or the entry an \"owner\""),
        (Omission::Ticket, "no ticket", "give the category or the entry an \"issue\""),
    ];
    for (omission, lack, fix) in shared {
        let severity = match denied.contains(&omission) {
            true => Severity::Untidy,
            false if omission == Omission::Cause => Severity::Warning,
            false => continue,
        };
        let mut categories: IndexMap<&str, Vec<&str>> = IndexMap::new();
        for rule in rules.iter().filter(|rule| rule.omits(omission)) {
            categories.entry(&rule.entry.category).or_default().push(&rule.key);
        }
        for (category, keys) in categories {
            let others = match keys.len() - 1 {
                0 => String::new(),
                count => format!(" and {}", counted(count, "other")),
            };
            let problem =
                format!("the category {category:?} has {lack}, for {:?}{others}", keys[0]);
            source.report(
                severity,
                source.name_offset(&pointer("/categories", category)),
                &problem,
                fix,
            );
        }
    }
    if denied.contains(&Omission::Message) {
        for (rule, path) in
            rules.iter().zip(paths).filter(|(rule, _)| rule.omits(Omission::Message))
        {
            let problem =
                format!("the entry for {:?} has no message, so it excuses any error", rule.key);
            source.report(
                Severity::Untidy,
                source.name_offset(path),
                &problem,
                "run `update --tighten` on a run in which the test fails",
            );
        }
    }
}
