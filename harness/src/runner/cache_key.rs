//! Says what a set-up step's result was made from, so that no run takes another's for its own.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use wildmatch::WildMatch;

use super::environment::Environment;
use crate::config::{Config, Step};
use crate::git::edits::is_generated;
use harness_triage::error::{At, Result};
use harness_triage::text::digest;

const FILE: &str = ".harness-stamp";
const AT_ANY_DEPTH: &str = "**/";
/// Files that refer to a source folder, such as CMake's cache or a `.pth`, are smaller.
const LARGEST_SEARCHED: u64 = 1 << 20;

/// It is kept in the step's folder.
#[derive(Serialize, Deserialize)]
pub struct CacheKey {
    pub inputs: String,
    /// A hash of the results of the earlier steps that it uses.
    pub earlier: String,
    /// The config's folder, unless the result serves any checkout with the same inputs.
    pub checkout: Option<String>,
    pub artifact: Option<String>,
    /// Of a CMake build folder, which keeps the programs and tests that CMake's files have dropped.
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
        // The step may have removed its folder.
        std::fs::create_dir_all(dir).and_then(|()| std::fs::write(&file, text)).at(&file)
    }
}

/// A hash of the step's commands and of the files in its `cache_on`.
pub fn inputs(step: &Step, environment: &Environment, cache: &Path) -> Result<String> {
    let commands: Vec<Vec<_>> = step
        .run
        .iter()
        .map(|words| words.iter().map(|word| environment.expand(word)).collect())
        .collect();
    let mut parts = vec![format!("{commands:?} {}", step.cache_on.is_some())];
    for input in step.cache_on.iter().flatten() {
        let input = environment.expand(&input.to_string_lossy());
        let Some((top, name)) = input.split_once(AT_ANY_DEPTH) else {
            parts.push(content(&environment.dir.join(input))?);
            continue;
        };
        if name.contains('/') {
            return Err(format!("only a file's name can follow {AT_ANY_DEPTH}"))
                .at(Path::new(&input));
        }
        parts.push(files_named(&[name], &environment.dir.join(top), cache)?);
    }
    Ok(digest(parts))
}

pub fn content(file: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    File::open(file).and_then(|mut file| std::io::copy(&mut file, &mut hash)).at(file)?;
    Ok(format!("{:x}", hash.finalize()))
}

/// A hash of the CMake files of the project that `dir` builds, if it is a build folder.
pub fn cmake_files(dir: &Path, cache: &Path) -> Option<String> {
    let settings = crate::files::read(&dir.join("CMakeCache.txt")).ok()?;
    let source =
        settings.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    let source = source.map(Path::new).filter(|source| !source.starts_with(dir))?;
    files_named(&["CMakeLists.txt", "*.cmake"], source, cache).ok()
}

/// Whether a file or link in `dir` may lead back to the config's checkout.
pub fn refers_to_checkout(dir: &Path, config: &Config) -> bool {
    let top = crate::git::find_root(&config.root).unwrap_or(config.root.clone());
    let name = memchr::memmem::Finder::new(top.as_os_str().as_encoded_bytes());
    let refers = |entry: walkdir::DirEntry| match entry.metadata() {
        Ok(about) if about.is_symlink() => {
            entry.path().canonicalize().is_ok_and(|target| target.starts_with(&top))
        }
        Ok(about) if about.is_file() && about.len() <= LARGEST_SEARCHED => {
            std::fs::read(entry.path()).is_ok_and(|bytes| name.find(&bytes).is_some())
        }
        _ => false,
    };
    dir.starts_with(&top) || walkdir::WalkDir::new(dir).into_iter().flatten().any(refers)
}

/// A hash of them, outside the folders that tools fill, whose files would change with each build.
fn files_named(names: &[&str], top: &Path, cache: &Path) -> Result<String> {
    let names: Vec<_> = names.iter().map(|name| WildMatch::new(name)).collect();
    let is_left_out = |dir: &walkdir::DirEntry| {
        dir.file_name().as_encoded_bytes().starts_with(b".")
            || dir.path() == cache
            || is_generated(dir.path())
    };
    std::fs::read_dir(top).at(top)?;
    let entries = walkdir::WalkDir::new(top).min_depth(1).sort_by_file_name().into_iter();
    // A build cannot read a folder that this cannot.
    let own =
        entries.filter_entry(|entry| !(entry.file_type().is_dir() && is_left_out(entry))).flatten();
    let named = own.filter(|entry| {
        names.iter().any(|name| name.matches(&entry.file_name().to_string_lossy()))
    });
    let describe = |file: PathBuf| Ok(format!("{:?} {}", file.strip_prefix(top), content(&file)?));
    let files = named.map(walkdir::DirEntry::into_path).filter(|path| path.is_file());
    files.map(describe).collect::<Result<Vec<_>>>().map(digest)
}
