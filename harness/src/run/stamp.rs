//! Tells whether what a cached set-up step depends on has changed.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use wildmatch::WildMatch;

use super::environment::Environment;
use crate::config::Step;
use crate::error::{At, Result};

const AT_ANY_DEPTH: &str = "**/";

/// A hash of the step's commands and of the files in its `cache_on`, if it has that.
pub fn stamp(step: &Step, environment: &Environment, cache: &Path) -> Result<Option<String>> {
    let Some(inputs) = &step.cache_on else { return Ok(None) };
    let commands: Vec<Vec<_>> = step
        .run
        .iter()
        .map(|words| words.iter().map(|word| environment.expand(word)).collect())
        .collect();
    let mut hash = Sha256::new().chain_update(format!("{commands:?}"));
    let content = |file: &Path| std::fs::read(file).at(file).map(Sha256::digest);
    for input in inputs {
        let input = environment.expand(&input.to_string_lossy());
        let Some((top, name)) = input.split_once(AT_ANY_DEPTH) else {
            hash.update(content(&environment.folder.join(input))?);
            continue;
        };
        if name.contains('/') {
            return Err(format!("only a file's name can follow {AT_ANY_DEPTH}"))
                .at(Path::new(&input));
        }
        for file in files_named(&WildMatch::new(name), &environment.folder.join(top), cache)? {
            hash.update(file.as_os_str().as_encoded_bytes());
            hash.update(content(&file)?);
        }
    }
    Ok(Some(format!("{:x}", hash.finalize())))
}

/// Leaves out folders that tools fill, whose files would change with each build.
fn files_named(name: &WildMatch, top: &Path, cache: &Path) -> Result<Vec<PathBuf>> {
    let is_generated = |folder: &walkdir::DirEntry| {
        let marks = ["CMakeCache.txt", "pyvenv.cfg", "CACHEDIR.TAG"];
        folder.file_name().as_encoded_bytes().starts_with(b".")
            || folder.path() == cache
            || marks.iter().any(|mark| folder.path().join(mark).exists())
    };
    std::fs::read_dir(top).at(top)?;
    let entries = walkdir::WalkDir::new(top).min_depth(1).sort_by_file_name().into_iter();
    // A build cannot read a folder that this cannot.
    let own = entries
        .filter_entry(|entry| !(entry.file_type().is_dir() && is_generated(entry)))
        .flatten();
    let named = own.filter(|entry| name.matches(&entry.file_name().to_string_lossy()));
    Ok(named.map(walkdir::DirEntry::into_path).filter(|path| path.is_file()).collect())
}
