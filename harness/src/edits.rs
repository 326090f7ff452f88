//! How the files of a checkout differ from a commit's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{At, Result};
use crate::git;
use crate::text::digest;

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
    /// A hash of the file or the link, or a submodule's commit. Empty if it is deleted.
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
pub fn is_generated(folder: &Path) -> bool {
    let marks = ["CMakeCache.txt", "pyvenv.cfg", "CACHEDIR.TAG", crate::record::FILE, "pack.json"];
    marks.iter().any(|mark| folder.join(mark).exists())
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
        let folder = top.join(place);
        let enter = if folder == top { git::command } else { git::command_in_submodule };
        let git = || enter(&folder);
        // A submodule's own settings must not hide its commit. Its files are looked at below.
        let diff = "-c diff.autoRefreshIndex=true diff --ignore-submodules=dirty --no-renames --name-only -z";
        let words: Vec<_> = diff.split(' ').chain([commit, "--"]).collect();
        let mut tracked: Vec<_> = entries(&git::bytes(git(), &words)?).map(path).collect();
        let mut unwatched = Vec::new();
        for entry in entries(&git::bytes(git(), &["ls-files", "--stage", "-v", "-z"])?) {
            let mut fields = entry.splitn(5, |byte| b" \t".contains(byte));
            let [tag, mode, object, _, name] = [(); 5].map(|()| fields.next().unwrap_or_default());
            let name = path(name);
            if mode == SUBMODULE {
                if folder.join(&name).join(".git").exists() {
                    self.add(top, &place.join(&name), "HEAD")?;
                }
                continue;
            }
            self.links.extend((mode == LINK).then(|| place.join(&name)));
            // `assume-unchanged` and `skip-worktree` keep git from looking. A sparse checkout
            // lacks files by the latter.
            match (tag, mode) {
                (b"h" | b"s" | b"S", LINK) => {
                    let object = String::from_utf8_lossy(object);
                    let staged = path(&git::bytes(git(), &["cat-file", "blob", &object])?);
                    let differs = folder.join(&name).read_link().is_ok_and(|own| own != staged);
                    tracked.extend(differs.then_some(name));
                }
                (b"h" | b"s" | b"S", _) if folder.join(&name).is_file() => {
                    unwatched.push((name, object.to_owned()))
                }
                (b"h", _) => tracked.push(name),
                _ => {}
            }
        }
        for some in unwatched.chunks(200) {
            let names = some.iter().map(|(name, _)| name.as_path());
            let words =
                Vec::from_iter(["hash-object", "--"].map(Path::new).into_iter().chain(names));
            let objects = git::bytes(git(), &words)?;
            let pairs = some.iter().zip(objects.split(|byte| *byte == b'\n'));
            tracked.extend(
                pairs.filter(|((_, was), is)| was != is).map(|((name, _), _)| name.clone()),
            );
        }
        for (names, is_tracked) in [(untracked_sources(git(), &folder)?, false), (tracked, true)] {
            for name in names {
                let state = state(&folder.join(&name))?;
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
    words.extend(GENERATED.split(' ').map(|folder| format!("--exclude={folder}")));
    let is_source = |name: &PathBuf| {
        let is_among =
            |part: Option<&OsStr>, all: &str| all.split(' ').any(|own| part == Some(own.as_ref()));
        is_among(name.extension(), SOURCE_EXTENSIONS) || is_among(name.file_name(), SOURCE_NAMES)
    };
    let mut generated = BTreeMap::new();
    let is_own = |name: &PathBuf| {
        let mut above = name.ancestors().skip(1).filter(|folder| *folder != Path::new(""));
        !above.any(|folder| {
            *generated.entry(folder.to_owned()).or_insert_with(|| is_generated(&top.join(folder)))
        })
    };
    Ok(entries(&git::bytes(git, &words)?).map(path).filter(is_source).filter(is_own).collect())
}

/// Size and time would do for neither a copy of the checkout nor an edit that was undone.
fn state(path: &Path) -> Result<String> {
    let about = match path.symlink_metadata() {
        Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
            return Ok(String::new());
        }
        about => about.at(path)?,
    };
    Ok(if about.is_symlink() {
        format!("link {}", path.read_link().at(path)?.display())
    } else if about.is_file() {
        let mode = if about.permissions().mode() & 0o100 == 0 { "" } else { " executable" };
        digest([std::fs::read(path).at(path)?]) + mode
    } else if path.join(".git").exists() {
        let commit = git::bytes(git::command_in_submodule(path), &["rev-parse", "HEAD"])?;
        String::from_utf8_lossy(&commit).into()
    } else {
        "no file".into()
    })
}
