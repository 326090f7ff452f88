//! Unexpected failures, by signature.

use std::cmp::Reverse;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::rerun::Rerun;
use super::{Judgement, Status};
use crate::signature::Signature;

#[derive(Serialize, JsonSchema)]
pub struct Group<'a> {
    #[serde(flatten)]
    pub signature: Signature,
    /// Places in the verdict's `tests`, from 0.
    pub tests: Vec<usize>,
    /// A shell command that runs the first of them, if its runner is known.
    #[schemars(with = "Option<String>")]
    pub rerun: Rerun<'a>,
}

impl Judgement<'_> {
    pub fn group_failures(&mut self) {
        let mut groups: IndexMap<_, Vec<_>, foldhash::fast::RandomState> = IndexMap::default();
        for (place, test) in self.tests.iter().enumerate() {
            if let (Status::Unexpected, Some(failure)) = (test.status, test.failure) {
                groups.entry(Signature::of(test.id, failure)).or_default().push(place);
            }
        }
        let group = |(signature, tests): (_, Vec<usize>)| Group {
            signature,
            rerun: Rerun::of(&self.tests[tests[0]]),
            tests,
        };
        self.groups = groups.into_iter().map(group).collect();
        self.groups.sort_by_key(|group| Reverse(group.tests.len()));
    }
}
