//! Follows a test through its renames. They are inferred, so a rebuilt history has them too.

use std::rc::Rc;

use crate::store::history::History;
use crate::store::history::query::TestRow;
use harness_triage::error::Result;
use harness_triage::history::{SuiteRecord, TestRecord};
use harness_triage::rename::{self, Change};

/// How many runs to search for the other name, since the nearest run may have left the test out.
const RUNS_SEARCHED: usize = 8;

/// One name of a test, and the test's records under that name.
pub struct NameSpan {
    pub test: TestRow,
    /// Not empty.
    pub records: Vec<TestRecord>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Earlier,
    Later,
}

/// Returns `own` with the test's earlier and later names, oldest first.
pub fn of(history: &History, suites: &[Rc<SuiteRecord>], own: NameSpan) -> Result<Vec<NameSpan>> {
    let mut spans = vec![own];
    for direction in [Direction::Earlier, Direction::Later] {
        while let Some(next) = neighbour(history, suites, &spans[spans.len() - 1], direction)? {
            spans.push(next);
        }
        if direction == Direction::Earlier {
            spans.reverse();
        }
    }
    Ok(spans)
}

fn neighbour(
    history: &History,
    suites: &[Rc<SuiteRecord>],
    own: &NameSpan,
    direction: Direction,
) -> Result<Option<NameSpan>> {
    let edge =
        &own.records[if direction == Direction::Earlier { 0 } else { own.records.len() - 1 }];
    let is_beyond = |suite: &SuiteRecord| match direction {
        Direction::Earlier => suite.order < edge.suite.order,
        Direction::Later => suite.order > edge.suite.order,
    };
    let name = edge.suite.name.as_deref();
    let is_searched =
        |suite: &SuiteRecord| is_beyond(suite) && suite.lists_all && suite.may_be_of(name);
    let mut beyond: Vec<_> = suites.iter().filter(|suite| is_searched(suite)).collect();
    if beyond.is_empty() {
        return Ok(None);
    } else if direction == Direction::Earlier {
        beyond.reverse();
    }
    let here = history.rows_in(&edge.suite)?;
    for suite in beyond.into_iter().take(RUNS_SEARCHED) {
        let there = history.rows_in(suite)?;
        // Runs with no test in common are other shards or suites, and show no rename.
        if here.len().min(there.len()) > 1 && here.is_disjoint(&there) && name.is_none() {
            continue;
        }
        let ours = history.tests_at(here.difference(&there).copied())?;
        let theirs = history.tests_at(there.difference(&here).copied())?;
        let keys: Vec<_> = ours.iter().map(|(_, id)| rename::short_key(id)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        let ids: Vec<_> = theirs.iter().map(|(_, id)| id).collect();
        let pairs = rename::unique_best_matches(rename::close_pairs(&keys, &ids));
        let Some(pair) = pairs.iter().find(|pair| ours[pair.old].0 == own.test.0) else { continue };
        let test = theirs[pair.new].clone();
        let mut records = history.records(suites, std::slice::from_ref(&test))?.remove(0);
        records.retain(|record| record.suite.may_be_of(name));
        let other = records.iter().find(|other| other.suite.id == suite.id);
        let causes = edge.cause.as_ref().zip(other.and_then(|other| other.cause.as_ref()));
        let agree = match (causes.and_then(|(own, other)| own.is_same_as(other)), other) {
            (Some(is_same), _) => is_same,
            (_, Some(other)) if other.outcome == edge.outcome => {
                pair.change() != Change::OtherValue
            }
            _ => pair.change() == Change::Respelled,
        };
        if agree && !records.is_empty() && records.iter().all(|other| is_beyond(&other.suite)) {
            return Ok(Some(NameSpan { test, records }));
        }
    }
    Ok(None)
}
