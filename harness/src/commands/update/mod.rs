//! Works out the edits that bring a list in line with runs.

mod add;
mod categories;
mod edit;
mod evidence;
mod listed;
mod news;
mod retire;
mod tighten;
mod unused;

use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::Serialize;
use wildmatch::WildMatch;

pub use edit::Edit;
pub use news::{Alone, Before, NewFailure, VersionChange};

use crate::config::{Config, Suite, Variant};
use crate::files::display_path;
use crate::store::history::History;
use crate::store::list_file::StoredList;
use crate::store::lists::Lists;
use add::Additions;
use evidence::Evidence;
use harness_triage::error::Result;
use harness_triage::evaluate::{
    self, BaselineComparison, Reason, RenameCandidates, Status, TriagedTest,
};
use harness_triage::known::{Index, List, Rule, SuiteScope, key};
use harness_triage::model::{Run, SuiteRun, TestId};
use harness_triage::{shard, text::hint};
use listed::{ListedKey, Planner, tests_by_key};

pub struct Options {
    pub retire: Vec<String>,
    pub prune: bool,
    pub add: bool,
    pub category: Option<String>,
    pub narrow: bool,
    pub tighten: bool,
}

/// Serialised, it is the output of `--format json`.
#[derive(Serialize, JsonSchema)]
pub struct Update {
    pub version: u32,
    pub list: String,
    pub written: bool,
    /// The last run's regressions, and then its other failures that the list did not excuse.
    pub failures: Vec<NewFailure>,
    /// The number of edits with each `action`.
    pub totals: IndexMap<&'static str, usize>,
    /// The versions in which the last run differs from those before it.
    pub versions: Vec<VersionChange>,
    pub edits: Vec<Edit>,
    /// Edits that `--prune` or `--narrow` would make.
    pub proposals: Vec<Edit>,
    /// What was left as it is, and why.
    pub notes: Vec<String>,
    /// The last run, before and after the edits.
    pub effect: BaselineComparison,
    /// A unified diff.
    pub diff: String,
    #[serde(skip)]
    pub text: String,
}

/// The runs and settings from which an update is worked out.
pub struct UpdateInput<'a> {
    /// The runs of all arguments.
    pub runs: Vec<Run>,
    /// The index in `runs` at which each argument's runs end.
    ends: Vec<usize>,
    /// The suites that the list judges.
    scope: SuiteScope,
    /// The lists that judge the suites which were removed from `runs`.
    other_lists: IndexSet<String>,
    /// The variants of the config's matrices.
    variants: Vec<Variant<'a>>,
    /// A directory in the checkout that the list describes.
    checkout: PathBuf,
    /// A note for each run that is no evidence.
    left_out: Vec<String>,
}

impl<'a> UpdateInput<'a> {
    /// Prepares the runs of each argument for an update of the list at `list`.
    pub fn new(
        mut arguments: Vec<Vec<Run>>,
        list: &Path,
        config: Option<&'a Config>,
        history: Option<&History>,
    ) -> Result<Self> {
        let injected = Vec::from_iter(
            arguments
                .iter_mut()
                .flat_map(|runs| runs.extract_if(.., |run| run.has_injected_faults())),
        );
        let left_out = Vec::from_iter(injected.iter().map(|run| {
            format!("{} ran with --inject, and is no evidence for the list", run.source)
        }));
        if let Some(note) = left_out.first().filter(|_| arguments.iter().all(Vec::is_empty)) {
            bail!(Usage, "{note}");
        }
        // The shards of a run are one run, even if they are spread over several arguments.
        let mut shards = Vec::new();
        for (index, runs) in arguments.iter_mut().enumerate() {
            shards.extend(runs.extract_if(.., |run| run.shard.is_some()).map(|run| (index, run)));
        }
        let (joined, missing) = shard::into_runs(shards);
        if let Some(missing) = missing.first() {
            bail!(Usage, "{missing}");
        }
        joined.into_iter().for_each(|(index, run)| arguments[index].push(run));
        let (mut runs, mut ends) = (Vec::new(), Vec::new());
        for argument in arguments.into_iter().filter(|runs| !runs.is_empty()) {
            runs.extend(argument);
            ends.push(runs.len());
        }
        if let Some(history) = history {
            history.label(&mut runs)?;
            history.add_hidden_tests(&mut runs)?;
        }

        let lists = Lists::new(None, config);
        let scope = lists.scope_of(list);
        let is_other =
            |suite: &mut SuiteRun| suite.name.is_some() && !scope.has(suite.name.as_deref());
        let others = runs.iter_mut().flat_map(|run| run.suites.extract_if(.., is_other));
        let other_lists = others.map(|suite| display_path(lists.of_suite(suite.name.as_deref())));
        let other_lists = other_lists.collect();
        let variants = config.iter().flat_map(|config| &config.suites).flat_map(Suite::variants);
        let variants = variants.filter(|variant| variant.name.is_some()).collect();
        let checkout = config.map_or_else(|| list.with_file_name(""), |config| config.root.clone());
        Ok(Self { runs, ends, scope, other_lists, variants, checkout, left_out })
    }
}

