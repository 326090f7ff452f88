//! Asks the user's command for the state of each ticket that the list names.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::Serialize;

use crate::supervisor::because;
use crate::sync::map_on_threads;
use harness_triage::error::{Error, Result};
use harness_triage::known::Rule;
use harness_triage::secrets;
use harness_triage::text::{last_lines, shortened};

const PLACEHOLDER: &str = "{issue}";
const CLOSED_STATES: [&str; 8] =
    ["closed", "merged", "resolved", "done", "fixed", "completed", "canceled", "cancelled"];
const TIMEOUT: Duration = Duration::from_secs(30);
/// Trackers limit their clients' rates.
const AT_ONCE: usize = 4;
const LONGEST_STATE: usize = 40;

#[derive(Serialize, JsonSchema)]
pub struct Ticket {
    pub issue: String,
    /// What the command printed. Null if it failed.
    pub state: Option<String>,
    pub is_closed: bool,
    pub error: Option<String>,
    /// The keys of the entries that name the ticket.
    pub keys: Vec<String>,
}

/// A program and its arguments. No shell runs it, since anyone who edits the list writes tickets.
#[derive(Clone)]
pub struct TicketCommand(Vec<String>);

impl std::str::FromStr for TicketCommand {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = shlex::split(text).filter(|words| !words.is_empty());
        let mut words =
            words.ok_or_else(|| error!(Usage, "expected a command, with its quotes closed"))?;
        if words.iter().any(|word| ["|", "&&", "||", ";"].contains(&&**word)) {
            bail!(Usage, "no shell runs this command; put a pipeline in a script");
        }
        let is_code = |pair: &[String]| pair[0] == "-c" && pair[1].contains(PLACEHOLDER);
        if words[0].contains(PLACEHOLDER) || words.windows(2).any(is_code) {
            bail!(
                Usage,
                "a ticket must not become code; pass {PLACEHOLDER} as an argument of its own"
            );
        }
        if !text.contains(PLACEHOLDER) {
            words.push(PLACEHOLDER.into());
        }
        Ok(Self(words))
    }
}

impl TicketCommand {
    pub fn check(&self, rules: &[Rule]) -> Vec<Ticket> {
        let mut tickets: IndexMap<&str, IndexSet<&String>> = IndexMap::new();
        for (issue, key) in
            rules.iter().filter_map(|rule| Some((rule.issue.as_deref()?, &rule.key)))
        {
            tickets.entry(issue.trim()).or_default().insert(key);
        }
        let is_stuck = AtomicBool::new(false);
        map_on_threads(Vec::from_iter(tickets), AT_ONCE, |(issue, keys)| {
            let state = self.state_of(issue, &is_stuck);
            Ticket {
                issue: issue.to_owned(),
                is_closed: state
                    .as_ref()
                    .is_ok_and(|state| CLOSED_STATES.contains(&&*state.to_lowercase())),
                error: state.as_ref().err().map(|error| secrets::mask(&error.to_string())),
                state: state.ok(),
                keys: keys.into_iter().cloned().collect(),
            }
        })
    }

    fn state_of(&self, issue: &str, is_stuck: &AtomicBool) -> Result<String> {
        if issue.starts_with('-') {
            bail!(Usage, "it starts with `-`, which the command would take for an option");
        }
        let output = secrets::mask(&self.output_for(issue, is_stuck)?);
        match last_lines(&output, 2)[..] {
            [state] if state.trim().len() <= LONGEST_STATE && !state.contains(['{', ':']) => {
                Ok(state.trim().trim_matches('"').to_owned())
            }
            _ => {
                let output = shortened(output.trim(), LONGEST_STATE);
                bail!(
                    Runner,
                    "the command must print only a state, such as open or closed, and printed {output:?}"
                )
            }
        }
    }

    /// After one timeout no more commands start, since each would take as long.
    fn output_for(&self, issue: &str, is_stuck: &AtomicBool) -> Result<String> {
        let (program, limit) = (&self.0[0], humantime::format_duration(TIMEOUT));
        if is_stuck.load(Ordering::Relaxed) {
            bail!(Runner, "it was not looked up, since `{program}` timed out on another ticket");
        }
        let command =
            duct::cmd(program, self.0[1..].iter().map(|word| word.replace(PLACEHOLDER, issue)));
        let command = command.stdin_null().stdout_capture().stderr_capture().unchecked();
        let failed = format!("could not run `{program}`");
        let child = command.start().map_err(because(&failed))?;
        let Some(output) = child.wait_timeout(TIMEOUT).map_err(because(&failed))? else {
            is_stuck.store(true, Ordering::Relaxed);
            let _ = child.kill();
            bail!(Runner, "`{program}` timed out after {limit}");
        };
        if !output.status.success() {
            let said = last_lines(&String::from_utf8_lossy(&output.stderr), 3).join("\n");
            bail!(Runner, "`{program}` failed with {}\n{said}", output.status);
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
