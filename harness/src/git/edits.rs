//! How the files of a checkout differ from a commit's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

use crate::config::RECORD_FILE;
use crate::git;
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

/// The untracked files that count. Others cannot be told from what runs and CI jobs leave behind.
const SOURCE_EXTENSIONS: &str =
    "c cc cmake cpp cu cuh cxx go h hh hip hpp java js pl py pyx rb rs sh ts";
const SOURCE_NAMES: &str =
    "CMakeLists.txt Cargo.toml Makefile pyproject.toml pytest.ini setup.cfg tox.ini";
/// Folders that tools fill, as patterns of `.gitignore`.
const GENERATED: &str = ".*/ CMakeFiles/ build/ dist/ node_modules/ site-packages/ target/";

const SUBMODULE: &[u8] = b"160000";
const LINK: &[u8] = b"120000";

#[derive(Clone, PartialEq)]
pub struct Edit {
    /// Its mode, type and hash, as `git ls-tree` would show them after a commit. Empty if it is deleted.
    pub state: String,
    pub is_tracked: bool,
}

#[derive(Clone, Default)]
pub struct Edits {
    /// By their paths from the top of the checkout.
    pub files: BTreeMap<PathBuf, Edit>,
    /// The tracked symbolic links, edited or not.
    pub links: Vec<PathBuf>,
}

/// Whether a folder is a build's, a virtualenv, a run's or a pack.
pub fn is_generated(dir: &Path) -> bool {
    let marks = ["CMakeCache.txt", "pyvenv.cfg", "CACHEDIR.TAG", RECORD_FILE, "pack.json"];
    marks.iter().any(|mark| dir.join(mark).exists())
}

impl Edits {
    /// Those of tracked files and of untracked source files, in submodules too.
    pub fn find(top: &Path, commit: &str) -> Result<Self> {
        let mut edits = Self::default();
        edits.add(top, Path::new(""), commit)?;
        Ok(edits)
    }

    /// Nothing if there is no edit.
    pub fn hash(&self) -> Option<String> {
        let parts = self.files.iter().map(|(name, edit)| [name.as_os_str(), edit.state.as_ref()]);
        (!self.files.is_empty()).then(|| digest(parts.flatten().map(OsStr::as_bytes)))
    }

    /// The files that are otherwise in `later`. New untracked ones are the tests' own.
    pub fn changed_in(&self, later: &Self) -> Vec<String> {
        let new = later
            .files
            .iter()
            .filter(|(name, edit)| edit.is_tracked && !self.files.contains_key(*name));
        let changed = self.files.iter().filter(|(name, edit)| {
            later.files.get(*name).is_none_or(|later| later.state != edit.state)
        });
        changed.chain(new).map(|(name, _)| name.display().to_string()).collect()
    }

    /// `place` is the path of a submodule, or empty.
    fn add(&mut self, top: &Path, place: &Path, commit: &str) -> Result<()> {
        let dir = top.join(place);
        let enter = if dir == top { git::command } else { git::command_in_submodule };
        let git = || enter(&dir);
        // A submodule's own settings must not hide its commit. Its files are looked at below.
        let diff = "-c diff.autoRefreshIndex=true diff --ignore-submodules=dirty --no-renames --name-only -z";
        let words: Vec<_> = diff.split(' ').chain([commit, "--"]).collect();
        let mut tracked: Vec<_> = entries(&git::bytes(git(), &words)?).map(path).collect();
        let (mut unwatched, mut staged) = (Vec::new(), Vec::new());
        for entry in entries(&git::bytes(git(), &["ls-files", "--stage", "-v", "-z"])?) {
            let mut fields = entry.splitn(5, |byte| b" \t".contains(byte));
            let [tag, mode, object, _, name] = [(); 5].map(|()| fields.next().unwrap_or_default());
            let name = path(name);
            if mode == SUBMODULE {
                if dir.join(&name).join(".git").exists() {
                    self.add(top, &place.join(&name), "HEAD")?;
                }
                continue;
            }
            self.links.extend((mode == LINK).then(|| place.join(&name)));
            // `assume-unchanged` and `skip-worktree` keep git from looking. A sparse checkout
            // lacks files by the latter.
            match tag {
                b"h" | b"s" | b"S" if dir.join(&name).symlink_metadata().is_ok() => {
                    unwatched.push(name);
                    staged.push(String::from_utf8_lossy(object).into_owned());
                }
                b"h" => tracked.push(name),
                _ => {}
            }
        }
        let compared = states(git, &dir, &unwatched)?.into_iter().zip(staged).zip(unwatched);
        tracked.extend(compared.filter(|((is, was), _)| !is.ends_with(was)).map(|(_, name)| name));
        for (names, is_tracked) in [(untracked_sources(git(), &dir)?, false), (tracked, true)] {
            for (state, name) in states(git, &dir, &names)?.into_iter().zip(names) {
                self.files.insert(place.join(name), Edit { state, is_tracked });
            }
        }
        Ok(())
    }
}

