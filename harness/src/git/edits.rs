//! How the files of a checkout differ from a commit's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::config::RECORD_FILE;
use crate::git::{self, Git};
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

/// Untracked files count only if they are source. Others may be left by runs and CI jobs.
const SOURCE_EXTENSIONS: &str =
    "c cc cmake cpp cu cuh cxx go h hh hip hpp java js pl py pyx rb rs sh ts";
const SOURCE_NAMES: &str =
    "CMakeLists.txt Cargo.toml Makefile pyproject.toml pytest.ini setup.cfg tox.ini";
/// Generated directories, as `.gitignore` patterns.
const GENERATED: &str = ".*/ CMakeFiles/ build/ dist/ node_modules/ site-packages/ target/";

const SUBMODULE: &[u8] = b"160000";
const LINK: &[u8] = b"120000";

#[derive(Clone, PartialEq)]
pub struct Edit {
    /// The file's mode, type and hash, as `git ls-tree` would show them. Empty if it is deleted.
    pub state: String,
    pub is_tracked: bool,
}

#[derive(Clone, Default)]
pub struct Edits {
    /// Keyed by the path from the top of the checkout.
    pub files: BTreeMap<PathBuf, Edit>,
    /// The tracked symbolic links, edited or not.
    pub links: Vec<PathBuf>,
}

/// Whether `dir` is a build directory, a virtualenv, a run directory or a pack.
pub fn is_generated(dir: &Path) -> bool {
    let markers = ["CMakeCache.txt", "pyvenv.cfg", "CACHEDIR.TAG", RECORD_FILE, "pack.json"];
    markers.iter().any(|marker| dir.join(marker).exists())
}

impl Edits {
    /// Finds the edits of tracked files and of untracked source files, in submodules too.
    pub fn find(top: &Path, commit: &str) -> Result<Self> {
        let mut edits = Self::default();
        edits.add(top, Path::new(""), commit)?;
        Ok(edits)
    }

    pub fn hash(&self) -> Option<String> {
        let parts = self.files.iter().map(|(name, edit)| [name.as_os_str(), edit.state.as_ref()]);
        (!self.files.is_empty()).then(|| digest(parts.flatten().map(OsStr::as_bytes)))
    }

    /// The files that differ in `later`, except new untracked files, which tests may write.
    pub fn changed_in(&self, later: &Self) -> Vec<String> {
        let is_new =
            |(name, edit): &(&PathBuf, &Edit)| edit.is_tracked && !self.files.contains_key(*name);
        let changed = self.files.iter().filter(|(name, edit)| {
            later.files.get(*name).is_none_or(|later| later.state != edit.state)
        });
        let files = changed.chain(later.files.iter().filter(is_new));
        files.map(|(name, _)| name.display().to_string()).collect()
    }

    /// `prefix` is the path of a submodule, or empty.
    fn add(&mut self, top: &Path, prefix: &Path, commit: &str) -> Result<()> {
        let dir = top.join(prefix);
        let git = Git { is_submodule: dir != top, ..git::command(&dir) };
        // A submodule's settings must not hide a change of its commit. Its files are added below.
        let diff = "-c diff.autoRefreshIndex=true diff --ignore-submodules=dirty --no-renames --name-only -z";
        let args: Vec<_> = diff.split(' ').chain([commit, "--"]).collect();
        let mut tracked: Vec<_> = entries(&git::bytes(git, &args)?).map(path).collect();
        let (mut unwatched, mut staged) = (Vec::new(), Vec::new());
        for entry in entries(&git::bytes(git, &["ls-files", "--stage", "-v", "-z"])?) {
            let mut fields = entry.splitn(5, |byte| b" \t".contains(byte));
            let [tag, mode, object, _, name] = [(); 5].map(|()| fields.next().unwrap_or_default());
            let name = path(name);
            if mode == SUBMODULE {
                if dir.join(&name).join(".git").exists() {
                    self.add(top, &prefix.join(&name), "HEAD")?;
                }
                continue;
            }
            self.links.extend((mode == LINK).then(|| prefix.join(&name)));
            // git does not compare `assume-unchanged` (h) or `skip-worktree` (S, s) files. The
            // latter may be missing because the checkout is sparse.
            match tag {
                b"h" | b"s" | b"S" if dir.join(&name).symlink_metadata().is_ok() => {
                    unwatched.push(name);
                    staged.push(String::from_utf8_lossy(object).into_owned());
                }
                b"h" => tracked.push(name),
                _ => {}
            }
        }
        let compared = states(git, &unwatched)?.into_iter().zip(staged).zip(unwatched);
        tracked.extend(compared.filter(|((is, was), _)| !is.ends_with(was)).map(|(_, name)| name));
        for (names, is_tracked) in [(untracked_sources(git)?, false), (tracked, true)] {
            for (state, name) in states(git, &names)?.into_iter().zip(names) {
                self.files.insert(prefix.join(name), Edit { state, is_tracked });
            }
        }
        Ok(())
    }
}