pub fn plan(
    stored: &StoredList,
    input: &UpdateInput,
    history: Option<&History>,
    options: &Options,
    today: NaiveDate,
) -> Result<Update> {
    let name = stored.path.display().to_string();
    let list = List::parse(&stored.text, &name)?;
    let (by_key, index) = (list.by_key(), Index::new(&list.rules));
    let retired = keys_named(&options.retire, &by_key, &name)?;
    let starts = std::iter::once(&0).chain(&input.ends);
    let arguments: Vec<_> =
        starts.zip(&input.ends).map(|(start, end)| &input.runs[*start..*end]).collect();
    let (last, earlier) = arguments.split_last().expect("at least one argument");
    let before = evaluate::classify(last, &list, today);
    let candidates = RenameCandidates::find(&before, &list);
    let is_listed = |id: &TestId| !index.rules_for(id).is_empty();
    let is_candidate =
        |id: &TestId| candidates.as_ref().is_some_and(|candidates| candidates.includes(id));
    let unexpected: HashSet<_> = before.with(Status::Unexpected).map(|test| test.id).collect();
    let files =
        before.with(Status::Unexpected).filter(|test| test.result.outcome.is_import_error());
    let files: Vec<_> = files.map(|test| test.id).collect();
    let is_wanted = |id: &TestId| {
        is_candidate(id)
            || unexpected.contains(id)
            || files.iter().any(|file| id.is_in_module(file))
    };
    let evidence = Evidence::gather(input, &arguments, history, &is_listed, is_wanted)?;

    // For each stale key, whether it is stale in runs of the checkout's code.
    let mut stale: HashMap<&str, bool> = HashMap::default();
    // Check each argument alone, and then all together for entries that name several platforms.
    let others = earlier.iter().copied().chain((!earlier.is_empty()).then_some(&input.runs[..]));
    let others = others.map(|runs| (runs, evaluate::classify(runs, &list, today).stale));
    for (runs, keys) in std::iter::once((*last, before.stale.clone())).chain(others) {
        let in_checkout = evidence.are_of_checkout(runs);
        keys.into_iter().for_each(|key| *stale.entry(key).or_default() |= in_checkout);
    }
    let renames =
        candidates.map(|candidates| candidates.decide(&evidence.past)).unwrap_or_default();
    let renames: HashMap<_, _> =
        renames.iter().map(|rename| (rename.from.as_str(), rename)).collect();
    let tests = tests_by_key(&evidence, &index);
    let mut plan = Planner {
        evidence: &evidence,
        variants: &input.variants,
        rules_for: &|id| index.rules_for(id).into_iter().map(|rule| &list.rules[rule]).collect(),
        options,
        edits: Vec::new(),
        proposals: Vec::new(),
        notes: input.left_out.clone(),
    };
    for (key, rules) in &by_key {
        let listed = ListedKey { key, rules, tests: tests.get(key).map_or(&[], Vec::as_slice) };
        if retired.contains(key) {
            plan.retire_on_request(&listed);
            continue;
        }
        let rename = renames.get(key).copied();
        let settled =
            stale.get(*key).map(|in_checkout| plan.settle_stale(&listed, *in_checkout, rename));
        if settled.transpose()? != Some(true) {
            plan.check_passes(&listed)?;
        }
    }
    let Planner { mut edits, proposals, mut notes, .. } = plan;
    let mut settled = edit::apply(&stored.text, &list, edits.clone(), false)?;
    // A failure that a rename explains is not news, and one of a retired entry is.
    let remaining = evaluate::classify(last, &settled.list, today);
    let is_hidden_regression = |test: &TriagedTest| news::is_hidden_regression(test, &evidence);
    let is_news =
        |test: &TriagedTest| test.status == Status::Unexpected || is_hidden_regression(test);
    let news: Vec<_> = (remaining.tests.iter().enumerate())
        .filter(|(_, test)| is_news(test))
        .map(|(at, test)| (at, test.rule.map(Reason::from)))
        .collect();
    if options.tighten {
        let (tightened, untouched) = tighten::plan(&settled, &evidence);
        edits.extend(tightened);
        notes.extend(untouched);
        settled = edit::apply(&stored.text, &list, edits.clone(), false)?;
    }
    if options.add {
        let category = options.category.as_deref();
        let doubtful_keys =
            news.iter().filter_map(|(_, entry)| Some(&*entry.as_ref()?.key)).collect();
        let additions =
            Additions { list: &settled.list, today, category, doubtful_keys, evidence: &evidence };
        let (added, not_added) = additions.for_runs(last);
        edits.extend(added);
        notes.extend(not_added);
    }
    let edited = edit::apply(&stored.text, &list, edits, options.prune)?;
    notes.extend(edited.notes);
    notes.extend(warnings(&arguments));
    notes.extend(evidence.git_error.iter().map(|error| {
        format!(
            "Passes on commits are ignored, because git cannot list the checkout's commits: {error}"
        )
    }));
    for other in &input.other_lists {
        notes.push(format!("other suites are judged by {other}; update it with --known"));
    }
    let after = evaluate::classify(last, &edited.list, today);
    let describe = |(at, bare_entry): (usize, _)| {
        Some(NewFailure { bare_entry, ..NewFailure::of(&after.tests[at], &evidence)? })
    };
    let mut failures: Vec<_> = news.into_iter().filter_map(describe).collect();
    failures.sort_by_key(|failure| (failure.before, failure.is_flaky));
    let mut totals = IndexMap::new();
    edited.edits.iter().for_each(|edit| *totals.entry(edit.action.name()).or_default() += 1);
    let old_text = if stored.exists() || edited.edits.is_empty() { &stored.text } else { "" };
    let diff = similar::TextDiff::configure()
        .timeout(std::time::Duration::from_secs(2))
        .diff_lines(old_text, &edited.text);
    Ok(Update {
        version: 1,
        written: false,
        versions: news::version_changes(&evidence, &failures),
        failures,
        totals,
        effect: BaselineComparison::new(("before", &before), ("after", &after)),
        diff: diff.unified_diff().header(&name, &name).to_string(),
        list: name,
        edits: edited.edits,
        proposals,
        notes,
        text: edited.text.clone(),
    })
}

