//! Checks out a suite's tests from another repository, once for each commit.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::environment::Environment;
use crate::config::request::SourceOverride;
use crate::config::{Source, Suite};
use crate::supervisor::{self, Log};
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

const GIT_TIMEOUT: Duration = Duration::from_secs(3600);

impl SourceOverride {
    /// Fails unless the suites' sources are all one repository, which `--source` then replaces.
    pub fn check_fits(&self, suites: &[&Suite]) -> Result<()> {
        let mut sourced =
            suites.iter().filter_map(|suite| Some((suite.name(), &suite.source.as_ref()?.git)));
        let Some((first, url)) = sourced.next() else {
            bail!(Usage, "--source: none of these suites has a `source`");
        };
        if let Some((second, _)) = sourced.find(|(_, other)| *other != url) {
            let why = format!("{first} and {second} come from different repositories");
            bail!(Usage, "--source: {why}; choose with --suite");
        }
        Ok(())
    }
}

/// The hash of a `--source` directory at one time.
pub struct Snapshot {
    pub dir: PathBuf,
    paths: Vec<String>,
    pub content: String,
}

impl Snapshot {
    pub fn take(dir: &Path, paths: &[String]) -> Result<Self> {
        Ok(Self { dir: dir.to_owned(), paths: paths.to_vec(), content: hash_files(dir, paths)? })
    }

    pub fn has_changed(&self) -> bool {
        !hash_files(&self.dir, &self.paths).is_ok_and(|now| now == self.content)
    }
}

/// A hash of the files under `paths`.
fn hash_files(dir: &Path, paths: &[String]) -> Result<String> {
    // A git pathspec may be a pattern, and then the whole directory is hashed.
    let is_pattern = |path: &String| path.contains(['*', '?', '[', ':']);
    let whole = [String::new()];
    let (mut parts, paths) =
        (Vec::new(), if paths.is_empty() || paths.iter().any(is_pattern) { &whole } else { paths });
    for path in paths {
        if !dir.join(path).exists() {
            let why = "--source must be laid out like the repository";
            bail!(InvalidData, "{}: {why}, and this has no {path}", dir.display());
        }
        let is_source = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            let is_generated = name.starts_with('.') || name == "__pycache__";
            entry.depth() == 0 || !entry.file_type().is_dir() || !is_generated
        };
        let walk = walkdir::WalkDir::new(dir.join(path)).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(is_source) {
            let file = entry.at(dir)?.into_path();
            if file.is_file() {
                let name = file.strip_prefix(dir).unwrap_or(&file).display().to_string();
                parts.extend([name, digest([std::fs::read(&file).at(&file)?])]);
            }
        }
    }
    Ok(digest(parts))
}

#[derive(Clone)]
pub struct SourceCheckout {
    pub dir: PathBuf,
    pub commit: String,
}

/// The placeholders in `source` must be expanded already.
pub fn check_out(
    source: &Source,
    environment: &Environment,
    store: &Path,
    log: &Path,
) -> Result<SourceCheckout> {
    let Source { git: url, revision, paths } = source;
    let git_with = |index: &Path, dir: &Path, args: &[&str]| {
        let mut git = environment.program(Path::new("git"));
        git.args(args).current_dir(dir).env("GIT_TERMINAL_PROMPT", "0");
        // A git hook that runs the harness has these variables set for its own repository.
        git.env("GIT_DIR", store.join("git")).env("GIT_INDEX_FILE", index);
        git.env_remove("GIT_WORK_TREE");
        supervisor::standard_output(&git, Log::new(log.to_owned()), GIT_TIMEOUT)
    };
    let git = |dir: &Path, args: &[&str]| git_with(&store.join("index"), dir, args);
    let checkout_of = |commit: &str| SourceCheckout {
        dir: store.join(format!("{commit}-{}", digest(paths))),
        commit: commit.to_owned(),
    };
    // With one index for each checkout, git writes only missing or edited files.
    let fill = |checkout: &SourceCheckout, dir: &Path| {
        let mut args = vec!["--work-tree=.", "checkout", "--quiet", &checkout.commit, "--"];
        args.extend(paths.iter().map(String::as_str).chain(paths.is_empty().then_some(".")));
        git_with(&checkout.dir.with_extension("index"), dir, &args).map(drop)
    };
    // A branch or a tag may have moved, but a commit that is checked out needs no fetch.
    let named = checkout_of(revision);
    if named.dir.is_dir() && fill(&named, &named.dir).is_ok() {
        return Ok(named);
    }
    std::fs::create_dir_all(store).at(store)?;
    git(store, &["init", "--quiet", "--bare"])?;
    git(&environment.dir, &["fetch", "--quiet", "--no-tags", "--depth=1", "--", url, revision])?;
    let checkout =
        checkout_of(git(store, &["rev-parse", "--verify", "FETCH_HEAD^{commit}"])?.trim());
    if checkout.dir.is_dir() {
        fill(&checkout, &checkout.dir)?;
    } else {
        let temporary = tempfile::tempdir_in(store).at(store)?;
        fill(&checkout, temporary.path())?;
        std::fs::rename(temporary.keep(), &checkout.dir).at(&checkout.dir)?;
    }
    Ok(checkout)
}
