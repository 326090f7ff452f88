//! Turns a record of any version into a run.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use foldhash::HashSet;
use indexmap::IndexMap;

use super::{Event, FILE, PlannedSuite, ResultEvent, Start, VERSION};
use crate::config::request::Request;
use crate::files::display_path;
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{
    self, Comparison, Gap, GapKind, Outcome, PerfOutcome, Producer, Results, Run, RunOptions,
    SuiteRun, TestId, TestResult, merge_repeats,
};

pub fn read_dir(dir: &Path) -> Result<Run> {
    let path = dir.join(FILE);
    let run = read(std::fs::File::open(&path).at(&path)?, &path)?;
    Ok(Run { source: display_path(dir), ..run })
}

/// What the run in `dir` was asked to do.
pub fn read_request(dir: &Path) -> Result<Request> {
    let (path, mut line) = (dir.join(FILE), Vec::new());
    BufReader::new(std::fs::File::open(&path).at(&path)?).read_until(b'\n', &mut line).at(&path)?;
    match serde_json::from_slice(&harness_triage::secrets::mask_in_json(&line)) {
        Ok(Event::Start(Start { request: Some(request), .. })) => Ok(*request),
        _ => Err("this run cannot be resumed: it is merged, or an earlier harness wrote it")
            .at(display_path(dir).as_ref()),
    }
}

pub fn read(input: impl Read, path: &Path) -> Result<Run> {
    let mut state = RunState::default();
    let mut lines = BufReader::new(input).split(b'\n').peekable();
    let mut number = 0;
    while let Some(line) = lines.next() {
        if line.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof) {
            state.ended = false;
            break;
        }
        let line = line.at(path)?;
        number += 1;
        let invalid = |why: Error| error!(InvalidData, "{}:{number}: {why}", path.display());
        if number == 1 {
            check_version(&line).map_err(invalid)?;
        }
        match serde_json::from_slice(&harness_triage::secrets::mask_in_json(&line)) {
            Ok(event) => state.apply(event).map_err(invalid)?,
            Err(error) if error.is_eof() && lines.peek().is_none() => state.ended = false,
            Err(error) => return Err(invalid(error!(InvalidData, "{error}")).caused_by(error)),
        }
    }
    Ok(state.finish())
}

fn check_version(first_line: &[u8]) -> Result<()> {
    let header: serde_json::Value = serde_json::from_slice(first_line).unwrap_or_default();
    if let Some(version) = header["version"].as_u64().filter(|version| *version > VERSION.into()) {
        bail!(InvalidData, "this record is of version {version}; it needs a newer harness");
    }
    Ok(())
}

#[derive(Default)]
struct RunState {
    run: Run,
    /// By label.
    suites: IndexMap<String, SuiteState>,
    temporary_problems: Vec<Gap>,
    edited: indexmap::IndexSet<String>,
    is_resumed: bool,
    ended: bool,
}

#[derive(Default)]
struct SuiteState {
    suite: SuiteRun,
    listed: Vec<TestId>,
    /// The failures of tests that have no result yet.
    attempts: IndexMap<TestId, TestResult>,
    temporary_problems: Vec<Gap>,
}

impl SuiteState {
    fn take_result(&mut self, event: ResultEvent) -> (TestId, TestResult) {
        let ResultEvent { id, outcome, seconds, output_bytes, detail, .. } = event;
        if detail != Default::default() {
            self.suite.details.insert(id.clone(), detail);
        }
        (id, TestResult { outcome, seconds, output_bytes })
    }

    /// Orders the tests as in the listing, and not by when they finished.
    fn finish(mut self) -> SuiteRun {
        let unreached = |id| (id, TestResult::new(Outcome::NotRun, 0.0));
        let mut results: Results = self.listed.into_iter().map(unreached).collect();
        results.extend(self.suite.results.into_iter().chain(self.attempts));
        merge_repeats(&mut results, 0, TestResult::absorb_round);
        self.suite.problems.extend(self.temporary_problems);
        let is_parallel = self.suite.details.values().filter_map(|test| test.concurrent).max();
        SuiteRun { results, is_parallel, ..self.suite }
    }
}

impl RunState {
    fn state_of(&mut self, label: &str) -> Result<&mut SuiteState> {
        let unknown = || error!(InvalidData, "the run has no suite {label:?}");
        self.suites.get_mut(label).ok_or_else(unknown)
    }

    fn start(&mut self, start: Start) {
        let (time, options, facts) =
            (start.time, RunOptions::from_words(&start.options), &start.facts);
        for PlannedSuite { name, variant, minimum } in start.suites {
            let label = model::label(&name, variant.as_deref());
            let mut suite = SuiteRun {
                name: Some(name),
                producer: Producer::Harness { options: options.clone() },
                facts: facts.clone(),
                date: Some(time.date_naive()),
                minimum,
                ..SuiteRun::default()
            };
            suite.facts.extend(variant.map(|variant| (model::VARIANT.to_owned(), variant)));
            self.suites.insert(label, SuiteState { suite, ..SuiteState::default() });
        }
        let is_pack_unknown = start.pack.is_none()
            && start.facts.contains_key("prebuilt")
            && options.prebuilt.is_some();
        self.run = Run {
            id: Some(time.to_rfc3339()),
            time: Some(time),
            scope: Some(start.scope),
            shard: start.shard,
            stage: start.stage,
            edits: start.request.and_then(|request| request.edits),
            facts: start.facts,
            left_out: start.left_out,
            has_every_suite: start.every_suite,
            ..Run::default()
        };
        if is_pack_unknown {
            self.clear_stage_content();
        }
    }

