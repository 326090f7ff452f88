//! The command line, and the exit codes.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use chrono::{NaiveDate, Utc};
use clap::{Args, Parser, Subcommand};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::known::{self, List, Severity};
use crate::model::Run;
use crate::render::{self, Format};
use crate::schemas::Schema;
use crate::triage::{self, Verdict};
use crate::{report, run, text};

const DEFAULT_LIST: &str = "known_failures.json";

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Passed = 0,
    Failed = 1,
    Unusable = 2,
    Incomplete = 3,
}

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Exit codes: 0 passed, 1 failed, 2 bad usage or input, 3 incomplete (no proof)"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run suites, write a run folder and judge it
    Run {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: run::Options,
        #[command(flatten)]
        judging: Judging,
    },
    /// Judge run folders and JUnit reports again, without running anything
    Replay {
        #[arg(required = true, value_name = "REPORT_OR_DIR")]
        paths: Vec<PathBuf>,
        /// The suite that raw reports came from
        #[arg(long, value_name = "NAME")]
        suite: Option<String>,
        #[command(flatten)]
        judging: Judging,
    },
    /// Check lists of known failures
    Lint {
        /// [default: the config's list, then known_failures.json]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Judge expiry as on this day
        #[arg(long, value_name = "YYYY-MM-DD")]
        as_of: Option<NaiveDate>,
    },
    /// Build what suites need, for `run --prebuilt` on a machine without cargo
    Pack {
        /// Where the binaries go
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[command(flatten)]
        selection: Selection,
    },
    /// Print the JSON Schema of a format
    Schema { format: Schema },
}

#[derive(Args)]
struct Selection {
    /// Take the suites of this scope
    #[arg(long, value_name = "NAME", default_value = "smoke")]
    scope: String,
    /// [default: harness.toml, then ci/harness.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
struct Judging {
    /// The list of known failures [default: the config's, then known_failures.json]
    #[arg(long, value_name = "FILE")]
    known: Option<PathBuf>,
    /// Add or replace a fact of the run
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    facts: Vec<(String, String)>,
    /// Judge expiry as on this day, not the run's
    #[arg(long, value_name = "YYYY-MM-DD")]
    as_of: Option<NaiveDate>,
    /// The form of the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

fn parse_fact(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    let exit =
        execute(Cli::parse().command).unwrap_or_else(|error| complain(&error, Exit::Unusable));
    ExitCode::from(exit as u8)
}

fn complain(error: &Error, exit: Exit) -> Exit {
    let _ = writeln!(std::io::stderr(), "error: {}", text::printable_lines(&error.0));
    exit
}

fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Run { selection, options, judging } => {
            let config = Config::load(selection.config.as_deref())?;
            let list = load_list(judging.known.clone().or(config.known.clone()))?;
            let prepared = run::prepare(&config, &selection.scope, &options)?;
            match prepared.execute(&judging.facts) {
                Ok(run) => judge(vec![run], &list, &judging),
                Err(error) => Ok(complain(&error, Exit::Incomplete)),
            }
        }
        Command::Replay { paths, suite, judging } => {
            let list = load_list(
                judging.known.clone().map_or_else(configured_list, |path| Ok(Some(path)))?,
            )?;
            let mut runs = Vec::new();
            for path in &paths {
                runs.extend(report::load(path)?);
            }
            for raw in
                runs.iter_mut().flat_map(|run| &mut run.suites).filter(|suite| suite.name.is_none())
            {
                raw.name.clone_from(&suite);
            }
            judge(runs, &list, &judging)
        }
        Command::Lint { mut files, as_of } => {
            if files.is_empty() {
                files.push(configured_list()?.unwrap_or(DEFAULT_LIST.into()));
            }
            lint(&files, as_of.unwrap_or_else(today))
        }
        Command::Pack { folder, selection } => {
            let config = Config::load(selection.config.as_deref())?;
            let suites = config.suites_in(&selection.scope)?;
            Ok(run::pack(&config, &suites, &folder)
                .map_or_else(|error| complain(&error, Exit::Incomplete), |()| Exit::Passed))
        }
        Command::Schema { format } => {
            print(|out| writeln!(out, "{:#}", format.generate())).map(|()| Exit::Passed)
        }
    }
}

fn today() -> NaiveDate {
    Utc::now().date_naive()
}

fn configured_list() -> Result<Option<PathBuf>> {
    Config::default_place().map_or(Ok(None), |path| Ok(Config::load(Some(path))?.known))
}

/// Without any list, no failure is known.
fn load_list(named: Option<PathBuf>) -> Result<List> {
    let path = named.or_else(|| Path::new(DEFAULT_LIST).exists().then(|| DEFAULT_LIST.into()));
    path.map_or_else(|| Ok(List::default()), |path| List::load(&path))
}

fn judge(mut runs: Vec<Run>, list: &List, judging: &Judging) -> Result<Exit> {
    for suite in runs.iter_mut().flat_map(|run| &mut run.suites) {
        suite.facts.extend(judging.facts.iter().cloned());
        suite.date = judging.as_of.or(suite.date);
    }
    let judgement = triage::judge(&runs, list, today());
    print(|out| render::print(out, &judgement, judging.format))?;
    Ok(match judgement.verdict {
        Verdict::Passed => Exit::Passed,
        Verdict::Failed => Exit::Failed,
        Verdict::Incomplete => Exit::Incomplete,
    })
}

fn lint(files: &[PathBuf], today: NaiveDate) -> Result<Exit> {
    let texts = files.iter().map(|file| text::read(file)).collect::<Result<Vec<_>>>()?;
    let mut exit = Exit::Passed;
    for (file, source) in files.iter().zip(&texts) {
        let (_, findings) = known::lint(source, Some(today));
        let mut lines: Vec<_> = findings.iter().map(|finding| finding.show(file)).collect();
        match findings.iter().all(|finding| finding.severity == Severity::Warning) {
            true => lines.push(text::printable(&format!("{}: sound", file.display()))),
            false => exit = Exit::Failed,
        }
        print(|out| writeln!(out, "{}", lines.join("\n")))?;
    }
    Ok(exit)
}

/// A reader that stops early, like `head`, does not change the exit code.
fn print(
    write: impl FnOnce(&mut BufWriter<std::io::StdoutLock<'static>>) -> std::io::Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error(format!("writing the result: {error}")))
        }
        _ => Ok(()),
    }
}
