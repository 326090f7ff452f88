//! Looks up the tests that an import error hides.

use std::rc::Rc;

use rusqlite::params;

use super::History;
use super::query::TestRow;
use harness_triage::error::Result;
use harness_triage::history::SuiteRecord;
use harness_triage::model::{HiddenTests, PLATFORM_FACTS, Run, SuiteRun};

impl History {
    /// Gives each suite the tests that its files ever had, if those files cannot be imported now.
    /// Their keys are then not stale, and other keys can be.
    pub fn add_hidden_tests(&self, runs: &mut [Run]) -> Result<()> {
        if !runs.iter().flat_map(|run| &run.suites).any(SuiteRun::has_import_error) {
            return Ok(());
        }
        let (earlier, tests) = (self.suite_records()?, self.tests()?);
        for suite in runs.iter_mut().flat_map(|run| &mut run.suites) {
            for file in Vec::from_iter(suite.unimportable_files().cloned()) {
                let own: Vec<_> = tests.iter().filter(|(_, id)| id.is_in_module(&file)).collect();
                if let Some(hidden) = self.last_imported(suite, &earlier, &own)? {
                    suite.unselected.extend(own.into_iter().map(|(_, id)| id.clone()));
                    suite.hidden.insert(file, hidden);
                }
            }
        }
        Ok(())
    }

    /// Counts `tests` in the suite's latest run that has any. A run of all tests on the same
    /// platform is preferred.
    fn last_imported(
        &self,
        suite: &SuiteRun,
        earlier: &[Rc<SuiteRecord>],
        tests: &[&TestRow],
    ) -> Result<Option<HiddenTests>> {
        const COUNT: &str = "SELECT count(*) FROM results
            WHERE visit = ? AND test IN (SELECT value FROM json_each(?))";
        let rows = serde_json::Value::from_iter(tests.iter().map(|(row, _)| *row)).to_string();
        let earlier = earlier
            .iter()
            .rev()
            .filter(|run| !tests.is_empty() && run.may_be_of(suite.name.as_deref()));
        let mut earlier: Vec<_> = earlier.collect();
        earlier.sort_by_cached_key(|run| {
            let differs = |fact: &&str| run.facts.get(*fact) != suite.facts.get(*fact);
            (!run.lists_all, PLATFORM_FACTS.iter().any(differs))
        });
        for run in earlier {
            let found: Vec<u32> = self.rows(COUNT, params![run.id, rows], |row| row.get(0))?;
            if found[0] > 0 {
                return Ok(Some(HiddenTests {
                    count: found[0] as usize,
                    is_complete: run.lists_all,
                }));
            }
        }
        Ok(None)
    }
}
