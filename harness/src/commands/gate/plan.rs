//! Decides what the gate does for an event, as a pure function of the event and the config.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bot::{self, BotOptions, Command};
use super::event::{EventContext, Trigger};
use crate::config::{Config, Stage, StageTiming};
use harness_triage::error::{At, Result};
use harness_triage::evaluate::Action;
use harness_triage::model::Shard;

const VERSION: u32 = 1;
/// GitHub's limit for a matrix.
const MAX_JOBS: usize = 256;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    pub version: u32,
    pub action: Action,
    /// The reason for a skip, the help, or why nothing runs.
    pub message: Option<String>,
    /// The commit that gets the verdict. The plan is valid for no other.
    pub commit: Option<String>,
    /// The commit that `commit` is to be merged into.
    pub base: Option<String>,
    /// The merge of `commit` and `base`. If present, the stages and the gate check it out.
    pub merge: Option<String>,
    pub pull_request: Option<u64>,
    pub actor: Option<String>,
    /// Whether this event approves a fork's commit.
    pub approves: bool,
    /// The label that approves a fork's commit.
    pub approval_label: String,
    /// Whether a pass allows the merge.
    pub satisfies_check: bool,
    /// The flag that keeps the run from satisfying the check.
    pub narrowed_by: Option<String>,
    /// Whether a job's failure is to cancel the others.
    pub fail_fast: bool,
    /// The stages of which the gate requires runs.
    pub stages: Vec<PlannedStage>,
    /// Suites that no stage takes, although a stage has their scope.
    pub suites_in_no_stage: Vec<String>,
    pub matrix: Matrix,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlannedStage {
    pub name: String,
    pub gpu: Option<String>,
    pub multi_gpu: bool,
    pub virtual_gpus: Option<u8>,
}

/// In the form of GitHub's `strategy.matrix`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Matrix {
    pub include: Vec<Job>,
}

/// `harness COMMAND --stage STAGE --shard SHARD`
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// Unique in the matrix, and usable as a file name.
    pub name: String,
    /// `run`, or `list` for `--skip-test`.
    pub command: String,
    pub stage: String,
    pub shard: Shard,
    pub runs_on: Vec<String>,
}

impl Plan {
    pub fn make(config: &Config, event: &EventContext, parse: bot::Parser) -> Result<Self> {
        let label = &config.gate.approval_label;
        let empty = |action, message: Option<String>| Self {
            version: VERSION,
            action,
            message,
            commit: event.commit.clone(),
            base: event.base.clone(),
            merge: event.merge.clone(),
            pull_request: event.pull_request,
            actor: event.actor.clone(),
            approves: false,
            approval_label: label.clone(),
            satisfies_check: false,
            narrowed_by: None,
            fail_fast: false,
            stages: Vec::new(),
            suites_in_no_stage: Vec::new(),
            matrix: Matrix::default(),
        };
        let reply = |action, message: &str| Ok(empty(action, Some(message.into())));
        let may_write = || {
            let unknown = "this event needs --permission, the role of the user who triggered it";
            event.may_write.ok_or_else(|| error!(Usage, "{unknown}"))
        };
        let command = match &event.trigger {
            Trigger::Other(what) => return reply(Action::Ignore, what),
            Trigger::Closed => Command::Kill,
            Trigger::Skipped(reason) => Command::Skip { comment: reason.clone() },
            Trigger::Change(timing) => Command::Run(BotOptions::at(*timing)),
            Trigger::Label(given) if !given.eq_ignore_ascii_case(label) || !event.is_fork => {
                return reply(Action::Ignore, "the label does not approve a commit from a fork");
            }
            Trigger::Label(_) if !may_write()? => {
                return reply(Action::Refuse, "only people with write access can approve a commit");
            }
            Trigger::Label(_) => Command::Run(BotOptions::at(StageTiming::PreMerge)),
            Trigger::Comment(comment) => {
                let Some(text) = bot::addressed(comment) else {
                    return reply(Action::Ignore, "the comment does not start with /bot");
                };
                if !may_write()? {
                    return reply(Action::Refuse, "only people with write access can use /bot");
                }
                match command_for(event, text, parse) {
                    Ok(command) => command,
                    Err(why) => return reply(Action::Refuse, &why.to_string()),
                }
            }
        };
        let plan = match command {
            Command::Help(text) => return reply(Action::Help, &text),
            Command::Kill => return Ok(empty(Action::Kill, None)),
            Command::Skip { comment } => {
                Ok(Self { satisfies_check: true, ..empty(Action::Skip, Some(comment)) })
            }
            Command::ReusePipeline => {
                empty(Action::Reuse, None).with_stages(config, &BotOptions::default())
            }
            Command::Run(options) => empty(Action::Run, None).with_stages(config, &options),
        };
        let approves = matches!(event.trigger, Trigger::Label(_));
        match plan {
            Err(why) if matches!(event.trigger, Trigger::Comment(_)) => {
                reply(Action::Refuse, &why.to_string())
            }
            Ok(_) if event.is_fork && !approves && event.approved != event.commit => {
                let why = format!(
                    "this commit is from a fork; somebody with write access must review it, \
                     and then add the label {label:?}"
                );
                reply(Action::Wait, &why)
            }
            Ok(Self { action: Action::Run | Action::Reuse, .. }) if !event.conflicts.is_empty() => {
                let why = format!(
                    "this change conflicts with its target, so there is no merge to test; \
                     merge or rebase, and resolve:\n{}",
                    event.conflicts.join("\n")
                );
                Ok(Self { approves, ..empty(Action::Refuse, Some(why)) })
            }
            plan => Ok(Self { approves, ..plan? }),
        }
    }

