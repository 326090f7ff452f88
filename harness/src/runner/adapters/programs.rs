//! Plain programs. The config lists them, and each passes if it exits with 0.

use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;
use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV};

use super::googletest_output::GoogleTestOutput;
use super::{Adapter, Listed, Listing};
use crate::config::Program;
use crate::runner::attempt::Attempt;
use crate::runner::environment::Environment;
use crate::runner::session::Session;
use crate::supervisor::ExitOutcome;
use harness_triage::error::Result;
use harness_triage::model::{Failure, Kind, Outcome, Results, TestId, TestResult};

/// A launcher reports a rank's death by one of these as the exit code 128 plus its number.
const FATAL_SIGNALS: [i32; 6] = [SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV];

struct Programs;

pub fn list(session: &mut Session) -> Result<Listing> {
    if !session.environment.dir.is_dir() {
        bail!(Runner, "{} is not a folder", session.environment.dir.display());
    }
    let listed = |(name, program): (&String, &Program)| Listed {
        labels: program.labels.clone(),
        ..TestId::new("", name).into()
    };
    Ok(Listing {
        tests: session.suite.programs.0.iter().map(listed).collect(),
        unselected: Vec::new(),
        is_complete: true,
        adapter: Box::new(Programs),
    })
}

impl Environment {
    /// The suite's environment with a program's own directory and variables.
    pub fn for_program(&self, program: &Program) -> Self {
        let mut own = self.clone();
        own.dir.extend(program.dir.as_ref().map(|dir| self.expand(dir)));
        let variables = program.env.iter();
        own.variables.extend(variables.map(|(name, it)| (name.clone(), self.expand(it).into())));
        own
    }
}

impl Adapter for Programs {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let suite = attempt.session.suite;
        let program = &suite.programs.0[attempt.test];
        let environment = attempt.session.environment.for_program(program);
        let result = match environment.command(&[&program.command[..], &suite.args].concat()) {
            Ok(command) => run(attempt, command, &environment, &program.command[0])?,
            Err(why) => TestResult::new(failed(Kind::NotStarted, why.to_string(), ""), 0.0),
        };
        Ok(vec![(attempt.id.clone(), result)])
    }

    /// A program may need what an earlier one has made, or use every GPU that it sees.
    fn is_sequential(&self) -> bool {
        true
    }
}

fn run(
    attempt: &Attempt,
    command: Command,
    environment: &Environment,
    program: &str,
) -> Result<TestResult> {
    let mut process =
        attempt.start(command, (attempt.log_checks(), GoogleTestOutput::default()))?;
    let exit = process.wait(attempt.settings.limit)?;
    let has_launcher = !attempt.session.suite.launcher.is_empty();
    let outcome = match (&exit, exit.code()) {
        // A GoogleTest binary exits with 0 even if its filter matches no test.
        (_, Some(0)) => match process.watcher.1.lack_of_proof() {
            Some(why) => Outcome::Skipped(why.into()),
            None => Outcome::Passed,
        },
        (_, Some(code)) => {
            let output = process.failure_text();
            match has_launcher.then(|| environment.find(program)) {
                Some(Err(why)) if says_missing(&output, &environment.expand(program)) => {
                    failed(Kind::NotStarted, why.to_string(), &output)
                }
                Some(_) if FATAL_SIGNALS.contains(&(code - 128)) => {
                    failed(Kind::Crash, format!("the process {exit}"), &output)
                }
                _ => failed(Kind::Failure, format!("Failed with exit code {code}"), &output),
            }
        }
        (ExitOutcome::Exited(_), None) => {
            failed(Kind::Crash, format!("the process {exit}"), &process.failure_text())
        }
        _ => attempt.outcome_without_result(&exit, &process),
    };
    Ok(attempt.conclude(&mut process, outcome))
}

/// Whether a launcher says that it could not start `program`. That this node lacks the program
/// proves nothing, since the launcher may run it in a container or on another node.
fn says_missing(output: &str, program: &str) -> bool {
    static COMPLAINT: LazyLock<Regex> = LazyLock::new(|| {
        let words = "no such file|not found|permission denied|unable to (find|launch)";
        Regex::new(&format!("(?i-u){words}")).expect("valid")
    });
    output.contains(program) && COMPLAINT.is_match(output)
}

fn failed(kind: Kind, message: String, output: &str) -> Outcome {
    Outcome::Failed(Failure::new(kind, message, output))
}
