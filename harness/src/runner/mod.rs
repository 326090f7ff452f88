//! Runs suites into a run directory: set-up, listing, selection, and then the tests in parallel.

mod adapters;
mod attempt;
mod cache_key;
mod context;
mod environment;
mod event_sink;
mod executor;
mod faults;
pub mod gpu;
mod gpu_memory;
mod health;
pub mod library;
mod listing;
mod log_checks;
mod node;
mod order;
mod overlap;
pub mod pack;
mod partition;
mod plan;
mod progress;
mod provenance;
mod request;
mod retries;
mod schedule;
mod scratch;
mod selection;
mod session;
mod settings;
mod setup;
mod source;
mod tasks;
mod timings;
mod trial;

use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::Utc;

pub use adapters::oldest_supported;
pub use environment::Environment;
pub use listing::TestList;
pub use node::Node;
pub use pack::pack;
pub use progress::Progress;
pub use session::TEST_GPUS;
pub use settings::Settings;
pub use setup::Setup;
pub use trial::TrialRun;

use crate::config::Config;
use crate::config::request::Request;
use crate::files::display_path;
use crate::store::history::History;
use crate::store::junit::{JUNIT, write_junit};
use crate::store::recent;
use crate::store::record::{self, Event, PlannedSuite, Start};
use crate::supervisor::{self, cancel};
use context::Context;
use event_sink::EventSink;
use harness_triage::error::{At, Error, Result};
use harness_triage::evaluate::Expectations;
use harness_triage::model::{
    Gap, GapKind, INJECT, LeftOut, Outcome, Run, SHUFFLE, TestId, TestResult, defining_facts,
};
use pack::Pack;
use plan::{RunPlan, SuitePlan};
use provenance::Provenance;
use scratch::Scratch;
use selection::Selected;
use timings::Timings;

/// Why there is no run to judge.
pub enum RunError {
    /// The input is unusable.
    Refused(Error),
    /// The node failed, as with a full disk.
    Broken(Error),
}

/// A request whose input has been checked.
pub struct Prepared<'a> {
    config: &'a Config,
    request: &'a Request,
    expectations: &'a Expectations<'a>,
    selected: Selected<'a>,
    pack: Option<Pack>,
    /// From `--timings`. Empty without that option.
    timings: Timings,
    provenance: Provenance<'a>,
}

/// Creates a run directory: `out`, which must be new or empty, or else one under `parent`.
pub fn new_dir(out: Option<&Path>, parent: &Path) -> Result<PathBuf> {
    let name = format!("{}-{}", Utc::now().format("%Y%m%d-%H%M%S"), std::process::id());
    let dir = out.map_or_else(|| parent.join(name), Path::to_owned);
    std::fs::create_dir_all(&dir).at(&dir)?;
    if dir.read_dir().at(&dir)?.next().is_some() {
        let is_run = dir.join(record::FILE).exists();
        let other = if is_run { ", or finish its run with `run --resume`" } else { "" };
        bail!(Usage, "{} is not empty; give --out a new directory{other}", dir.display());
    }
    dir.canonicalize().at(&dir)
}

impl<'a> Prepared<'a> {
    pub fn new(
        config: &'a Config,
        request: &'a Request,
        expectations: &'a Expectations<'a>,
    ) -> Result<Self> {
        let selection = &request.selection;
        let pack = selection.prebuilt.as_deref().map(Pack::open).transpose()?;
        Ok(Self {
            provenance: Provenance::new(config, request, pack.as_ref())?,
            config,
            request,
            expectations,
            selected: Selected::new(config, selection, expectations)?,
            pack,
            timings: selection.timings.as_deref().map_or(Ok(Timings::default()), Timings::read)?,
        })
    }

