//! Known failures that now fail first with another error.

use rayon::prelude::*;

use super::{JudgedTest, Judgement, Status, about};
use crate::model::Failure;
use crate::repeats::PARALLEL_BATCH;
use crate::signature::{self, Signature};

impl Judgement<'_> {
    pub fn warn_of_new_causes(&mut self) {
        let tests = self.tests.par_iter().with_min_len(PARALLEL_BATCH);
        self.warnings.par_extend(tests.filter_map(new_cause));
    }
}

/// An entry fits wherever its message stands, so a new error can come before it.
fn new_cause(test: &JudgedTest) -> Option<String> {
    let is_one_known =
        |failure: &&Failure| test.status == Status::Known && failure.further.is_empty();
    let failure = test.failure.filter(is_one_known)?;
    signature::has_other_cause(test.id, failure, test.rule?.message.as_ref()?).then(|| {
        let cause = Signature::of(test.id, failure).text;
        about(
            test.suite,
            &format!("{} has its listed error, but fails first with {cause:?}", test.id),
        )
    })
}
