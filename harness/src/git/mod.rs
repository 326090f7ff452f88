//! Queries a git checkout. A failure of git is an error, and never means "no checkout".

pub mod ancestry;
pub mod checkout;
pub mod edits;
pub mod versions;
pub mod worktree;

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::files::display_path;
use crate::supervisor::cancel;
use harness_triage::error::Result;
use harness_triage::text::hint;

/// A large checkout on a shared file system takes minutes.
const TIMEOUT: Duration = Duration::from_secs(600);
/// A cancelled run still records what it tested.
const TIMEOUT_WHEN_CANCELLED: Duration = Duration::from_secs(5);

/// The fewest digits by which git shortens a commit's hash.
const SHORTEST_HASH: usize = 7;

pub struct Head {
    /// The top directory of the checkout.
    pub top: PathBuf,
    pub commit: String,
}

/// The `HEAD` of the checkout around `dir`. `None` if there is no checkout, or no commit yet.
pub fn head(dir: &Path) -> Result<Option<Head>> {
    if find_root(dir).is_none() && std::env::var_os("GIT_DIR").is_none() {
        return Ok(None);
    }
    let top = output(dir, &["rev-parse", "--show-toplevel"])?.into();
    let is_unborn = || {
        output(dir, &["symbolic-ref", "--quiet", "HEAD"]).is_ok()
            && output(dir, &["rev-parse", "--verify", "HEAD"]).is_err()
    };
    match output(dir, &["rev-parse", "--verify", "HEAD^{commit}"]) {
        Ok(commit) => Ok(Some(Head { top, commit })),
        Err(_) if is_unborn() => Ok(None),
        Err(error) => Err(error),
    }
}

/// The full hash of the commit that `revision` names.
pub fn commit_of(dir: &Path, revision: &str) -> Result<String> {
    let commit = format!("{revision}^{{commit}}");
    output(dir, &["rev-parse", "--verify", "--end-of-options", &commit]).map_err(|why| {
        let names = output(dir, &["for-each-ref", "--format=%(refname:short)"]).unwrap_or_default();
        let place = display_path(&find_root(dir).unwrap_or(dir.to_owned()));
        let (place, hint) =
            (if place == "." { "this checkout" } else { &place }, hint(revision, names.lines()));
        error!(Usage, "git has no commit {revision} in {place}{hint}").caused_by(why)
    })
}

/// At most `count` commits that lead up to `range`'s end through first parents, oldest first.
pub fn first_parents(dir: &Path, range: &str, count: usize) -> Result<Vec<String>> {
    let count = format!("--max-count={count}");
    let log = output(dir, &["rev-list", "--first-parent", "--reverse", &count, range, "--"])?;
    Ok(log.lines().map(str::to_owned).collect())
}

/// Whether two hashes, of which either may be shortened, are of one commit.
pub fn is_same_commit(a: &str, b: &str) -> bool {
    a.len().min(b.len()) >= SHORTEST_HASH && (a.starts_with(b) || b.starts_with(a))
}

/// The nearest directory with a `.git`, as far up as git would search. It does not run git.
pub fn find_root(dir: &Path) -> Option<PathBuf> {
    let dir = dir.canonicalize().ok()?;
    let ceilings = std::env::var_os("GIT_CEILING_DIRECTORIES").unwrap_or_default();
    let ceilings: Vec<_> =
        std::env::split_paths(&ceilings).flat_map(std::fs::canonicalize).collect();
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    let crosses_mounts = std::env::var("GIT_DISCOVERY_ACROSS_FILESYSTEM")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    let is_searched = |ancestor: &&Path| {
        *ancestor == dir
            || !ceilings.iter().any(|ceiling| ceiling == ancestor)
                && (crosses_mounts || device(ancestor) == device(&dir))
    };
    let has_git_dir = |ancestor: &&Path| {
        let git_dir = ancestor.join(".git");
        git_dir.exists() && !git_dir.read_dir().is_ok_and(|mut entries| entries.next().is_none())
    };
    dir.ancestors().take_while(is_searched).find(has_git_dir).map(Path::to_owned)
}

/// The text that `git ARGS` prints in `dir`, without the final newline.
pub fn output(dir: &Path, args: &[&str]) -> Result<String> {
    text(command(dir), args)
}

/// Where git runs.
#[derive(Clone, Copy)]
pub struct Git<'a> {
    dir: &'a Path,
    is_submodule: bool,
    input: &'a str,
}

impl<'a> Git<'a> {
    fn with_input(self, input: &'a str) -> Self {
        Self { input, ..self }
    }
}

pub fn command(dir: &Path) -> Git<'_> {
    Git { dir, is_submodule: false, input: "" }
}

fn text(git: Git, args: &[impl AsRef<OsStr>]) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(git, args)?).trim_end().to_owned())
}

/// The standard output of `git ARGS`. An error quotes git's own message.
pub fn bytes(git: Git, args: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
    let why = match run(git, args) {
        Ok(Output { status, stdout, .. }) if status.success() => return Ok(stdout),
        Ok(Output { status, stderr, .. }) if stderr.is_empty() => status.to_string(),
        Ok(Output { stderr, .. }) => {
            Vec::from_iter(String::from_utf8_lossy(&stderr).split_whitespace()).join(" ")
        }
        Err(error) => format!("could not run git: {error}"),
    };
    let mut args = args.iter().map(|arg| arg.as_ref().to_string_lossy());
    let action = args.find(|arg| !arg.starts_with('-') && !arg.contains('=')).unwrap_or_default();
    Err(error!(Git, "`git {action}` fails in {}: {why}", display_path(git.dir)))
}

fn run(
    Git { dir, is_submodule, input }: Git,
    args: &[impl AsRef<OsStr>],
) -> std::io::Result<Output> {
    let mut git = duct::cmd("git", args).dir(dir).env("GIT_OPTIONAL_LOCKS", "0");
    if is_submodule {
        // As git enters a submodule: without a hook's variables, and trusted like its parent.
        for name in ["GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
            git = git.env_remove(name);
        }
        git = git.env("GIT_DIR", ".git");
    }
    git = if input.is_empty() { git.stdin_null() } else { git.stdin_bytes(input) };
    let child = git.stdout_capture().stderr_capture().unchecked().start()?;
    let started = Instant::now();
    while started.elapsed() < cancel::reason().map_or(TIMEOUT, |_| TIMEOUT_WHEN_CANCELLED) {
        if child.wait_timeout(Duration::from_millis(100))?.is_some() {
            return child.into_output();
        }
    }
    // duct would send SIGKILL, after which git cannot remove its lock files.
    let _ = Pid::from_raw(child.pids()[0] as i32).map(|pid| kill_process(pid, Signal::TERM));
    Err(std::io::ErrorKind::TimedOut.into())
}

/// Whether `old`, the value of `--against`, is the path of a file.
pub fn names_a_file(old: &str) -> bool {
    Path::new(old).metadata().is_ok_and(|metadata| !metadata.is_dir())
}
