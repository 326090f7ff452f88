//! Asks git about a checkout. A git that fails is an error, and never "no checkout".

pub mod ancestry;
pub mod checkout;
pub mod edits;

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::files::display_path;
use crate::supervisor::cancel;
use harness_triage::error::Result;

/// A large checkout on a shared file system takes minutes.
const LIMIT: Duration = Duration::from_secs(600);
/// A run that is being stopped still asks what it has tested.
const LIMIT_WHEN_CANCELLED: Duration = Duration::from_secs(5);

pub struct Head {
    /// The top folder of the checkout.
    pub top: PathBuf,
    pub commit: String,
}

/// What is checked out around `dir`. Nothing if it is in no checkout, or has no commit yet.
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

/// The nearest folder with a `.git`, as far up as git looks. It needs no working git.
pub fn find_root(dir: &Path) -> Option<PathBuf> {
    let dir = dir.canonicalize().ok()?;
    let ceilings = std::env::var_os("GIT_CEILING_DIRECTORIES").unwrap_or_default();
    let ceilings: Vec<_> =
        std::env::split_paths(&ceilings).flat_map(std::fs::canonicalize).collect();
    let device = |path: &Path| path.metadata().ok().map(|about| about.dev());
    let crosses_mounts = std::env::var("GIT_DISCOVERY_ACROSS_FILESYSTEM")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    let is_searched = |above: &&Path| {
        *above == dir
            || !ceilings.iter().any(|ceiling| ceiling == above)
                && (crosses_mounts || device(above) == device(&dir))
    };
    let is_marked = |above: &&Path| {
        let mark = above.join(".git");
        mark.exists() && !mark.read_dir().is_ok_and(|mut all| all.next().is_none())
    };
    dir.ancestors().take_while(is_searched).find(is_marked).map(Path::to_owned)
}

/// What `git WORDS` prints in `checkout`, without the last line end.
pub fn output(checkout: &Path, words: &[&str]) -> Result<String> {
    text(command(checkout), words)
}

/// What `git` prints with these words, without the last line end.
pub fn text(git: Command, words: &[impl AsRef<OsStr>]) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(git, words)?).trim_end().to_owned())
}

pub fn command(checkout: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(checkout).env("GIT_OPTIONAL_LOCKS", "0");
    git
}

/// As git enters a submodule itself: without a hook's variables, and trusted with its parent.
pub fn command_in_submodule(dir: &Path) -> Command {
    let mut git = command(dir);
    for name in ["GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
        git.env_remove(name);
    }
    git.env("GIT_DIR", ".git");
    git
}

/// What `git` prints with these words.
pub fn bytes(mut git: Command, words: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
    let why = match finish(git.args(words)) {
        Ok(Output { status, stdout, .. }) if status.success() => return Ok(stdout),
        Ok(Output { status, stderr, .. }) if stderr.is_empty() => status.to_string(),
        Ok(Output { stderr, .. }) => {
            Vec::from_iter(String::from_utf8_lossy(&stderr).split_whitespace()).join(" ")
        }
        Err(error) => format!("could not run git: {error}"),
    };
    let mut words = words.iter().map(|word| word.as_ref().to_string_lossy());
    let action =
        words.find(|word| !word.starts_with('-') && !word.contains('=')).unwrap_or_default();
    let dir = display_path(git.get_current_dir().unwrap_or(Path::new(".")));
    Err(error!(Git, "`git {action}` fails in {dir}: {why}"))
}

fn finish(git: &mut Command) -> std::io::Result<Output> {
    let child = git.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (pid, started, (sender, ended)) =
        (Pid::from_child(&child), Instant::now(), mpsc::channel());
    std::thread::Builder::new().spawn(move || sender.send(child.wait_with_output()))?;
    while started.elapsed() < cancel::reason().map_or(LIMIT, |_| LIMIT_WHEN_CANCELLED) {
        if let Ok(output) = ended.recv_timeout(Duration::from_millis(100)) {
            return output;
        }
    }
    let _ = kill_process(pid, Signal::TERM);
    Err(std::io::ErrorKind::TimedOut.into())
}

/// Whether `--against` means a file by `old`.
pub fn names_a_file(old: &str) -> bool {
    Path::new(old).metadata().is_ok_and(|about| !about.is_dir())
}
