//! The command that runs one test again.

use serde::{Serialize, Serializer};

use super::TriagedTest;
use crate::model::{Producer, SuiteRun, TestId};

pub struct Rerun<'a> {
    suite: &'a SuiteRun,
    id: &'a TestId,
    /// False for an error outside any test.
    is_test: bool,
}

impl<'a> Rerun<'a> {
    pub fn of(test: &TriagedTest<'a>) -> Self {
        let is_test = test.failure.is_none_or(|failure| failure.excusable)
            && *test.id != TestId::outside_tests();
        Self { suite: test.suite, id: test.id, is_test }
    }

    /// The command for a POSIX shell, or `None` if it has unprintable characters.
    pub fn command(&self) -> Option<String> {
        let words = self.words()?;
        let command = shlex::try_join(words.iter().map(String::as_str)).ok()?;
        (crate::text::printable(&command) == command).then_some(command)
    }

    fn words(&self) -> Option<Vec<String>> {
        let Self { suite, id, is_test } = *self;
        let options = match &suite.producer {
            Producer::Harness { options } => options.for_suite(&suite.facts).to_words(),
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