fn entries(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

fn path(name: &[u8]) -> PathBuf {
    OsStr::from_bytes(name).into()
}

fn untracked_sources(git: Command, top: &Path) -> Result<Vec<PathBuf>> {
    let mut words = ["ls-files", "--others", "--exclude-standard", "-z"].map(String::from).to_vec();
    words.extend(GENERATED.split(' ').map(|dir| format!("--exclude={dir}")));
    let is_source = |name: &PathBuf| {
        let is_among =
            |part: Option<&OsStr>, all: &str| all.split(' ').any(|own| part == Some(own.as_ref()));
        is_among(name.extension(), SOURCE_EXTENSIONS) || is_among(name.file_name(), SOURCE_NAMES)
    };
    let mut generated = BTreeMap::new();
    let is_own = |name: &PathBuf| {
        let mut above = name.ancestors().skip(1).filter(|dir| *dir != Path::new(""));
        !above.any(|dir| {
            *generated.entry(dir.to_owned()).or_insert_with(|| is_generated(&top.join(dir)))
        })
    };
    Ok(entries(&git::bytes(git, &words)?).map(path).filter(is_source).filter(is_own).collect())
}

/// Each name's `Edit::state`. Size and time would do for neither a copy of the checkout nor an edit
/// that was undone.
fn states(git: impl Fn() -> Command, dir: &Path, names: &[PathBuf]) -> Result<Vec<String>> {
    let (mut states, mut files) = (Vec::new(), Vec::new());
    for name in names {
        let path = dir.join(name);
        let about = match path.symlink_metadata() {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                states.push(String::new());
                continue;
            }
            about => about.at(&path)?,
        };
        states.push(if about.is_symlink() {
            // Given the link itself, git would follow it.
            let (target, copy) = (path.read_link().at(&path)?, NamedTempFile::new().at(&path)?);
            std::fs::write(&copy, target.as_os_str().as_bytes()).at(copy.path())?;
            let words = [Path::new("hash-object"), Path::new("--no-filters"), copy.path()];
            format!("120000 blob {}", git::text(git(), &words)?)
        } else if about.is_file() {
            files.push((states.len(), name.as_path()));
            let mode = if about.permissions().mode() & 0o100 == 0 { 644 } else { 755 };
            format!("100{mode} blob ")
        } else if path.join(".git").exists() {
            let commit = git::text(git::command_in_submodule(&path), &["rev-parse", "HEAD"])?;
            format!("160000 commit {commit}")
        } else {
            "no file".into()
        });
    }
    for some in files.chunks(200) {
        let words = ["hash-object", "--"].map(Path::new).into_iter();
        let words: Vec<_> = words.chain(some.iter().map(|(_, name)| *name)).collect();
        for ((at, _), object) in some.iter().zip(git::text(git(), &words)?.lines()) {
            states[*at] += object;
        }
    }
    Ok(states)
}