    /// Clears the stage's content hash, so that it matches no checkout and the gate rejects the
    /// run.
    fn clear_stage_content(&mut self) {
        self.run.stage.iter_mut().for_each(|stage| stage.content.clear());
    }

    fn apply(&mut self, event: Event) -> Result<()> {
        self.ended = matches!(event, Event::End { .. });
        match event {
            Event::Start(_) if self.run.id.is_some() => {
                bail!(InvalidData, "a second run starts here")
            }
            Event::Start(start) => self.start(start),
            Event::Facts { suite, facts } => self.state_of(&suite)?.suite.facts.extend(facts),
            Event::Listing { suite, selected, unselected, complete, fingerprint } => {
                let SuiteState { suite, listed, .. } = self.state_of(&suite)?;
                // A resume forgets no listed test, unless it leaves that one out by name.
                let left_out = HashSet::from_iter(&unselected);
                listed.retain(|id| !left_out.contains(id));
                (suite.unselected, suite.fully_listed) = (unselected, complete);
                suite.fingerprint = fingerprint.or(suite.fingerprint.take());
                listed.extend(selected);
            }
            Event::Plan { digest } => self.run.plan = Some(digest),
            Event::Attempt(event) => {
                let state = self.state_of(&event.suite)?;
                let (id, result) = state.take_result(event);
                let so_far = state.attempts.entry(id);
                so_far.and_modify(|first| first.absorb_round(result.clone())).or_insert(result);
            }
            Event::Result(event) => {
                let state = self.state_of(&event.suite)?;
                let (id, result) = state.take_result(event);
                state.attempts.swap_remove(&id);
                state.suite.results.push((id, result));
            }
            Event::Comparison { suite, id, comparison } => {
                let comparisons = &mut self.state_of(&suite)?.suite.comparisons;
                // As with results, a later pass does not replace a failure.
                let is_slower = |first: &Comparison| first.finding == PerfOutcome::Slower;
                if !comparisons.get(&id).is_some_and(is_slower) {
                    comparisons.insert(id, comparison);
                }
            }
            Event::Void { suite, tests } => {
                let (state, void) = (self.state_of(&suite)?, HashSet::from_iter(&tests));
                state.suite.results.retain(|(id, _)| !void.contains(id));
                state.attempts.retain(|id, _| !void.contains(id));
                state.suite.comparisons.retain(|id, _| !void.contains(id));
                state.listed.extend(tests);
            }
            Event::Problem { suite, kind, text, temporary } => {
                match (suite, temporary, kind.gap(text)) {
                    (Some(suite), true, gap) => self.state_of(&suite)?.temporary_problems.push(gap),
                    (Some(suite), false, gap) => self.state_of(&suite)?.suite.problems.push(gap),
                    (None, true, gap) => self.temporary_problems.push(gap),
                    (None, false, gap) => self.run.problems.push(gap),
                }
            }
            Event::Warning { suite, text } => self.state_of(&suite)?.suite.warnings.push(text),
            Event::Edited { files } => self.edited.extend(files),
            Event::Resume { .. } => {
                self.is_resumed = true;
                self.temporary_problems.clear();
                for state in self.suites.values_mut() {
                    state.temporary_problems.clear();
                    state.suite.warnings.clear();
                    // Interrupted attempts become results, so that no later pass replaces them.
                    state.suite.results.extend(state.attempts.drain(..));
                }
            }
            Event::End { .. } => {}
        }
        Ok(())
    }

    fn report_edits(&mut self) {
        let files = Vec::from_iter(self.edited.drain(..)).join(", ");
        let text = |run| format!("tracked files changed during this {run}: {files}");
        self.clear_stage_content();
        if self.run.shard.is_some() || self.is_resumed {
            let text = text("run, so its parts tested different content");
            self.run.problems.push(GapKind::ContentMismatch.gap(text));
        } else if let Some((_, state)) = self.suites.first_mut() {
            let run =
                if self.run.stage.is_some() { "stage, so `gate` will not take it" } else { "run" };
            state.suite.warnings.push(text(run));
        }
    }

    fn finish(mut self) -> Run {
        if !self.edited.is_empty() {
            self.report_edits();
        }
        self.run.suites = self.suites.into_values().map(SuiteState::finish).collect();
        self.run.problems.extend(self.temporary_problems);
        if !self.ended {
            self.run.problems.push(GapKind::Unfinished.gap("the run was stopped before its end"));
        }
        self.run
    }
}
