//! Unexpected failures, by signature.

use std::cmp::Reverse;

use indexmap::IndexMap;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::rerun::Rerun;
use super::{Findings, Status, TriagedTest};
use crate::repeats::PARALLEL_BATCH;
use crate::signature::Signature;

const BATCH: usize = 16 * PARALLEL_BATCH;

#[derive(Serialize, JsonSchema)]
pub struct Group<'a> {
    #[serde(flatten)]
    pub signature: Signature,
    /// Indices into the verdict's `tests`, from 0.
    pub tests: Vec<usize>,
    /// A shell command that runs the group's first test, if its runner is known.
    #[schemars(with = "Option<String>")]
    pub rerun: Rerun<'a>,
}

impl Findings<'_> {
    pub(super) fn group_failures(&mut self) {
        let mut groups: IndexMap<_, Vec<_>, foldhash::fast::RandomState> = IndexMap::default();
        let signature = |(index, test): (usize, &TriagedTest)| {
            (test.status == Status::Unexpected).then(|| Some((index, test.signature()?)))?
        };
        // In batches, so that equal signatures are never all in memory together.
        for (start, batch) in (0..).step_by(BATCH).zip(self.tests.chunks(BATCH)) {
            let tests = batch.par_iter().with_min_len(PARALLEL_BATCH).enumerate();
            for (index, signature) in tests.filter_map(signature).collect::<Vec<_>>() {
                groups.entry(signature).or_default().push(start + index);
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
