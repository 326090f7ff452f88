//! Groups unexpected failures by signature, each group with a command that reruns one of its tests.

use std::cmp::Reverse;

use indexmap::IndexMap;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::{Findings, Origin, Status, TriagedTest};
use crate::model::{Producer, SuiteRun, TestId};
use crate::repeats::PARALLEL_BATCH;
use crate::signature::Signature;

const BATCH: usize = 16 * PARALLEL_BATCH;

#[derive(Serialize, JsonSchema)]
pub struct Group<'a> {
    #[serde(flatten)]
    pub signature: Signature,
    /// With `--base`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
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
                let test = &batch[index];
                groups
                    .entry((signature, test.origin, self.allows(test)))
                    .or_default()
                    .push(start + index);
            }
        }
        let group = |((signature, origin, _), tests): (_, Vec<usize>)| Group {
            signature,
            origin,
            rerun: Rerun::of(&self.tests[tests[0]]),
            tests,
        };
        self.groups = groups.into_iter().map(group).collect();
        self.groups.sort_by_key(|group| (group.origin, Reverse(group.tests.len())));
    }
}

pub struct Rerun<'a> {
    suite: &'a SuiteRun,
    id: &'a TestId,
    /// False for an error outside any test.
    is_test: bool,
    is_skipped: bool,
}

impl<'a> Rerun<'a> {
    pub fn of(test: &TriagedTest<'a>) -> Self {
        let is_test = test.failure.is_none_or(|failure| failure.excusable)
            && *test.id != TestId::outside_tests();
        Self { suite: test.suite, id: test.id, is_test, is_skipped: test.is_skipped_by_list() }
    }

    pub fn command(&self) -> Option<String> {
        crate::text::shell_command(&self.words()?)
    }

    fn words(&self) -> Option<Vec<String>> {
        let Self { suite, id, is_test, is_skipped } = *self;
        let options = match &suite.producer {
            Producer::Harness { options } => {
                let mut options = options.for_suite(&suite.facts);
                options.include_skipped |= is_skipped;
                options.to_words()
            }
            Producer::Tool(dialect) => return (dialect.rerun)(&id.classname, &id.name, is_test),
            Producer::Unknown => return None,
        };
        let mut words = [vec!["harness".into(), "run".into()], options].concat();
        words.extend(["--suite".into(), suite.name.clone()?]);
        words
            .extend(suite.variant().into_iter().flat_map(|name| ["--variant".into(), name.into()]));
        words.extend(is_test.then(|| ["--test".into(), id.to_string()]).into_iter().flatten());
        Some(words)
    }
}

impl Serialize for Rerun<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.command().serialize(serializer)
    }
}
