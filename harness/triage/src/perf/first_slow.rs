//! Which of several libraries, in the order given, is the first slow one.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::model::{LIBRARY_FILE, PerfOutcome, SuiteRun};

#[derive(Serialize, JsonSchema)]
pub struct FirstSlow {
    pub suite: String,
    /// The first slow library's name, version and file.
    pub library: String,
    /// The latest earlier library that is not slower than the baseline.
    pub last_good: Option<String>,
    /// The earlier libraries whose results are inconclusive.
    pub undecided: Vec<String>,
}

fn describe(suite: &SuiteRun) -> String {
    let fact = |name: &str| suite.facts.get(name);
    match (fact("library"), fact("library_version"), fact(LIBRARY_FILE)) {
        (Some(name), Some(version), Some(file)) => format!("{name} {version} ({file})"),
        _ => suite.label().unwrap_or_default(),
    }
}

fn has(variants: &[&SuiteRun], finding: PerfOutcome) -> bool {
    let mut all = variants.iter().flat_map(|suite| suite.comparisons.values());
    all.any(|comparison| comparison.finding == finding)
}

pub fn first_slow<'a>(suites: impl Iterator<Item = &'a SuiteRun> + Clone) -> Vec<FirstSlow> {
    let measured = suites.clone().filter(|suite| !suite.comparisons.is_empty());
    let names: indexmap::IndexSet<_> = measured.filter_map(|suite| suite.name.as_ref()).collect();
    let of_suite = |name: &String| {
        // A matrix may run one library in several variants.
        let mut libraries = IndexMap::<_, Vec<_>>::new();
        for suite in suites.clone().filter(|suite| suite.name.as_ref() == Some(name)) {
            libraries.entry(describe(suite)).or_default().push(suite);
        }
        let slow = libraries.values().position(|variants| has(variants, PerfOutcome::Slower))?;
        let (undecided, good): (Vec<_>, Vec<_>) = libraries[..slow].iter().partition(|(_, all)| {
            let lacks_proof =
                |own: &&SuiteRun| own.comparisons.is_empty() || !own.problems.is_empty();
            has(all, PerfOutcome::Noisy) || all.iter().any(lacks_proof)
        });
        (libraries.len() > 1).then(|| FirstSlow {
            suite: name.clone(),
            library: libraries.keys()[slow].clone(),
            last_good: good.last().map(|(library, _)| (*library).clone()),
            undecided: undecided.iter().map(|(library, _)| (*library).clone()).collect(),
        })
    };
    names.into_iter().filter_map(of_suite).collect()
}
