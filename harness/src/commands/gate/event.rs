//! Reads a GitHub event: what it asks of the gate, and who caused it.

use std::path::Path;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::StageTiming;
use harness_triage::error::{At, Result};

/// A person's role in the repository, as GitHub's API names it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Permission {
    None,
    Read,
    Triage,
    Write,
    Maintain,
    Admin,
}

#[derive(Default)]
pub enum Trigger {
    Change(StageTiming),
    Comment(String),
    Label(String),
    /// A change in the merge queue that was skipped as a pull request, with the reason.
    Skipped(String),
    #[default]
    Closed,
    /// An event that needs no action, with a description.
    Other(String),
}

#[derive(Default)]
pub struct EventContext {
    pub trigger: Trigger,
    pub commit: Option<String>,
    /// The commit that the change is to be merged into.
    pub base: Option<String>,
    /// The merge of `commit` and `base`, if it is tested in place of `commit`.
    pub merge: Option<String>,
    /// The files in which `commit` and `base` conflict.
    pub conflicts: Vec<String>,
    /// When the comment was written.
    pub commented: Option<DateTime<Utc>>,
    /// When `commit` became the pull request's head, at the latest.
    pub pushed: Option<DateTime<Utc>>,
    pub pull_request: Option<u64>,
    pub is_fork: bool,
    pub actor: Option<String>,
    /// Whether the actor has write access. `None` if the workflow has not looked it up.
    pub may_write: Option<bool>,
    /// The commit of a fork that has its approval already.
    pub approved: Option<String>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    action: String,
    sender: Option<User>,
    pull_request: Option<PullRequest>,
    label: Option<Label>,
    changes: Option<Changes>,
    issue: Option<Issue>,
    comment: Option<Comment>,
    merge_group: Option<MergeGroup>,
    after: Option<String>,
    #[serde(default)]
    deleted: bool,
}

#[derive(Deserialize)]
struct User {
    login: String,
}

#[derive(Deserialize)]
struct Label {
    name: String,
}

#[derive(Deserialize)]
struct Changes {
    base: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct Issue {
    number: u64,
    pull_request: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct Comment {
    body: String,
    created_at: Option<DateTime<Utc>>,
}

#[derive(Deserialize)]
struct MergeGroup {
    head_sha: String,
    base_sha: String,
}

#[derive(Deserialize)]
struct PullRequest {
    number: u64,
    head: Branch,
    base: Branch,
    state: Option<String>,
}

#[derive(Deserialize)]
struct Branch {
    sha: String,
    /// Null once a fork is deleted.
    repo: Option<Repository>,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
    /// The latest push to any of its branches.
    pushed_at: Option<DateTime<Utc>>,
}

/// Validates a commit. Workflows pass it on to git, so only a full hash is accepted.
pub fn full_hash(text: &str) -> Result<String> {
    match [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(text.into()),
        false => Err(error!(Usage, "{text:?} is not a commit's full hash")),
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::files::read(path)?).at(path)
}

impl EventContext {
    /// A request from a terminal, which needs no permission.
    pub fn local(comment: Option<String>, timing: StageTiming) -> Self {
        let trigger = comment.map_or(Trigger::Change(timing), Trigger::Comment);
        Self { may_write: Some(true), ..Self::of(trigger) }
    }

    fn of(trigger: Trigger) -> Self {
        Self { trigger, ..Self::default() }
    }

    fn on(pull: PullRequest, trigger: Trigger) -> Self {
        let is_closed = pull.state.as_deref() == Some("closed");
        let repositories = pull.head.repo.as_ref().zip(pull.base.repo.as_ref());
        Self {
            is_fork: repositories.is_none_or(|(head, base)| head.full_name != base.full_name),
            pushed: pull.head.repo.and_then(|repository| repository.pushed_at),
            commit: Some(pull.head.sha),
            base: Some(pull.base.sha),
            pull_request: Some(pull.number),
            ..Self::of(match trigger {
                Trigger::Closed => trigger,
                _ if is_closed => Trigger::Other("the pull request is closed".into()),
                _ => trigger,
            })
        }
    }

    /// Reads the event `name` from `path`. A comment's event names no commit, so it needs the
    /// file `pull_request` too.
    pub fn read(name: &str, path: &Path, pull_request: Option<&Path>) -> Result<Self> {
        let mut event: Event = read(path)?;
        let actor = event.sender.take().map(|sender| sender.login);
        let lacks = |field: &str| format!("a {name} event has `{field}`, and this has none");
        let pre_merge = Trigger::Change(StageTiming::PreMerge);
        let context = match name {
            "pull_request" | "pull_request_target" => {
                let trigger = match &*event.action {
                    "opened" | "synchronize" | "reopened" | "ready_for_review" => pre_merge,
                    // The target branch changed, and with it the merge.
                    "edited" if event.changes.is_some_and(|edit| edit.base.is_some()) => pre_merge,
                    "labeled" => Trigger::Label(event.label.ok_or(lacks("label")).at(path)?.name),
                    "closed" => Trigger::Closed,
                    other => Trigger::Other(format!("the pull request was only {other:?}")),
                };
                Self::on(event.pull_request.ok_or(lacks("pull_request")).at(path)?, trigger)
            }
            "issue_comment" => {
                let issue = event.issue.ok_or(lacks("issue")).at(path)?;
                let comment = event.comment.ok_or(lacks("comment")).at(path)?;
                Self::of_comment(&event.action, issue, comment, pull_request)?
            }
            "merge_group" => {
                let group = event.merge_group.ok_or(lacks("merge_group")).at(path)?;
                let (commit, base) = (Some(group.head_sha), Some(group.base_sha));
                Self { commit, base, ..Self::of(pre_merge) }
            }
            "push" if event.deleted => Self::of(Trigger::Other("a branch was deleted".into())),
            "push" | "schedule" | "workflow_dispatch" => {
                Self { commit: event.after, ..Self::of(Trigger::Change(StageTiming::PostMerge)) }
            }
            _ => bail!(
                Usage,
                "there is no plan for a {name:?} event; there is for pull_request, \
                     pull_request_target, issue_comment, merge_group, push, schedule and \
                     workflow_dispatch"
            ),
        };
        for commit in context.commit.iter().chain(&context.base) {
            full_hash(commit).at(path)?;
        }
        Ok(Self { actor, ..context })
    }

    fn of_comment(
        action: &str,
        issue: Issue,
        comment: Comment,
        pull: Option<&Path>,
    ) -> Result<Self> {
        let ignore = |why: &str| Ok(Self::of(Trigger::Other(why.into())));
        if issue.pull_request.is_none() {
            return ignore("the comment is not on a pull request");
        } else if action != "created" {
            // People other than its author can edit a comment.
            return ignore("the comment is not new");
        }
        let needed = "a comment's event does not name the commit; give --pull-request";
        let path = pull.ok_or_else(|| error!(Usage, "{needed}"))?;
        let pull: PullRequest = read(path)?;
        if pull.number != issue.number {
            let (given, wanted) = (pull.number, issue.number);
            return Err(format!("this is pull request {given}, and the comment is on {wanted}"))
                .at(path);
        }
        Ok(Self { commented: comment.created_at, ..Self::on(pull, Trigger::Comment(comment.body)) })
    }
}
