//! An earlier list: a file, or the list as a git revision has it.

use std::path::Path;

use super::List;
use crate::error::{Error, Result};
use crate::{git, text};

/// Whether `--against` means a file by `old`.
pub fn names_a_file(old: &str) -> bool {
    Path::new(old).metadata().is_ok_and(|about| !about.is_dir())
}

/// `old` is a path, a revision such as `origin/main`, or `REVISION:PATH`.
pub fn earlier_list(old: &str, current: &Path) -> Result<List> {
    let current = current.canonicalize().unwrap_or_else(|_| current.to_owned());
    let folder = current.parent().filter(|folder| folder.is_dir()).unwrap_or(Path::new("."));
    let git = |action: &[&str], object: &str| {
        git::bytes(git::command(folder), &[action, &["--end-of-options", object]].concat())
    };
    let revision = git(&["rev-parse", "--verify"], &format!("{old}^{{tree}}"));
    match (names_a_file(old), &revision) {
        // Or else a change could bring its own earlier list, and so hide what it adds.
        (true, Ok(_)) => {
            return Err(Error(format!(
                "{old} is both a git revision and a file; for the file, give --against ./{old}"
            )));
        }
        (true, Err(_)) => return List::load(Path::new(old)),
        (false, _) => {}
    }
    let unknown = |why| {
        Error(format!("--against {old}: there is no such file, and git has no such list: {why}"))
    };
    let object = match old.contains(':') {
        true => old.to_owned(),
        false => {
            let name = current.file_name().unwrap_or_default().to_string_lossy();
            revision.map_err(unknown)?;
            let object = format!("{old}:./{name}");
            // The change that adds the first list has none before it.
            let words = ["--literal-pathspecs", "ls-tree", "--end-of-options", old, &name];
            if git::output(folder, &words).map_err(unknown)?.is_empty() {
                return Ok(List::default());
            }
            object
        }
    };
    let bytes = git(&["cat-file", "blob"], &object).map_err(unknown)?;
    List::parse(&text::decode(&bytes), &object)
}
