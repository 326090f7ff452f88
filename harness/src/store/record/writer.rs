//! Adds events to a record.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::Utc;

use super::{Event, FILE, PlannedSuite, ResultEvent, Start, VERSION};
use crate::files::display_path;
use crate::store::junit;
use crate::store::lock::{Access, Holder, LEASE, Lock};
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Gap, Outcome, Producer, Run};

pub struct Writer {
    path: PathBuf,
    file: File,
    lock: Lock,
    first_error: Option<Error>,
}

impl Writer {
    pub fn create(dir: &Path) -> Result<Self> {
        Self::open(dir, File::options().create_new(true).append(true))
    }

    /// Drops a last line that a kill or a full disk cut short.
    pub fn reopen(dir: &Path) -> Result<Self> {
        let writer = Self::open(dir, File::options().read(true).append(true))?;
        let (mut lines, mut line, mut whole) = (BufReader::new(&writer.file), Vec::new(), 0);
        while lines.read_until(b'\n', &mut line).at(&writer.path)? > 0 && line.ends_with(b"\n") {
            whole += std::mem::take(&mut line).len() as u64;
        }
        writer.file.set_len(whole).at(&writer.path)?;
        Ok(writer)
    }

    fn open(dir: &Path, options: &std::fs::OpenOptions) -> Result<Self> {
        let path = PathBuf::from(display_path(&dir.join(FILE)));
        // A job that is requeued on another node must wait for its killed process's lock to expire.
        let may_be_dead = |holder: &Holder, waited| {
            waited < Duration::from_secs(1) + if holder.is_local { Duration::ZERO } else { LEASE }
        };
        let lock = match Lock::acquire(&path, Access::Exclusive, may_be_dead) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(format!("another harness is still writing this run; {error}"))
                    .at(&path);
            }
            lock => lock.at(&path)?,
        };
        Ok(Self { file: options.open(&path).at(&path)?, lock, path, first_error: None })
    }

    /// After a failed write nothing more is written, so the record never looks complete.
    pub fn write(&mut self, event: &Event) -> Result<()> {
        if self.first_error.is_none() {
            let mut line = serde_json::to_vec(event).expect("events have only text keys");
            line.push(b'\n');
            let failed =
                |why| error!(Io, "{} cannot be written: {why}", self.path.display()).caused_by(why);
            self.first_error =
                self.lock.check().and_then(|()| self.file.write_all(&line)).map_err(failed).err();
        }
        self.first_error.clone().map_or(Ok(()), Err)
    }
}

/// Adds gaps, each with its suite's label, to the finished run in `dir`. `run` has them already.
pub fn append_gaps(run: &Run, dir: &Path, gaps: Vec<(String, Gap)>) -> Result<()> {
    if gaps.is_empty() {
        return Ok(());
    }
    let xml = dir.join(junit::JUNIT);
    // The old XML would replay as a pass if the writes below fail.
    let _ = std::fs::remove_file(&xml);
    let mut writer = Writer::reopen(dir)?;
    for (suite, gap) in gaps {
        writer.write(&Event::problem(Some(&suite), gap, false))?;
    }
    writer.write(&Event::End { time: Utc::now() })?;
    junit::write_junit(run, &xml)
}

/// Writes the record of a run that is in memory.
pub fn write_run(run: &Run, dir: &Path) -> Result<()> {
    let mut writer = Writer::create(dir)?;
    let options = run.suites.iter().find_map(|suite| match &suite.producer {
        Producer::Harness { options } => Some(options.to_words()),
        _ => None,
    });
    let planned = run.suites.iter().map(|suite| PlannedSuite {
        name: suite.name.clone().unwrap_or_default(),
        variant: suite.variant().map(str::to_owned),
        minimum: suite.minimum,
    });
    writer.write(&Event::Start(Start {
        version: VERSION,
        time: run.time.unwrap_or_else(Utc::now),
        scope: run.scope.clone().unwrap_or_default(),
        options: options.unwrap_or_default(),
        facts: Default::default(),
        suites: planned.collect(),
        left_out: run.left_out.clone(),
        every_suite: run.has_every_suite,
        shard: None,
        stage: run.stage.clone(),
        pack: None,
        request: None,
    }))?;
    let problem = |suite: Option<&str>, gap: &Gap| Event::problem(suite, gap.clone(), false);
    for part in &run.suites {
        let suite = || part.label().unwrap_or_default();
        writer.write(&Event::Facts { suite: suite(), facts: part.facts.clone() })?;
        writer.write(&Event::Listing {
            suite: suite(),
            selected: part.tests().cloned().collect(),
            unselected: part.unselected.clone(),
            complete: part.fully_listed,
            fingerprint: part.fingerprint.clone(),
        })?;
        for (id, result) in
            part.results.iter().filter(|(_, result)| result.outcome != Outcome::NotRun)
        {
            let detail = part.details.get(id).cloned().unwrap_or_default();
            writer.write(&Event::Result(ResultEvent::new(&suite(), id, result, detail)))?;
        }
        for (id, comparison) in part.comparisons.clone() {
            writer.write(&Event::Comparison { suite: suite(), id, comparison })?;
        }
        for text in &part.warnings {
            writer.write(&Event::Warning { suite: suite(), text: text.clone() })?;
        }
        part.problems.iter().try_for_each(|gap| writer.write(&problem(Some(&suite()), gap)))?;
    }
    run.problems.iter().try_for_each(|gap| writer.write(&problem(None, gap)))?;
    writer.write(&Event::End { time: Utc::now() })
}