    fn with_stages(mut self, config: &Config, options: &BotOptions) -> Result<Self> {
        let stages = options.stages(config)?;
        if self.action == Action::Run {
            let jobs = stages.iter().flat_map(|stage| jobs(stage, options.skip_test));
            self.matrix.include = jobs.collect();
        }
        let count = self.matrix.include.len();
        if count > MAX_JOBS {
            bail!(Usage, "that is {count} jobs, and a matrix holds {MAX_JOBS}");
        }
        let planned = stages.iter().map(|stage| PlannedStage {
            name: stage.name().into(),
            gpu: stage.gpu.clone(),
            multi_gpu: stage.multi_gpu,
            virtual_gpus: stage.virtual_gpus.map(Into::into),
        });
        Ok(Self {
            stages: planned.collect(),
            suites_in_no_stage: config.suites_in_no_stage(),
            satisfies_check: options.narrowed_by().is_none(),
            narrowed_by: options.narrowed_by().map(Into::into),
            fail_fast: !options.disable_fail_fast,
            ..self
        })
    }

    pub fn load(path: &Path) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(&crate::files::read(path)?).at(path)?;
        match value["version"].as_u64() {
            Some(version) if version > VERSION.into() => {
                Err(format!("this plan is of version {version}; it needs a newer harness")).at(path)
            }
            _ => serde_json::from_value(value).map_err(|why| format!("not a plan: {why}")).at(path),
        }
    }
}

/// Parses a comment's command, and refuses it if the head may have moved since it was written.
fn command_for(event: &EventContext, text: &str, parse: bot::Parser) -> Result<Command> {
    let (named, text) = bot::take_commit(text)?;
    let command = parse(&text)?;
    let head = event.commit.as_deref().unwrap_or_default();
    // GitHub's times are whole seconds, so with equal times the push may have come later.
    let has_moved =
        event.pushed.zip(event.commented).is_some_and(|(push, comment)| push >= comment);
    // `kill` is exempt, since it stops only the runs that began before its comment.
    let needs_head = !matches!(command, Command::Kill | Command::Help(_));
    let short = short_hash(head);
    match named {
        Some(named) if !head.starts_with(&named) => {
            bail!(Usage, "the command is for {named}, but the head is {short}")
        }
        None if needs_head && has_moved => bail!(
            Usage,
            "there was a push after this comment, and the head is now {short}\n\
             If you mean that commit, give the command again with --commit {short}"
        ),
        _ => Ok(command),
    }
}

fn jobs(stage: &Stage, only_lists: bool) -> impl Iterator<Item = Job> {
    let count = stage.shards.filter(|_| !only_lists).map_or(1, |shards| shards.get().into());
    (1..=count).map(move |index| Job {
        // No stage's name has a `+`.
        name: if count == 1 { stage.name().into() } else { format!("{}+{index}", stage.name()) },
        command: if only_lists { "list" } else { "run" }.into(),
        stage: stage.name().into(),
        shard: Shard { index, count },
        runs_on: stage.runner_labels(),
    })
}

pub fn short_hash(commit: &str) -> &str {
    commit.get(..12).unwrap_or(commit)
}
