//! Records a set-up step's inputs, so that no run reuses a result built from other inputs.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSetBuilder};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use super::environment::Environment;
use crate::config::Step;
use crate::git::edits::is_generated;
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

const FILE: &str = ".harness-stamp";
/// Files that refer to a source directory, such as CMake's cache or a `.pth`, are smaller.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;

/// Stored in the step's directory.
#[derive(Serialize, Deserialize)]
pub struct CacheKey {
    pub inputs: String,
    /// A hash of the results of the earlier steps that this step uses.
    pub earlier: String,
    /// The config's directory, unless the result serves any checkout with the same inputs.
    pub checkout: Option<String>,
    pub artifact: Option<String>,
    /// A hash of the CMake files, since a build directory keeps the targets that they drop.
    pub cmake_files: Option<String>,
    pub time: String,
}

impl CacheKey {
    pub fn is_in(dir: &Path) -> bool {
        dir.join(FILE).exists()
    }

    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(dir.join(FILE)).ok()?).ok()
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let file = dir.join(FILE);
        let text = serde_json::to_string(self).at(&file)?;
        // The step may have removed its directory.
        std::fs::create_dir_all(dir).and_then(|()| std::fs::write(&file, text)).at(&file)
    }
}

/// A hash of the step's commands and of the files in its `cache_on`.
pub fn inputs(step: &Step, environment: &Environment, cache: &Path) -> Result<String> {
    let commands: Vec<_> = step.run.iter().map(|words| environment.expand_all(words)).collect();
    let mut parts = vec![format!("{commands:?} {}", step.cache_on.is_some())];
    let mut patterns_by_dir: IndexMap<_, Vec<_>> = IndexMap::new();
    for input in step.cache_on.iter().flatten() {
        let input = environment.expand(&input.to_string_lossy());
        match input.split_once("**/") {
            None => parts.push(hash_file(&environment.dir.join(input))?),
            Some((_, name)) if name.contains('/') => {
                bail!(InvalidData, "{input}: only a file's name can follow **/")
            }
            Some((dir, name)) => {
                patterns_by_dir.entry(dir.to_owned()).or_default().push(name.to_owned())
            }
        }
    }
    for (dir, patterns) in patterns_by_dir {
        parts.push(hash_matching_files(&patterns, &environment.dir.join(dir), cache)?);
    }
    Ok(digest(parts))
}

pub fn hash_file(file: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    File::open(file).and_then(|mut file| std::io::copy(&mut file, &mut hash)).at(file)?;
    Ok(format!("{:x}", hash.finalize()))
}

/// A hash of the CMake files of the project that `dir` builds, if it is a build directory.
pub fn cmake_files(dir: &Path, cache: &Path) -> Option<String> {
    let settings = crate::files::read(&dir.join("CMakeCache.txt")).ok()?;
    let source =
        settings.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    let source = source.map(Path::new).filter(|source| !source.starts_with(dir))?;
    hash_matching_files(&["CMakeLists.txt", "*.cmake"], source, cache).ok()
}

/// Whether a file or link in `dir` may lead to the checkout at `top`, elsewhere than into `except`.
pub fn refers_to(dir: &Path, top: &Path, except: Option<&Path>) -> bool {
    let name = memchr::memmem::Finder::new(top.as_os_str().as_bytes());
    let except = except.filter(|except| !top.starts_with(except));
    let is_excepted =
        |path: &[u8]| except.is_some_and(|own| path.starts_with(own.as_os_str().as_bytes()));
    let refers = |entry: DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_symlink() => entry.path().canonicalize().is_ok_and(|target| {
            target.starts_with(top) && !is_excepted(target.as_os_str().as_bytes())
        }),
        Ok(metadata) if metadata.is_file() && metadata.len() <= MAX_SEARCHED_BYTES => {
            std::fs::read(entry.path())
                .is_ok_and(|bytes| name.find_iter(&bytes).any(|at| !is_excepted(&bytes[at..])))
        }
        _ => false,
    };
    WalkDir::new(dir).into_iter().flatten().filter(|entry| entry.file_name() != FILE).any(refers)
}

/// Hashes the files under `top` whose names match one of `patterns`, in one walk. It skips
/// generated directories, which change with each build, and unreadable ones, as a build would.
fn hash_matching_files(patterns: &[impl AsRef<str>], top: &Path, cache: &Path) -> Result<String> {
    let mut globs = GlobSetBuilder::new();
    for pattern in patterns {
        // As elsewhere in the config, only `*` and `?` are wildcards.
        let glob = globset::escape(pattern.as_ref()).replace("[*]", "*");
        // globset's `?` is one byte, and a character has up to four. Extra files in a key are safe.
        let glob = glob.replace("[?]", "{?,??,???,????}");
        globs.add(GlobBuilder::new(&glob).backslash_escape(false).build().at(top)?);
    }
    let globs = globs.build().at(top)?;
    let is_skipped = |entry: &DirEntry| {
        let (path, is_hidden) = (entry.path(), entry.file_name().as_bytes().starts_with(b"."));
        entry.file_type().is_dir() && (is_hidden || path == cache || is_generated(path))
    };
    std::fs::read_dir(top).at(top)?;
    let walk = WalkDir::new(top).min_depth(1).sort_by_file_name().into_iter();
    let entries = walk.filter_entry(|entry| !is_skipped(entry)).flatten();
    let files = entries.filter(|entry| globs.is_match(entry.file_name()) && entry.path().is_file());
    let describe =
        |file: PathBuf| Ok(format!("{:?} {}", file.strip_prefix(top), hash_file(&file)?));
    files.map(DirEntry::into_path).map(describe).collect::<Result<Vec<_>>>().map(digest)
}
