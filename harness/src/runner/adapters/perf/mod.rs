//! A benchmark, run alternately on a baseline and on the suite's library. Each point is a test.

mod output;

use std::path::Path;
use std::sync::Arc;

use super::{Adapter, Capture, Listed, Listing, MAX_OUTPUT, record_listing};
use crate::config::Perf;
use crate::runner::attempt::Attempt;
use crate::runner::library::Library;
use crate::runner::session::Session;
use crate::store::record::Event;
use crate::supervisor::cancel;
use harness_triage::error::Result;
use harness_triage::model::{
    Comparison, Failure, GapKind, LIBRARY_FILE, Mode, Outcome, PerfOutcome, Results, TestId,
    TestResult,
};
use harness_triage::perf::{Samples, Times};
use harness_triage::text::counted;

struct Benchmark {
    baseline: Library,
    settings: Perf,
    /// The commands that one measurement of a library runs.
    commands: Vec<Vec<String>>,
    /// The program's name, if it is one of nccl-tests.
    program: Option<String>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let (context, settings) = (session.context, session.suite.perf.clone().unwrap_or_default());
    let written = settings.baseline.as_ref().map(|path| session.environment.expand(path));
    let path = context.request.selection.baseline.clone();
    let path =
        path.or(written.map(|path| context.config.resolve(path.as_ref()))).ok_or_else(|| {
            error!(Usage, "it has no baseline; give --baseline, or `baseline` in its [suite.perf]")
        })?;
    let (baseline, facts) = Library::open(session, &path, "baselines")?;
    let renamed =
        facts.into_iter().map(|(name, value)| (name.replace("library", "baseline"), value));
    session.add_facts(renamed.collect());

    let mut words = session.suite.runner_with_arguments();
    let file_names = || words.iter().filter_map(|word| Path::new(word).file_name()?.to_str());
    let is_nccl_test = |name: &&str| name.trim_end_matches("_mpi").ends_with("_perf");
    let program = file_names().find(is_nccl_test).map(str::to_owned);
    let has = |flag: &str| words.iter().any(|word| word.starts_with(flag));
    let adds_graphs = program.is_some() && !has("-G") && !has("--cudagraph");
    if file_names().any(|name| name == "comm-bench") && !has("--library") {
        words.extend(["--library".into(), format!("{{{LIBRARY_FILE}}}")]);
    }
    let usual = if adds_graphs { vec!["-G".into(), "10".into()] } else { Vec::new() };
    let graph_args =
        Some(settings.graph_args.clone().unwrap_or(usual)).filter(|all| !all.is_empty());
    let with_graphs = graph_args.map(|further| [words.clone(), further].concat());
    let commands = std::iter::once(words).chain(with_graphs).collect();
    let mut listed = Listed::whole_suite(session, Vec::new());
    listed.own.is_serial = true;
    let adapter = Box::new(Benchmark { baseline, settings, commands, program });
    Ok(Listing { tests: vec![listed], unselected: Vec::new(), is_complete: false, adapter })
}

fn add_times(times: &mut Times, output: &[u8], program: &str) -> Result<()> {
    if output.len() > MAX_OUTPUT {
        bail!(Runner, "it printed over {} MiB", MAX_OUTPUT >> 20);
    }
    for (point, time) in output::read(&String::from_utf8_lossy(output), program)? {
        if times.insert(point.clone(), time).is_some() {
            bail!(Runner, "the start for graph mode timed {} again", point.id());
        }
    }
    Ok(())
}

impl Benchmark {
    /// The inner error is the benchmark's own failure.
    fn measure(&self, attempt: &Attempt, library: &Library) -> Result<Result<Times, Arc<Failure>>> {
        let (session, mut times) = (attempt.session, Times::new());
        let mut environment = session.environment.clone();
        environment.add_late_placeholder(LIBRARY_FILE, library.file());
        for words in &self.commands {
            let watchers = (attempt.log_checks(), Capture::default());
            let mut process =
                attempt.start_on(Some(library), environment.command(words)?, watchers)?;
            let exit = process.wait(attempt.settings.limit)?;
            cancel::check()?;
            let outcome = match exit.code() {
                Some(0) => Outcome::Passed,
                _ => attempt.outcome_without_result(&exit, &process),
            };
            if let Outcome::Failed(failure) = attempt.conclude(&mut process, outcome).outcome {
                return Ok(Err(failure));
            }
            let (_, capture) = &process.watcher;
            let program = self.program.as_deref().unwrap_or(session.suite.name());
            let added = add_times(&mut times, &capture.0, program);
            added.map_err(|why| {
                process.explain(&format!("on {}, {why}", library.file().display()))
            })?;
        }
        Ok(Ok(times))
    }

