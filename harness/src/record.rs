//! A run folder's record: a line of JSON for each event, written as it happens. A run is judged
//! by reading its record back, so a killed run replays as far as it got.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};
use crate::model::{
    Facts, LeftOut, Outcome, Producer, Run, SuiteRun, TestId, TestResult, merge_repeats,
};

pub const FILE: &str = "record.jsonl";
pub const VERSION: u32 = 1;
/// The first bytes of a record.
pub const START: &[u8] = br#"{"event":"start""#;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[schemars(title = "Record line")]
pub enum Event {
    /// The first line.
    Start {
        version: u32,
        #[schemars(with = "String")]
        time: DateTime<Utc>,
        scope: String,
        /// The options that choose these suites again: config, scope and pack.
        #[serde(default)]
        options: Vec<String>,
        facts: Facts,
        /// The suites that are to run.
        suites: Vec<PlannedSuite>,
        left_out: Vec<LeftOut>,
        /// Whether those are all the suites of the config.
        every_suite: bool,
    },
    Facts {
        suite: String,
        facts: Facts,
    },
    /// The tests that are to run. With `complete`, the suite has none but these and `unselected`.
    Listing {
        suite: String,
        selected: Vec<TestId>,
        unselected: Vec<TestId>,
        complete: bool,
    },
    Result {
        suite: String,
        #[serde(flatten)]
        id: TestId,
        outcome: Outcome,
        seconds: f64,
        #[serde(default)]
        output_bytes: u64,
    },
    /// A reason why the suite's results are no proof.
    Problem {
        suite: String,
        text: String,
    },
    /// The last line of a run that was not stopped.
    End {
        #[schemars(with = "String")]
        time: DateTime<Utc>,
    },
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlannedSuite {
    pub name: String,
    pub minimum: usize,
}

pub struct Writer {
    path: PathBuf,
    file: File,
    first_error: Option<Error>,
}

impl Writer {
    pub fn create(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        Ok(Self { file: File::create_new(&path).at(&path)?, path, first_error: None })
    }

    /// After a failed write nothing more is written, so the record never looks whole.
    pub fn write(&mut self, event: &Event) {
        if self.first_error.is_none() {
            let mut line = serde_json::to_vec(event).expect("events have only text keys");
            line.push(b'\n');
            self.first_error = self.file.write_all(&line).at(&self.path).err();
        }
    }

    pub fn check(&self) -> Result<()> {
        self.first_error.clone().map_or(Ok(()), Err)
    }
}

pub fn read(input: impl Read, path: &Path) -> Result<Run> {
    let mut reading = Reading::default();
    let mut lines = BufReader::new(input).split(b'\n').peekable();
    let mut number = 0;
    while let Some(line) = lines.next() {
        if line.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof) {
            reading.ended = false;
            break;
        }
        let line = line.at(path)?;
        number += 1;
        let damaged = |why: String| Error(format!("{}:{number}: {why}", path.display()));
        if number == 1 {
            check_version(&line).map_err(damaged)?;
        }
        match serde_json::from_slice(&line) {
            Ok(event) => reading.apply(event).map_err(damaged)?,
            Err(error) if error.is_eof() && lines.peek().is_none() => reading.ended = false,
            Err(error) => return Err(damaged(error.to_string())),
        }
    }
    let Reading { mut run, listed, ended } = reading;
    for (index, id) in listed {
        run.suites[index].results.push((id, TestResult::new(Outcome::NotRun, 0.0)));
    }
    run.suites
        .iter_mut()
        .for_each(|suite| merge_repeats(&mut suite.results, 0, TestResult::absorb));
    if !ended {
        run.problems.push("the run was stopped before its end".to_owned());
    }
    Ok(run)
}

fn check_version(first_line: &[u8]) -> std::result::Result<(), String> {
    let header: serde_json::Value = serde_json::from_slice(first_line).unwrap_or_default();
    match header["version"].as_u64() {
        Some(version) if version > VERSION.into() => {
            Err(format!("this record is of version {version}; it needs a newer harness"))
        }
        _ => Ok(()),
    }
}

#[derive(Default)]
struct Reading {
    run: Run,
    listed: Vec<(usize, TestId)>,
    ended: bool,
}

impl Reading {
    fn suite(&mut self, name: &str) -> std::result::Result<(usize, &mut SuiteRun), String> {
        let mut suites = self.run.suites.iter_mut().enumerate();
        suites
            .find(|(_, suite)| suite.name.as_deref() == Some(name))
            .ok_or_else(|| format!("the run has no suite {name:?}"))
    }

    fn apply(&mut self, event: Event) -> std::result::Result<(), String> {
        self.ended = matches!(event, Event::End { .. });
        match event {
            Event::Start { .. } if !self.run.suites.is_empty() => {
                return Err("a second run starts here".into());
            }
            Event::Start { time, options, facts, suites, left_out, every_suite, .. } => {
                let start = |PlannedSuite { name, minimum }| SuiteRun {
                    name: Some(name),
                    producer: Producer::Harness { options: options.clone() },
                    facts: facts.clone(),
                    date: Some(time.date_naive()),
                    minimum,
                    ..SuiteRun::default()
                };
                let suites = suites.into_iter().map(start).collect();
                self.run = Run {
                    id: Some(time.to_rfc3339()),
                    time: Some(time),
                    suites,
                    left_out,
                    has_every_suite: every_suite,
                    ..Run::default()
                };
            }
            Event::Facts { suite, facts } => self.suite(&suite)?.1.facts.extend(facts),
            Event::Listing { suite, selected, unselected, complete } => {
                let (index, suite) = self.suite(&suite)?;
                (suite.unselected, suite.fully_listed) = (unselected, complete);
                self.listed.extend(selected.into_iter().map(|id| (index, id)));
            }
            Event::Result { suite, id, outcome, seconds, output_bytes } => self
                .suite(&suite)?
                .1
                .results
                .push((id, TestResult { outcome, seconds, output_bytes })),
            Event::Problem { suite, text } => self.suite(&suite)?.1.problems.push(text),
            Event::End { .. } => {}
        }
        Ok(())
    }
}
