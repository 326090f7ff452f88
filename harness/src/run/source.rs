//! Checks out a suite's tests from another repository, once for each commit.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::environment::Environment;
use crate::config::Source;
use crate::error::{At, Result};
use crate::process::{self, Log};
use crate::secrets;
use crate::text::digest;

const LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Checkout {
    pub folder: PathBuf,
    pub commit: String,
}

/// A name for the source's store, which says nothing of a password in its URL.
pub fn store_name(source: &Source, environment: &Environment) -> String {
    digest([secrets::hide(&environment.expand(&source.git))])
}

pub fn check_out(
    source: &Source,
    environment: &Environment,
    store: &Path,
    log: &Path,
) -> Result<Checkout> {
    let (url, revision) = (environment.expand(&source.git), environment.expand(&source.revision));
    let paths: Vec<_> = source.paths.iter().map(|path| environment.expand(path)).collect();
    let git = |folder: &Path, words: &[&str]| {
        let mut git = environment.program(Path::new("git"));
        git.args(words).current_dir(folder).env("GIT_TERMINAL_PROMPT", "0");
        // A hook that runs the harness has these set for its own repository.
        git.env("GIT_DIR", store.join("git"))
            .env("GIT_INDEX_FILE", store.join("index"))
            .env_remove("GIT_WORK_TREE");
        process::standard_output(&git, Log::new(log.to_owned()), LIMIT)
    };
    let at = |commit: &str| Checkout {
        folder: store.join(format!("{commit}-{}", digest(&paths))),
        commit: commit.to_owned(),
    };
    // A branch or a tag may have moved, but a commit needs no network twice.
    if at(&revision).folder.is_dir() {
        return Ok(at(&revision));
    }
    std::fs::create_dir_all(store).at(store)?;
    git(store, &["init", "--quiet", "--bare"])?;
    git(
        &environment.folder,
        &["fetch", "--quiet", "--no-tags", "--depth=1", "--", &url, &revision],
    )?;
    let checkout = at(git(store, &["rev-parse", "--verify", "FETCH_HEAD^{commit}"])?.trim());
    if !checkout.folder.is_dir() {
        let draft = tempfile::tempdir_in(store).at(store)?;
        let _ = std::fs::remove_file(store.join("index"));
        let mut words = vec!["--work-tree=.", "checkout", "--quiet", &checkout.commit, "--"];
        words.extend(paths.iter().map(String::as_str).chain(paths.is_empty().then_some(".")));
        git(draft.path(), &words)?;
        std::fs::rename(draft.keep(), &checkout.folder).at(&checkout.folder)?;
    }
    Ok(checkout)
}
