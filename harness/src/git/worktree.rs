//! A second work tree of a repository, of which the repository keeps no trace.
//!
//! It is laid out as `git worktree add` would, but its own `HEAD` and index are inside it. So it
//! shares objects and settings, also those of a partial clone, and deleting it is all the clean-up.

use std::path::{Path, PathBuf};

use super::edits::entries;
use crate::git::{self, Git};
use harness_triage::error::{At, Result};

/// Makes `dir` have the files of `commit`, from the repository whose checkout is `top`. Submodules
/// follow if `top` has them. Untracked files stay, so that builds are incremental.
pub fn check_out(top: &Path, dir: &Path, commit: &str) -> Result<()> {
    let in_dir = |dir| Git { is_submodule: true, ..git::command(dir) };
    let own = dir.join(".git");
    if !own.exists() {
        let shared = top.join(git::text(in_dir(top), &["rev-parse", "--git-common-dir"])?);
        std::fs::create_dir_all(&own).at(&own)?;
        std::fs::write(own.join("commondir"), shared.as_os_str().as_encoded_bytes()).at(&own)?;
        std::fs::write(own.join("HEAD"), commit).at(&own)?;
    }
    // The user's hooks and sparse patterns are for the user's own checkout.
    let checkout = "-c core.hooksPath=/dev/null -c core.sparseCheckout=false -c core.fsmonitor=false \
        checkout --quiet --force --detach --no-recurse-submodules";
    git::bytes(in_dir(dir), &Vec::from_iter(checkout.split_whitespace().chain([commit])))?;
    // Python trusts bytecode whose source has the same size, and the same time to the second.
    git::bytes(in_dir(dir), &["clean", "-fdxq", "--", ":(glob)**/__pycache__/**"])?;
    for entry in entries(&git::bytes(in_dir(dir), &["ls-files", "--stage", "-z"])?) {
        let entry = String::from_utf8_lossy(entry);
        let Some((commit, name)) = submodule(&entry) else { continue };
        if top.join(&name).join(".git").exists() {
            check_out(&top.join(&name), &dir.join(&name), commit)?;
        }
    }
    Ok(())
}

/// The commit and the path in a line of `git ls-files --stage`.
fn submodule(entry: &str) -> Option<(&str, PathBuf)> {
    let (commit, rest) = entry.strip_prefix("160000 ")?.split_once(' ')?;
    Some((commit, rest.split_once('\t')?.1.into()))
}
