//! Follows a test through its renames. They are inferred, so a rebuilt history has them too.

use std::rc::Rc;

use crate::store::history::History;
use crate::store::history::query::TestRow;
use harness_triage::error::Result;
use harness_triage::history::{Sighting, Visit};
use harness_triage::rename::{self, Change};

/// How many runs away the other name is looked for, since the nearest may have left it out.
const RUNS_SEARCHED: usize = 8;

/// One name of a test, and what it did under that name.
pub struct Stage {
    pub test: TestRow,
    /// Not empty.
    pub sightings: Vec<Sighting>,
}

#[derive(Clone, Copy, PartialEq)]
enum Towards {
    Earlier,
    Later,
}

impl Stage {
    fn edge(&self, towards: Towards) -> &Sighting {
        &self.sightings[if towards == Towards::Earlier { 0 } else { self.sightings.len() - 1 }]
    }
}

/// `own` with the names before and after it, oldest first.
pub fn of(history: &History, visits: &[Rc<Visit>], own: Stage) -> Result<Vec<Stage>> {
    let mut stages = vec![own];
    for towards in [Towards::Earlier, Towards::Later] {
        while let Some(next) = neighbour(history, visits, &stages[stages.len() - 1], towards)? {
            stages.push(next);
        }
        if towards == Towards::Earlier {
            stages.reverse();
        }
    }
    Ok(stages)
}

fn neighbour(
    history: &History,
    visits: &[Rc<Visit>],
    own: &Stage,
    towards: Towards,
) -> Result<Option<Stage>> {
    let edge = own.edge(towards);
    let is_beyond = |visit: &Visit| match towards {
        Towards::Earlier => visit.moment < edge.visit.moment,
        Towards::Later => visit.moment > edge.visit.moment,
    };
    let mut beyond: Vec<_> = visits
        .iter()
        .filter(|visit| {
            is_beyond(visit) && visit.lists_all && visit.may_be_of(edge.visit.suite.as_deref())
        })
        .collect();
    if beyond.is_empty() {
        return Ok(None);
    } else if towards == Towards::Earlier {
        beyond.reverse();
    }
    let here = history.rows_in(&edge.visit)?;
    for visit in beyond.into_iter().take(RUNS_SEARCHED) {
        let there = history.rows_in(visit)?;
        // Shards and other suites have little in common, and what differs in them was not renamed.
        if here.len().min(there.len()) > 1 && here.is_disjoint(&there) && edge.visit.suite.is_none()
        {
            continue;
        }
        let ours = history.tests_at(here.difference(&there).copied())?;
        let theirs = history.tests_at(there.difference(&here).copied())?;
        let keys: Vec<_> = ours.iter().map(|(_, id)| rename::short_key(id)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        let ids: Vec<_> = theirs.iter().map(|(_, id)| id).collect();
        let pairs = rename::unrivalled(rename::close_pairs(&keys, &ids));
        let Some(pair) = pairs.iter().find(|pair| ours[pair.old].0 == own.test.0) else { continue };
        let test = theirs[pair.new].clone();
        let mut sightings = history.sightings(visits, std::slice::from_ref(&test))?.remove(0);
        sightings.retain(|sighting| sighting.visit.may_be_of(edge.visit.suite.as_deref()));
        let other = sightings.iter().find(|other| other.visit.id == visit.id);
        let causes = edge.cause.as_ref().zip(other.and_then(|other| other.cause.as_ref()));
        let agree = match (causes.and_then(|(own, other)| own.is_same_as(other)), other) {
            (Some(is_same), _) => is_same,
            (_, Some(other)) if other.mark == edge.mark => pair.change() != Change::OtherValue,
            _ => pair.change() == Change::Respelled,
        };
        if agree && !sightings.is_empty() && sightings.iter().all(|other| is_beyond(&other.visit)) {
            return Ok(Some(Stage { test, sightings }));
        }
    }
    Ok(None)
}