pub(super) fn entries(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

fn path(name: &[u8]) -> PathBuf {
    OsStr::from_bytes(name).into()
}

fn untracked_sources(git: Git) -> Result<Vec<PathBuf>> {
    let mut args = ["ls-files", "--others", "--exclude-standard", "-z"].map(String::from).to_vec();
    args.extend(GENERATED.split(' ').map(|dir| format!("--exclude={dir}")));
    let is_source = |name: &PathBuf| {
        let is_in = |list: &str, part: &OsStr| list.split(' ').any(|item| part == item);
        name.extension().is_some_and(|extension| is_in(SOURCE_EXTENSIONS, extension))
            || name.file_name().is_some_and(|name| is_in(SOURCE_NAMES, name))
    };
    let mut generated = BTreeMap::new();
    let is_outside_generated = |name: &PathBuf| {
        let mut parents = name.ancestors().skip(1).filter(|dir| *dir != Path::new(""));
        !parents.any(|dir| {
            *generated.entry(dir.to_owned()).or_insert_with(|| is_generated(&git.dir.join(dir)))
        })
    };
    let untracked = git::bytes(git, &args)?;
    Ok(entries(&untracked).map(path).filter(is_source).filter(is_outside_generated).collect())
}

/// Each file's `Edit::state`. Size and time would differ for a copied checkout or an undone edit.
fn states(git: Git, names: &[PathBuf]) -> Result<Vec<String>> {
    let (mut states, mut files) = (Vec::new(), Vec::new());
    for name in names {
        let path = git.dir.join(name);
        let metadata = match path.symlink_metadata() {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                states.push(String::new());
                continue;
            }
            metadata => metadata.at(&path)?,
        };
        states.push(if metadata.is_symlink() {
            // git would follow the link, so it hashes a file that holds the link's target.
            let (target, copy) = (path.read_link().at(&path)?, NamedTempFile::new().at(&path)?);
            std::fs::write(&copy, target.as_os_str().as_bytes()).at(copy.path())?;
            let args = [Path::new("hash-object"), Path::new("--no-filters"), copy.path()];
            format!("120000 blob {}", git::text(git, &args)?)
        } else if metadata.is_file() {
            files.push((states.len(), name.as_path()));
            let mode = if metadata.permissions().mode() & 0o100 == 0 { 644 } else { 755 };
            format!("100{mode} blob ")
        } else if path.join(".git").exists() {
            let commit = git::text(
                Git { is_submodule: true, ..git::command(&path) },
                &["rev-parse", "HEAD"],
            )?;
            format!("160000 commit {commit}")
        } else {
            "no file".into()
        });
    }
    for batch in files.chunks(200) {
        let args = ["hash-object", "--"].map(Path::new).into_iter();
        let args: Vec<_> = args.chain(batch.iter().map(|(_, name)| *name)).collect();
        for ((index, _), object) in batch.iter().zip(git::text(git, &args)?.lines()) {
            states[*index] += object;
        }
    }
    Ok(states)
}