/// The keys that the values of `--retire` name: a key itself, or else a pattern for keys.
fn keys_named<'a>(
    wanted: &[String],
    keys: &IndexMap<&'a str, &[Rule]>,
    list: &str,
) -> Result<HashSet<&'a str>> {
    let mut named = HashSet::default();
    for text in wanted {
        let pattern = WildMatch::new(text);
        let matches = |key: &&str| {
            let (bare, parameters) = key.split_at(key::bare_name(key).len());
            let mut forms = key::trailing_parts(bare)
                .flat_map(|form| [form.to_owned(), [form, parameters].concat()]);
            forms.any(|form| pattern.matches(&form)) || pattern.matches(key)
        };
        let found = match keys.get_key_value(&**text) {
            Some((key, _)) => vec![*key],
            None if text.contains(['*', '?']) => keys.keys().copied().filter(matches).collect(),
            None => Vec::new(),
        };
        if found.is_empty() {
            bail!(Usage, "{list} has no key {text:?}{}", hint(text, keys.keys().copied()));
        }
        named.extend(found);
    }
    Ok(named)
}

fn warnings(arguments: &[&[Run]]) -> Vec<String> {
    let problems = arguments.iter().copied().flatten().flat_map(|run| &run.problems);
    let mut warnings: Vec<_> =
        problems.map(|gap| format!("Its passes do not count: {}", gap.message)).collect();
    let suites = arguments.last().into_iter().copied().flatten().flat_map(|run| &run.suites);
    let errors = suites
        .flat_map(SuiteRun::hiding_unknown_tests)
        .filter(|(_, result)| result.outcome.is_import_error());
    warnings.extend(errors.map(|(file, _)| {
        format!("No key of its suite is renamed or pruned: {file} cannot be imported, and the history has no complete run with its tests")
    }));
    let times = arguments.iter().filter_map(|runs| runs.iter().filter_map(|run| run.time).max());
    let unsorted = "The runs must be given oldest first, but their timestamps are in another order";
    warnings.extend((!times.is_sorted()).then(|| unsorted.into()));
    warnings
}
