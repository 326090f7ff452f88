//! Makes one run of a set of shards.

use std::collections::BTreeSet;

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};

use crate::error::Result;
use crate::known::version;
use crate::model::{Gap, GapKind, Run, SuiteRun, TestResult, defining_facts, merge_repeats};

/// Rejects a run that is not a shard, is a duplicate, or belongs to another set. Sorts `runs`, and
/// returns the expected number of shards.
pub fn validate_set(runs: &mut [Run]) -> Result<usize> {
    if let Some(whole) = runs.iter().find(|run| run.shard.is_none() && !run.suites.is_empty()) {
        bail!(Usage, "{} is not a shard; `run --shard` makes one", whole.source);
    }
    runs.sort_by_key(|run| run.shard.map(|shard| shard.index));
    let shards: Vec<_> = runs.iter().filter_map(|run| Some((run, run.shard?))).collect();
    let refuse = |a: &Run, b: &Run, why: String| {
        Err(error!(ContentMismatch, "{} and {} {why}", a.source, b.source))
    };
    for pair in shards.windows(2) {
        let [(a, one), (b, other)] = [pair[0], pair[1]];
        if one.count != other.count {
            return refuse(a, b, format!("do not match: they are shards {one} and {other}"));
        } else if one == other {
            return refuse(a, b, format!("are both shard {one}"));
        }
    }
    // A shard that could not list its tests has another plan, and says why itself.
    let planned: Vec<_> =
        shards.iter().map(|(run, _)| *run).filter(|run| run.plan.is_some()).collect();
    for pair in planned.windows(2) {
        if let Some(what) = difference(pair[0], pair[1]) {
            return refuse(pair[0], pair[1], format!("do not match: {what}"));
        }
    }
    Ok(shards.first().map_or(1, |(_, shard)| shard.count))
}

fn difference(a: &Run, b: &Run) -> Option<String> {
    let labels = |run: &Run| run.suites.iter().filter_map(SuiteRun::label).collect::<Vec<_>>();
    if labels(a) != labels(b) {
        let [one, other] = [a, b].map(|run| labels(run).join(" "));
        return Some(format!("one has the suites {one}, and the other {other}"));
    }
    for (one, other) in a.suites.iter().zip(&b.suites) {
        let suite = one.label().unwrap_or_default();
        let describe = |fact: &String| {
            let [one, other] =
                [one, other].map(|suite| suite.facts.get(fact).map_or("none", |value| value));
            format!("{fact} {one} in one, and {other} in the other")
        };
        if let Some(fact) = differing_facts(one, other)
            .find(|fact| defining_facts().any(|own| own == *fact) || is_release(one, fact))
        {
            return Some(format!("{suite} has {}", describe(fact)));
        } else if edits(one) != edits(other) {
            let advice = "have git ignore the source files that tests write";
            return Some(format!(
                "their checkouts had other uncommitted edits or untracked source files; {advice}"
            ));
        } else if one.fingerprint != other.fingerprint {
            let facts: String =
                differing_facts(one, other).map(|fact| format!("; {}", describe(fact))).collect();
            return Some(format!("{suite} has other tests or facts, or another config{facts}"));
        }
    }
    (a.plan != b.plan).then(|| "the tests were selected or assigned to shards differently; give each shard the same options and --timings".into())
}

fn edits(suite: &SuiteRun) -> Option<&str> {
    super::split_fingerprint(suite.fingerprint.as_ref()?).1
}

/// Whether the fact is a version that shards must share. A cluster's drivers may differ.
fn is_release(suite: &SuiteRun, fact: &str) -> bool {
    let is_dotted =
        |value: &String| version(value).is_some() && value.parse::<std::net::IpAddr>().is_err();
    !["driver", "cuda"].contains(&fact) && suite.facts.get(fact).is_some_and(is_dotted)
}

fn differing_facts<'a>(a: &'a SuiteRun, b: &'a SuiteRun) -> impl Iterator<Item = &'a String> {
    let names: BTreeSet<_> = a.facts.keys().chain(b.facts.keys()).collect();
    names.into_iter().filter(|name| a.facts.get(*name) != b.facts.get(*name))
}

/// Merges a complete, checked set. Also returns the facts that differ, which the run then lacks.
pub fn join(shards: Vec<Run>) -> (Run, BTreeSet<String>) {
    let time = shards.iter().filter_map(|shard| shard.time).min();
    let stage = shards.first().and_then(|first| first.stage.clone());
    let mut run = Run {
        stage: stage.filter(|own| shards.iter().all(|shard| shard.stage.as_ref() == Some(own))),
        id: time.map(|time| time.to_rfc3339()),
        time,
        scope: shards.iter().find_map(|shard| shard.scope.clone()),
        has_every_suite: shards.iter().all(|shard| shard.has_every_suite),
        ..Run::default()
    };
    let (mut suites, mut dropped) = (IndexMap::<_, SuiteRun>::new(), BTreeSet::new());
    for shard in shards {
        let index = shard.shard.map_or(0, |shard| shard.index);
        let in_shard = |gap: Gap| gap.prefixed(&format!("shard {index}"));
        let unlisted = || in_shard(GapKind::MissingShard.gap("it could not list all its tests"));
        run.problems.extend(shard.plan.is_none().then(unlisted));
        run.problems.extend(shard.problems.into_iter().map(in_shard));
        for left in shard.left_out {
            if !run.left_out.contains(&left) {
                run.left_out.push(left);
            }
        }
        for mut part in shard.suites {
            part.problems = part.problems.into_iter().map(in_shard).collect();
            for log in part.details.values_mut().filter_map(|detail| detail.log.as_mut()) {
                *log = format!("shards/{index}/{log}");
            }
            match suites.get_mut(&part.label()) {
                Some(suite) => dropped.extend(add(suite, part)),
                None => drop(suites.insert(part.label(), part)),
            }
        }
    }
    run.suites = suites.into_values().map(deduplicate).collect();
    (run, dropped)
}

fn add(suite: &mut SuiteRun, part: SuiteRun) -> Vec<String> {
    // A shard that listed nothing did not learn the suite's facts either.
    let mut differing = Vec::new();
    match (&suite.fingerprint, &part.fingerprint) {
        (Some(_), None) => {}
        (None, Some(_)) => (suite.facts, suite.fingerprint) = (part.facts, part.fingerprint),
        _ => differing.extend(differing_facts(suite, &part).cloned()),
    }
    suite.facts.retain(|fact, _| !differing.contains(fact));
    suite.results.extend(part.results);
    suite.unselected.extend(part.unselected);
    suite.details.extend(part.details);
    suite.comparisons.extend(part.comparisons);
    suite.problems.extend(part.problems);
    suite.warnings.extend(part.warnings);
    suite.is_parallel = suite.is_parallel.max(part.is_parallel);
    suite.fully_listed |= part.fully_listed;
    differing
}

fn deduplicate(mut suite: SuiteRun) -> SuiteRun {
    // A fixture runs in each shard that needs it.
    merge_repeats(&mut suite.results, 0, TestResult::absorb_round);
    let selected: HashSet<_> = suite.results.iter().map(|(id, _)| id).collect();
    let unselected: IndexSet<_> =
        suite.unselected.iter().filter(|id| !selected.contains(id)).cloned().collect();
    suite.unselected = unselected.into_iter().collect();
    suite.warnings = IndexSet::<_>::from_iter(suite.warnings).into_iter().collect();
    suite
}