    fn conclude(&self, session: &Session, comparisons: Vec<Comparison>) -> Results {
        let (sink, suite) = (&session.context.sink, &session.variant.label);
        let points = comparisons.iter().map(|comparison| comparison.point.id()).collect();
        // Without `is_whole`, another run may time other sizes.
        record_listing(session, points, self.settings.is_whole);
        for (mode, name) in [(Mode::Eager, "eager"), (Mode::Graph, "graph")] {
            if comparisons.iter().all(|comparison| comparison.point.mode != mode) {
                sink.warn(suite, format!("the benchmark timed nothing in {name} mode"));
            }
        }
        let noisy = comparisons.iter().filter(|point| point.finding == PerfOutcome::Noisy).count();
        if noisy > 0 {
            let (points, rounds) = (counted(noisy, "point"), self.settings.rounds);
            let advice = "quieten the machine, or raise the rounds or the tolerance";
            let text = format!("too much noise to judge {points} in {rounds} rounds; {advice}");
            sink.transient_problem(Some(suite), GapKind::NoisyBenchmark.gap(text));
        }
        let fact = |name: &str| session.own_facts.get(name).map_or("", String::as_str);
        let baseline = format!("{} {}", fact("baseline"), fact("baseline_version"));
        let result = |comparison: Comparison| {
            let (id, outcome) = (comparison.point.id(), comparison.outcome(&baseline));
            sink.write(Event::Comparison { suite: suite.clone(), id: id.clone(), comparison });
            (id, TestResult::new(outcome, 0.0))
        };
        comparisons.into_iter().map(result).collect()
    }
}

impl Adapter for Benchmark {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let (session, progress) = (attempt.session, &attempt.session.context.sink.progress);
        let candidate = session.library.as_ref().expect("the config demands one");
        let baseline_log = session.log("baseline");
        let on_baseline = Attempt { log: &baseline_log, ..*attempt };
        let (mut samples, tolerance) = (Samples::default(), self.settings.tolerance.0);
        let (label, most) = (&session.variant.label, self.settings.rounds);
        for round in 1..=most {
            progress.line(&format!("{label}: round {round} of at most {most}"));
            let sides = [(&on_baseline, &self.baseline), (attempt, candidate)];
            let mut times = [Times::new(), Times::new()];
            // The order alternates, so that drift favours neither library.
            let order = if round % 2 == 1 { [0, 1] } else { [1, 0] };
            for side in order {
                let (attempt, library) = sides[side];
                times[side] = match self.measure(attempt, library)? {
                    Ok(times) => times,
                    Err(failure) if side == 0 => {
                        let (message, text) = (&failure.message, &failure.text);
                        let end = harness_triage::text::last_lines(text, 10).join("\n");
                        bail!(Runner, "on the baseline, {message}\n{end}");
                    }
                    // The failure hides all the points, so no entry can excuse it.
                    Err(failure) => {
                        let failure = Failure { excusable: false, ..Arc::unwrap_or_clone(failure) };
                        let result = TestResult::new(Outcome::Failed(failure.into()), 0.0);
                        return Ok(vec![(TestId::outside_tests(), result)]);
                    }
                };
            }
            samples.add_round(times)?;
            if round == 1 {
                samples.check_enough(most)?;
                // Without this check, all rounds might compare one library with itself.
                for library in [&self.baseline, candidate] {
                    library.verify()?.then_some(()).ok_or_else(|| library.unused_error())?;
                }
            }
            if samples.is_settled(tolerance) {
                break;
            }
        }
        self.baseline.verify()?;
        Ok(self.conclude(session, samples.compare(tolerance)))
    }
}