    fn context(&mut self, dir: &Path, deadline: Option<Duration>) -> Result<Context<'a>, RunError> {
        cancel::catch_signals().map_err(RunError::Broken)?;
        deadline.into_iter().for_each(cancel::after);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let scratch = Scratch::create(dir).map_err(RunError::Broken)?;
        let mut node = Node::inspect(dir.join("setup/gpus.log"));
        node.facts.extend(self.provenance.commit().map(|commit| ("commit".into(), commit.into())));
        node.facts.extend(self.request.order.seed().map(|seed| (SHUFFLE.into(), seed.to_string())));
        let faults = Vec::from_iter(self.request.selection.faults.iter().map(ToString::to_string));
        node.facts.extend((!faults.is_empty()).then(|| (INJECT.into(), faults.join(" "))));
        let jobs = self.request.jobs.or(self.config.jobs).map_or(cores, |jobs| jobs.get().into());
        if let Some(count) = self.request.selection.virtual_gpus {
            node.make_virtual(count.into(), scratch.preload());
        }
        Ok(Context {
            config: self.config,
            request: self.request,
            expectations: self.expectations,
            pack: self.pack.take(),
            provenance: self.provenance.clone(),
            dir: dir.to_owned(),
            node,
            scratch,
            sink: EventSink::new(if self.request.is_quiet {
                Progress::quiet()
            } else {
                Progress::new()
            }),
            partial_suites: Vec::new(),
            jobs: self.request.order.jobs().unwrap_or(jobs),
        })
    }

    pub fn list(mut self) -> Result<TestList, RunError> {
        let dir = new_dir(None, &self.config.cache.join("lists")).map_err(RunError::Broken)?;
        let mut context = self.context(&dir, None)?;
        let left_out = context.leave_out(&mut self.selected.variants);
        let plan = RunPlan::make(&context, &self.selected, &self.timings);
        plan.suites.iter().for_each(SuitePlan::release);
        cancel::check().unwrap_or_else(|error| context.sink.transient_problem(None, error));
        let mut events = context.sink.take_buffered();
        let skipped = || events.iter().filter_map(Event::unlisted_module).collect();
        self.selected.check_includes(&context, &plan.suites, skipped);
        events.extend(context.sink.take_buffered());
        context.sink.progress.clear();
        let list = TestList::new(&plan, left_out, events);
        // A gap may name a log in the directory.
        if list.gaps.is_empty() {
            let _ = std::fs::remove_dir_all(&dir);
        }
        Ok(list)
    }

    pub fn start(
        mut self,
        dir: &Path,
        deadline: Option<Duration>,
        history: Option<&History>,
    ) -> Result<Run, RunError> {
        let mut context = self.context(dir, deadline)?;
        let record = record::Writer::create(dir).map_err(RunError::Broken)?;
        let left_out = context.leave_out(&mut self.selected.variants);
        context.sink.open(record, Event::Start(self.header(&context, left_out)));
        // A mistyped name must not take the place of the latest run.
        let may_be_empty = self.request.selection.is_narrowed();
        if !may_be_empty {
            recent::remember(self.config, dir);
        }
        let plan = RunPlan::make(&context, &self.selected, &self.timings);
        if may_be_empty && plan.suites.iter().any(|suite| suite.chosen.contains(&true)) {
            recent::remember(self.config, dir);
        }
        self.execute(&context, plan, history)
    }

    /// `record` is the open record of `earlier`, in `dir`.
    pub fn resume(
        mut self,
        (dir, record, earlier): (&Path, record::Writer, &Run),
        deadline: Option<Duration>,
        history: Option<&History>,
    ) -> Result<Run, RunError> {
        let mut context = self.context(dir, deadline)?;
        cancel::check().map_err(RunError::Broken)?;
        let refuse = |why: String| Err(RunError::Refused(plan::not_resumable(earlier, &why)));
        if let Err(error) = self.provenance.check_resume(earlier) {
            return refuse(error.to_string());
        }
        let facts = context.facts();
        for fact in defining_facts() {
            let [was, is] = [&earlier.facts, &facts].map(|facts| facts.get(fact));
            if was != is {
                let [was, is] = [was, is].map(|value| value.map_or("none", String::as_str));
                return refuse(format!("its {fact} was {was}, and is now {is}"));
            }
        }
        let labels: Vec<_> = earlier.suites.iter().filter_map(|suite| suite.label()).collect();
        self.selected.variants.retain(|variant| labels.contains(&variant.label));
        if self.selected.variants.len() < labels.len() {
            return refuse("the config no longer selects all its suites".into());
        }
        context.set_variants(&self.selected.variants);
        let mut plan = RunPlan::make(&context, &self.selected, &self.timings);
        plan.resume_from(earlier).map_err(RunError::Refused)?;
        // The old JUnit report would lack the resumed tests.
        let _ = std::fs::remove_file(dir.join(JUNIT));
        context.sink.open(record, Event::Resume { time: Utc::now() });
        self.execute(&context, plan, history)
    }

    fn execute(
        &self,
        context: &Context,
        plan: RunPlan,
        history: Option<&History>,
    ) -> Result<Run, RunError> {
        plan.record(context);
        self.selected.check_includes(context, &plan.suites, || unlisted_modules(&context.dir));
        // The history only orders tests, so a run can do without it.
        let load = |history| Timings::from_history(history, &self.selected.variants).ok();
        let from_history = history.filter(|_| !self.timings.is_given()).and_then(load);
        executor::run(
            context,
            &plan.suites,
            from_history.as_ref().unwrap_or(&self.timings),
            history,
        );
        let tested = plan.suites.iter().filter(|suite| suite.to_start().next().is_some());
        tested.for_each(|suite| suite.session.verify_library());
        faults::verify(context);
        let sink = &context.sink;
        if let Some(variant) = self.selected.variants.first() {
            self.provenance.report(sink, &variant.label, &plan);
        }
        for lost in plan.reservations.iter().filter_map(|reservation| reservation.check().err()) {
            sink.problem(None, lost);
        }
        self.record_missing_reruns(context, &plan);
        drop(plan);

        for survivor in supervisor::survivors() {
            sink.problem(None, error!(Runner, "{survivor} could not be killed"));
        }
        match cancel::check() {
            Err(error) => sink.transient_problem(None, error),
            Ok(()) => sink.write(Event::End { time: Utc::now() }),
        }
        sink.progress.clear();
        let with_cause = |error: Error| RunError::Broken(cancel::check().err().unwrap_or(error));
        let mut run = record::read_dir(&context.dir).map_err(with_cause)?;
        // On a full disk, the reason for the cancellation could not be recorded.
        let is_recorded = run.problems.iter().any(|gap| gap.kind == GapKind::Cancelled);
        if !run.problems.is_empty() && !is_recorded {
            run.problems.extend(cancel::check().err().map(Gap::from));
        }
        if let Err(error) = write_junit(&run, &context.dir.join(JUNIT)) {
            sink.transient_problem(None, error.clone());
            run.problems.push(error.into());
        }
        sink.progress.line(&format!("The run is in {}", display_path(&context.dir)));
        Ok(run)
    }

    /// A suite that runs whole has no reliable listing, so only its results show a missing test.
    fn record_missing_reruns(&self, context: &Context, plan: &RunPlan) {
        let runs_whole =
            |suite: &&SuitePlan| suite.tests_where(true).any(|test| test.covers.is_some());
        let whole = plan.suites.iter().filter(runs_whole);
        let whole: Vec<_> = whole.map(|suite| suite.session.variant).collect();
        if whole.is_empty() || self.request.selection.rerun_failed.is_none() {
            return;
        }
        // A record that cannot be read is reported when the run is judged.
        let Ok(run) = record::read_dir(&context.dir) else { return };
        let not_run = TestResult::new(Outcome::NotRun, 0.0);
        for (suite, id) in self.selected.not_rerun(&whole, &run) {
            context.sink.result(suite, id, &not_run, Default::default());
            if cancel::reason().is_none() {
                let text = format!("{id} is to be rerun, and is not in the report");
                context.sink.transient_problem(Some(suite), GapKind::NotRun.gap(text));
            }
        }
    }

    fn header(&self, context: &Context, left_out: Vec<LeftOut>) -> Start {
        let Selected { scope, variants, .. } = &self.selected;
        let is_default = Config::default_path() == Some(&self.config.file);
        let mut options = self.request.selection.run_options();
        options.config = (!is_default).then(|| display_path(&self.config.file));
        options.scope = Some(scope.clone());
        let request = Request { edits: self.provenance.first_edits.hash(), ..self.request.clone() };
        let planned = variants.iter().map(|variant| PlannedSuite {
            name: variant.suite.name().into(),
            variant: variant.name.clone(),
            minimum: self.selected.minimum(variant),
        });
        Start {
            version: record::VERSION,
            time: Utc::now(),
            scope: scope.clone(),
            options: options.to_words(),
            facts: context.facts(),
            suites: planned.collect(),
            left_out,
            every_suite: context.partial_suites.is_empty(),
            shard: self.request.selection.shard,
            stage: self.provenance.stage.clone(),
            pack: context.pack.as_ref().and_then(|pack| pack.content.clone()),
            // JSON cannot hold a path that is not UTF-8.
            request: Some(Box::new(request)).filter(|request| serde_json::to_vec(request).is_ok()),
        }
    }
}

/// The modules that skipped themselves or failed to import in this run, each with its suite's label.
fn unlisted_modules(dir: &Path) -> Vec<(String, TestId)> {
    let mut modules = Vec::new();
    for suite in record::read_dir(dir).into_iter().flat_map(|run| run.suites) {
        let skipped = suite.results.iter().filter(|(_, TestResult { outcome, .. })| {
            outcome.is_skipped_module() || outcome.is_import_error()
        });
        modules.extend(skipped.map(|(id, _)| (suite.label().unwrap_or_default(), id.clone())));
    }
    modules
}
